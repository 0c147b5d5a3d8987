"""The answers that demand particular bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import Difference
from samebits.core.bits.elements import as_words
from samebits.core.bits.trees import named_tensors, tensors_by_path
from samebits.harness.answers.base import Answer, Objections, specified, without_echoes
from samebits.harness.scenario import Case, Function, Inputs
from samebits.harness.values import CannotTest, Snapshot, distance, first_difference

if TYPE_CHECKING:
    from samebits.harness.rig import Rig

_BEYOND_ROUNDING = 1 / 8  # as a `distance`
_ENOUGH_TO_TELL = 64  # elements; fewer may all be sums that cancel


@dataclass(frozen=True)
class Exact(Answer):
    """These very bytes. `returned` is what the function returns, and `written` each written argument's end value.

    `explain(difference, actual)` may add a line to a failure, in the contract's own terms. It gets the first tensor
    that differs, on its device, and `difference.samples[0].index` is the first wrong element.
    """

    returned: Any = None
    _: KW_ONLY
    written: Mapping[str, Any] = field(default_factory=dict)
    explain: Callable[[Difference, torch.Tensor], str | None] | None = None

    def expected_for(self, actual: Snapshot) -> Snapshot:
        """Returns the right outputs. Where several are right, they are those nearest to `actual`."""
        expected = {} if self.returned is None else named_tensors(self.returned)
        for name, value in self.written.items():
            expected |= tensors_by_path(name, value)
        return expected

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        expected = self.expected_for(actual)
        actual = specified(without_echoes(actual, expected, case, rig), case, rig)
        if unstated := rig.scenario.named(case.inputs, only_written=True).keys() & actual.keys() - expected.keys():
            raise CannotTest(f"the contract's answer does not say what is written to {', '.join(sorted(unstated))}")
        if not (difference := first_difference(actual, expected, *self.erasers)):
            return []
        if self.explain is None or not isinstance(difference, Difference):
            return [difference]
        return [difference, self.explain(difference, actual[difference.name])]


@dataclass(frozen=True)
class CorrectlyRounded(Exact):
    """The float64 tensors among the values, each rounded once to `dtype`. Any other tensor is exact.

    Where a value lies within `hair` of a tie, relative to its size, either neighbour is right. Where the terms of a sum
    cancel, `magnitude` gives the size that the hair is relative to.
    """

    dtype: torch.dtype = torch.bfloat16
    hair: float = 0.0
    magnitude: torch.Tensor | None = field(default=None, kw_only=True)

    def expected_for(self, actual: Snapshot) -> Snapshot:
        def nearest(path: str, precise: torch.Tensor) -> torch.Tensor:
            if precise.dtype is not torch.float64:
                return precise
            expected = rounded_once(precise, self.dtype)
            if not self.hair or (path in actual and not find_difference(actual[path], expected)):
                return expected
            slack = self.hair * (precise.abs() if self.magnitude is None else self.magnitude)
            low, high = (rounded_once(precise + sign * slack, self.dtype) for sign in (-1, 1))
            return _kept_if_between(actual.get(path), low, high, expected)

        return {path: nearest(path, precise) for path, precise in super().expected_for(actual).items()}


@dataclass(frozen=True, kw_only=True)
class Between(Exact):
    """Each element is that of this answer, that of `other`, or between them. Where the two agree, it is exact.

    It suits a kernel that rounds twice, where a near-tie in the first step may move the result by more than one ULP.
    """

    other: Exact

    def expected_for(self, actual: Snapshot) -> Snapshot:
        theirs = self.other.expected_for(actual)
        return {
            path: _kept_if_between(actual.get(path), ours, theirs.get(path, ours), ours)
            for path, ours in super().expected_for(actual).items()
        }


def _kept_if_between(
    given: torch.Tensor | None, one: torch.Tensor, other: torch.Tensor, otherwise: torch.Tensor
) -> torch.Tensor:
    """Returns `given` where it lies from `one` to `other` and those two differ, and `otherwise` elsewhere."""
    if given is None or (given.dtype, given.shape) != (otherwise.dtype, otherwise.shape):
        return otherwise
    words, result = as_words(given.cpu()).flatten(), as_words(otherwise).flatten().clone()
    places = (words != result).nonzero()[:, 0]
    value, one, other = (
        part.flatten()[places].view(given.dtype).double() for part in (words, *map(as_words, (one, other)))
    )
    places = places[(one.minimum(other) <= value) & (value <= one.maximum(other)) & (one != other)]
    result[places] = words[places]
    return result.view(otherwise.dtype).view(otherwise.shape)


def rounded_once(precise: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns float64 values rounded to `dtype`. torch's own cast to a narrow type rounds to float32 first."""
    if dtype.itemsize >= 4:
        return precise.to(dtype)
    if torch.equal((single := precise.float()).double(), precise):
        return single.to(dtype)
    # Rounding to odd keeps in the last bit whether anything was lost, so the second rounding sees no false tie.
    error = torch.where(single.isfinite(), precise.abs() - single.double().abs(), 0)
    words = single.view(torch.int32) - (error < 0).int() | (error != 0).int()
    return words.view(torch.float32).to(dtype)


