"""Finds which axis of each input and output holds the rows, by watching what grows with them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from samebits.core.bits.elements import as_words
from samebits.core.bits.trees import tensors_in, with_tensors
from samebits.harness.rig import Rig
from samebits.harness.scenario import Inputs
from samebits.harness.values import CannotTest, Snapshot


@dataclass(frozen=True)
class RowAxis:
    axis: int
    per_row: int  # how many entries of that axis one row takes

    def positions(self, rows: torch.Tensor) -> torch.Tensor:
        return (rows[:, None] * self.per_row + torch.arange(self.per_row)).flatten()

    def select(self, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        words = tensor if tensor.is_complex() else as_words(tensor)
        return words.index_select(self.axis, self.positions(rows).to(tensor.device)).view(tensor.dtype)


@dataclass(frozen=True)
class Rows:
    """None stands for a tensor that all rows share."""

    inputs: list[RowAxis | None]
    outputs: dict[str, RowAxis | None]

    def of_inputs(self, inputs: Inputs, rows: torch.Tensor) -> Inputs:
        pairs = zip(tensors_in(inputs), self.inputs, strict=True)
        return with_tensors(inputs, [axis.select(tensor, rows) if axis else tensor for tensor, axis in pairs])

    def of_outputs(self, outputs: Snapshot, rows: torch.Tensor) -> Snapshot:
        return {
            path: axis.select(outputs[path], rows) if axis else outputs[path] for path, axis in self.outputs.items()
        }


def find_rows(rig: Rig) -> Rows:
    one, two = (rig.scenario.draw(rows).inputs for rows in (1, 2))
    if len(tensors_in(one)) != len(tensors_in(two)):
        raise CannotTest("the number of input tensors changes with the rows, so rows cannot be taken apart")
    inputs = [_row_axis("an input", *pair) for pair in zip(tensors_in(one), tensors_in(two), strict=True)]
    if not any(inputs):
        raise CannotTest("no input grows with `rows`, so there is no batch to vary")
    small, large = rig.run(one), rig.run(two)
    return Rows(inputs, {path: _row_axis(path, small[path], large[path]) for path in large})


def _row_axis(what: str, one: torch.Tensor, two: torch.Tensor) -> RowAxis | None:
    if one.shape == two.shape:
        return None
    if one.dim() == two.dim():
        axis, *others = (axis for axis in range(one.dim()) if one.shape[axis] != two.shape[axis])
        if not others and two.shape[axis] == 2 * one.shape[axis]:
            return RowAxis(axis, one.shape[axis])
    raise CannotTest(
        f"{what} is {list(one.shape)} for one row and {list(two.shape)} for two: no one axis holds the rows"
    )
