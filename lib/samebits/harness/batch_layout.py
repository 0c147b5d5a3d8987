"""How the rows of a batch lie in a subject's inputs and outputs, and how to take some of them out.

In a ragged batch, a row is a whole request, whose tokens a tensor of offsets marks off.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from samebits.core.bits.elements import as_words
from samebits.core.bits.trees import leaves, map_leaves
from samebits.harness.scenario import Inputs
from samebits.harness.values import Snapshot


@dataclass(frozen=True)
class RowAxis:
    """The axis of a tensor along which its rows lie."""

    axis: int
    per_row: int = 1  # entries of that axis, unless they are ragged
    offsets: int | None = None  # the leaf of the inputs that says where each row starts

    def starts(self, inputs: Inputs, rows: int) -> torch.Tensor:
        """Returns where each of the batch's rows starts, and then where the last ends."""
        return (
            torch.arange(rows + 1) * self.per_row
            if self.offsets is None
            else leaves_of(inputs)[self.offsets].long().cpu()
        )

    def positions(self, inputs: Inputs, rows: torch.Tensor) -> torch.Tensor:
        if self.offsets is None and self.per_row == 1:
            return rows
        starts = self.starts(inputs, int(rows.max()) + 1)
        lengths = starts.diff()[rows]
        return (starts[rows] - lengths.cumsum(0) + lengths).repeat_interleave(lengths) + torch.arange(
            int(lengths.sum())
        )

    def select(self, tensor: torch.Tensor, inputs: Inputs, rows: torch.Tensor) -> torch.Tensor:
        words = tensor if tensor.is_complex() else as_words(tensor)
        return words.index_select(self.axis, self.positions(inputs, rows).to(tensor.device)).view(tensor.dtype)


@dataclass(frozen=True)
class BatchLayout:
    """Leaves of the inputs go by their number. What has no RowAxis is shared by all rows, and is kept whole."""

    inputs: dict[int, RowAxis]
    counts: dict[int, RowAxis]  # ints, or tensors of one int, that hold the number of rows or of tokens
    longest: dict[int, RowAxis]  # and those that hold the length of the longest request
    offsets: tuple[int, ...]
    outputs: dict[str, RowAxis]
    has_cache: bool  # a shared tensor that grows with the batch, or is written

    def rows_in(self, inputs: Inputs) -> int:
        given = leaves_of(inputs)
        if self.offsets:
            return len(given[self.offsets[0]]) - 1
        number, axis = next(iter(self.inputs.items()))
        return given[number].shape[axis.axis] // axis.per_row

    def of_inputs(self, inputs: Inputs, rows: torch.Tensor) -> Inputs:
        """Returns the batch that holds these rows of `inputs`, in this order."""
        selected = leaves_of(inputs)
        for number, axis in self.inputs.items():
            selected[number] = axis.select(selected[number], inputs, rows)
        numbers = {number: len(axis.positions(inputs, rows)) for number, axis in self.counts.items()}
        numbers |= {number: int(axis.starts(inputs, 0).diff()[rows].max()) for number, axis in self.longest.items()}
        for number, value in numbers.items():
            selected[number] = value if type(selected[number]) is int else torch.full_like(selected[number], value)
        for number in self.offsets:
            offsets = selected[number]
            selected[number] = F.pad(offsets.diff()[rows].cumsum(0), (1, 0)).to(offsets.dtype)
        remaining = iter(selected)
        return map_leaves(lambda _: next(remaining), inputs)

    def of_outputs(self, outputs: Snapshot, inputs: Inputs, rows: torch.Tensor) -> Snapshot:
        """Returns these rows of what the batch `inputs` gave, with the shared outputs whole."""
        return {
            path: self.outputs[path].select(tensor, inputs, rows) if path in self.outputs else tensor
            for path, tensor in outputs.items()
        }


def leaves_of(inputs: Inputs) -> list[Any]:
    return [leaf for _, leaf in leaves(inputs)]
