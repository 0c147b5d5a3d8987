"""The bench on which one check exercises one scenario."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from samebits.core.bits.difference import Mismatch
from samebits.core.bits.trees import map_tensors, named_tensors
from samebits.harness.fences import Fences
from samebits.harness.scenario import Case, Function, Inputs, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import Fault, Snapshot, first_difference, one_nan, snapshot

# A check yields its cases by name, smallest first. Running one raises Fault, or nothing.
Probes = Iterator[tuple[str, Callable[[], None]]]

FEW_ROWS = (1, 2, 3, 8, 16, 17, 33, 64, 129, 513)


@dataclass
class Rig:
    subject: Subject
    scenario: Scenario
    device: torch.device
    is_first: bool  # costly cases run on the first scenario alone
    on_call: Callable[[], None] = lambda: None  # shows that a long case is not a hang
    notes: Counter[str] = field(default_factory=Counter)  # counts for the receipt

    @cached_property
    def function(self) -> Function:
        return self.build()

    def build(self) -> Function:
        return self.scenario.build(self.device, self.place)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """A private copy on the device, with room around it so that a stray write cannot hurt the judge."""
        return Fences(0).copy(tensor, self.device)

    def put(self, inputs: Inputs) -> Inputs:
        return map_tensors(self.place, inputs)

    def call(self, placed: Inputs, function: Function | None = None) -> Any:
        output = (self.function if function is None else function)(*placed)
        self.wait()
        self.on_call()
        return output

    def run(self, inputs: Inputs, function: Function | None = None) -> Snapshot:
        placed = self.put(inputs)
        return snapshot(self.call(placed, function))

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def accepts(self, inputs: Inputs, function: Function | None = None) -> bool:
        """For inputs that a check made up, which may lie outside what the subject allows."""
        try:
            self.run(inputs, function)
        except Exception:
            self.wait()  # a poisoned context is no refusal
            self.notes["refused"] += 1
            return False
        return True

    def variants(self, rows: int, label: str = "") -> Iterator[tuple[Inputs, bool]]:
        """The ordinary inputs, then their sharpened form if the subject takes it; and whether they are made up."""
        inputs = self.scenario.draw(rows, label).inputs
        yield inputs, False
        if (sharpened := self.scenario.sharpen(inputs)) is not None and self.accepts(sharpened):
            yield sharpened, True

    def difference(self, actual: Snapshot, expected: Snapshot, made_up: bool = False) -> Mismatch | str | None:
        # Made-up inputs may overflow, and nobody promises the payload of the NaN that follows.
        return first_difference(actual, expected, self.scenario.settle, *([one_nan] if made_up else []))

    def require_same(self, actual: Snapshot, expected: Snapshot, complaint: str, made_up: bool = False) -> None:
        if difference := self.difference(actual, expected, made_up):
            note = " (on your inputs with two huge entries put in each row)" if made_up else ""
            raise Fault(complaint + note, difference)

    def require_right(self, actual: Snapshot, case: Case, complaint: str = "the answer is wrong") -> None:
        if difference := self.difference(actual, named_tensors(case.expected)):
            raise Fault(complaint, difference, self.scenario.hint(case, actual))
