"""What all answers share, and the two that hold no values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.trees import tensors_by_path
from samebits.harness.scenario import Case
from samebits.harness.values import CannotTest, Snapshot, one_nan, one_zero

if TYPE_CHECKING:
    from samebits.harness.rig import Rig

Objections = list[object]  # the lines of a failure's message; a Difference among them brings its picture


@dataclass(frozen=True, kw_only=True)
class Answer(ABC):
    """The right outputs of one case. The two options also apply where a check compares one call with another."""

    any_zero_sign: bool = False
    any_nan_payload: bool = False

    complaint: ClassVar[str] = "the answer is wrong"

    @property
    def erasers(self) -> list[Callable[[torch.Tensor], torch.Tensor]]:
        return [*[one_zero] * self.any_zero_sign, *[one_nan] * self.any_nan_payload]

    @abstractmethod
    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        """Returns what is wrong with the outputs, which is nothing if they are right."""

    def objections_on_a_view(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        """Like `objections`, for a call in which one input was a view of something larger."""
        return self.objections(actual, case, rig)


@dataclass(frozen=True)
class Unchecked(Answer):
    """For inputs on which correct kernels may differ. They serve the checks that compare a kernel with itself."""

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        return []


@dataclass(frozen=True)
class Satisfies(Answer):
    """Any outputs are right for which `rule(*outputs)` returns no complaint. The rule gets them on the CPU."""

    rule: Callable[..., str | None]

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        complaint = self.rule(*(tensor.cpu() for tensor in specified(actual, case, rig).values()))
        if not isinstance(complaint, str | None):
            raise CannotTest(f"a rule must return a complaint in words, or None, and not {type(complaint).__name__}")
        return [complaint] if complaint else []


def specified(outputs: Snapshot, case: Case, rig: Rig) -> Snapshot:
    """Returns the outputs less the arguments that a contract only reads, but `mutates` lets the kernel overwrite."""
    binding, scratch = rig.subject.contract, set[str]()
    for position in rig.subject.mutates if binding else ():
        argument: Any = binding and binding.contract.arguments[position]
        scratch |= set() if argument.written else tensors_by_path(argument.name, case.inputs[position]).keys()
    return {path: tensor for path, tensor in outputs.items() if path not in scratch}


def without_echoes(outputs: Snapshot, other_side: Snapshot, case: Case, rig: Rig) -> Snapshot:
    """Returns the outputs less the returned tensors that the other side lacks and that only repeat a written argument.

    One in-place function returns its argument and another returns nothing, and both mean the same.
    """
    written = rig.scenario.named(case.inputs, only_written=True)

    def is_an_echo(path: str) -> bool:
        return path not in written and any(
            not find_difference(outputs[path], outputs[name]) for name in written if name in outputs
        )

    return {path: tensor for path, tensor in outputs.items() if path in other_side or not is_an_echo(path)}
