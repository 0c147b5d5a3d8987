"""The answer that is near a formula's, in a unit of error that is measured on the same inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from samebits.core.bits.difference import Difference
from samebits.core.bits.elements import dtype_name
from samebits.core.bits.trees import map_tensors, tensors_in
from samebits.harness.answers.base import Answer, Objections, specified, without_echoes
from samebits.harness.answers.exact import require_written_alike
from samebits.harness.answers.formula_error import OutputError
from samebits.harness.answers.rounding_noise import RoundingNoise, widened, working_dtype
from samebits.harness.scenario import Case, Function, Inputs
from samebits.harness.values import CannotTest, Snapshot

if TYPE_CHECKING:
    from samebits.harness.rig import Rig

# The strengths of the noisy runs, in rounds. Only a case that is still in doubt gets the next round. The last one
# measures the unit more exactly, and its stronger noise finds the near-ties that a kernel may decide either way.
_ROUNDS = ((1.0,) * 4, (1.0,) * 12 + (2.0, 4.0, 8.0) * 6)
_CLEARLY_WITHIN = 0.5  # of the limits, when the unit is only the output's own rounding
_DIVERGED = (2.0**40, 2.0**126)  # above that lie masks, such as the type's lowest value
_QUANTIZED = 64  # values that reach this, as an int8 quantizer's do, lose little by being rounded
UNINFORMATIVE = "cases in which zeros would pass"


@dataclass(frozen=True)
class Formula(Answer):
    """Near what `function` gives for the inputs in float64, about as near as a plain evaluation in the kernel's type.

    The function returns, and writes in place, what the kernel does. `explain` is as for `Exact`, and gets the elements
    that are too far.
    """

    function: Function
    explain: Callable[[Difference, torch.Tensor], str | None] | None = field(default=None, kw_only=True)
    made_up: bool = field(default=False, kw_only=True)  # samebits scaled the inputs

    complaint = "it is too far from its formula"

    def outputs_for(self, inputs: Inputs, rig: Rig) -> Snapshot:
        return rig.ask("formula", self.function, map_tensors(widened, inputs))

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        actual, precise = (specified(side, case, rig) for side in (actual, self.outputs_for(case.inputs, rig)))
        if self.made_up and any(map(_has_diverged, precise.values())):
            raise CannotTest("the scaled inputs make the formula diverge")
        require_written_alike("formula", actual, precise, case, rig)
        given = rig.scenario.named(case.inputs, only_written=True)
        pairs = _paired(without_echoes(actual, precise, case, rig), without_echoes(precise, actual, case, rig))
        dtype, errors = working_dtype([*tensors_in(case.inputs), *actual.values()]), {}
        for ours, theirs in pairs.items():
            if actual[ours].shape != precise[theirs].shape:
                return [f"{ours} is {list(actual[ours].shape)}, and the formula gives {list(precise[theirs].shape)}"]
            if not self.made_up:
                _require_same_kind(ours, actual[ours], precise[theirs])
            if actual[ours].numel():
                errors[theirs] = OutputError(ours, actual[ours], precise[theirs], dtype, given.get(ours))
        wide, dtypes = map_tensors(widened, case.inputs), [tensor.dtype for tensor in tensors_in(case.inputs)]
        limit, overflowed, seed = _CLEARLY_WITHIN, False, 0
        for strengths in _ROUNDS:
            worst = max((error.assessment().share for error in errors.values()), default=0)
            if worst <= limit:
                break
            for strength in strengths:
                noise = RoundingNoise(dtype, strength, seed := seed + 1)
                noisy = rig.ask("formula", noise.around(self.function, dtypes), wide)
                for path, error in errors.items():
                    error.add_noisy_run(noisy[path], strength)
                overflowed |= noise.overflowed
                if noise.left_float64 and self.made_up:
                    raise CannotTest("the scaled inputs make the formula overflow")
            limit = 1
        return self._conclude(list(errors.values()), actual, rig, overflowed and self.made_up)

    def _conclude(self, errors: list[OutputError], actual: Snapshot, rig: Rig, may_overflow: bool) -> Objections:
        for error in errors:
            found = error.assessment()
            if found.share > 1:
                # A kernel need not survive an overflow that samebits' scaling caused in the formula's own steps.
                lines = [] if may_overflow and not error.is_finite else error.objections()
                far = [line for line in lines if isinstance(line, Difference)]
                return lines + [self.explain(difference, actual[error.name]) for difference in far if self.explain]
            if found.share >= rig.findings.margin.get("share_of_limit", 0):
                rig.findings.margin = found.as_facts() | error.description() | {"case": rig.findings.case}
        if not self.made_up and any(error.zeros_would_pass() for error in errors):
            rig.findings.counts[UNINFORMATIVE] += 1
        return []


def _require_same_kind(name: str, actual: torch.Tensor, precise: torch.Tensor) -> None:
    """Refuses integers in place of small fractions, which would pass by being rounded so coarsely."""
    if actual.is_floating_point() or actual.is_complex() or not precise.is_floating_point():
        return
    values = widened(precise).nan_to_num(0, 0, 0)
    if (values != values.round()).any() and (actual.dtype is torch.bool or values.abs().max() < _QUANTIZED):
        raise CannotTest(f"{name} is {dtype_name(actual.dtype)}, and the formula gives fractions: round them there too")


def _has_diverged(output: torch.Tensor) -> bool:
    """A recurrence that is stable for its real inputs, such as unit keys, may blow up for scaled ones."""
    size = widened(output).abs() if output.is_floating_point() else torch.zeros(())
    return bool(((size > _DIVERGED[0]) & (size < _DIVERGED[1])).any())


def _paired(actual: Snapshot, precise: Snapshot) -> dict[str, str]:
    """Returns the formula's path for each of the subject's. One may return a tuple, and the other a dict."""
    if len(actual) != len(precise):
        raise CannotTest(
            f"the subject gives {', '.join(actual)}, and its formula {', '.join(precise)}: make them alike"
        )
    return dict(zip(actual, actual if actual.keys() == precise.keys() else precise, strict=True))