@dataclass(frozen=True)
class OneOf(Answer):
    """Any of several conventions is right if the kernel keeps to it. The receipt names it under `question`.

    If they are `nested`, each admits all that the one before it does, and the receipt names the first that always fits.
    """

    question: str
    conventions: Mapping[str, Answer]
    nested: bool = field(default=False, kw_only=True)

    @property
    def erasers(self) -> list[Callable[[torch.Tensor], torch.Tensor]]:
        return super().erasers + next(iter(self.conventions.values())).erasers

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        so_far = rig.findings.conventions.get(self.question, list(self.conventions))
        if self.nested:
            return self._objections_of_the_loosest(so_far[0], actual, case, rig)
        found = {name: self.conventions[name].objections(actual, case, rig) for name in so_far}
        if fitting := [name for name, objections in found.items() if not objections]:
            rig.findings.conventions[self.question] = fitting
            return []
        for name in self.conventions.keys() - found.keys():
            if not self.conventions[name].objections(actual, case, rig):
                kept = " or ".join(so_far)
                return [f"its {self.question} is {name} here, and was {kept} in earlier cases", *found[so_far[0]]]
        nearest = min(
            found,
            key=lambda name: sum(getattr(line, "count", 0) for line in found[name] if isinstance(line, Difference)),
        )
        return [f"no {self.question} fits ({', '.join(so_far)}); the nearest is {nearest}", *found[nearest]]

    def _objections_of_the_loosest(self, strictest: str, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        names = list(self.conventions)
        for name in names[names.index(strictest) :]:
            if not (objections := self.conventions[name].objections(actual, case, rig)):
                rig.findings.conventions[self.question] = [name]
                break
        return objections


@dataclass(frozen=True)
class ReferenceBytes(Answer):
    """The bytes that a user's function gives for the same inputs."""

    function: Function

    complaint = "it differs from its reference"

    def outputs_for(self, inputs: Inputs, rig: Rig) -> Snapshot:
        return rig.ask("reference", self.function, inputs)

    def _sides(self, actual: Snapshot, case: Case, rig: Rig) -> tuple[Snapshot, Snapshot]:
        expected = self.outputs_for(case.inputs, rig)
        require_written_alike("reference", actual, expected, case, rig)
        return without_echoes(actual, expected, case, rig), without_echoes(expected, actual, case, rig)

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        return list(filter(None, [first_difference(*self._sides(actual, case, rig))]))

    def objections_on_a_view(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        """Only gross errors count, since even torch's own `silu` rounds differently on a view."""
        actual, expected = self._sides(actual, case, rig)
        large = [path for path, tensor in expected.items() if tensor.numel() >= _ENOUGH_TO_TELL and path in actual]
        actual, expected = ({path: side[path] for path in large} for side in (actual, expected))
        return [first_difference(actual, expected)] if distance(actual, expected) > _BEYOND_ROUNDING else []


def require_written_alike(role: str, actual: Snapshot, expected: Snapshot, case: Case, rig: Rig) -> None:
    """Refuses an oracle that returns what the subject writes in place, since comparing would accuse the subject."""
    given = specified(rig.scenario.named(case.inputs, only_written=True), case, rig)

    def writes(side: Snapshot) -> bool:
        return any(
            not side[name].cpu().double().nan_to_num().equal(given[name].double().nan_to_num()) for name in given
        )

    shapes = {tensor.shape for path, tensor in expected.items() if path not in given}
    returns_it = any(tensor.shape in shapes for tensor in given.values())
    if (
        returns_it
        and writes(actual)
        and not writes(expected)
        and without_echoes(actual, {}, case, rig).keys() == given.keys()
    ):
        raise CannotTest(
            f"the {role} returns its result, and must write it into {', '.join(given)} as the subject does"
        )
