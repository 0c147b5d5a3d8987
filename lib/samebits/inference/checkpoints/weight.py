"""The one form into which every checkpoint's weights are read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from samebits.core.errors import InputError
from samebits.inference.checkpoints.grids import FP4, FP8, INT4, Grid
from samebits.inference.packed.reference import join_nibbles, split_nibbles
from samebits.inference.packed.weight import WEIGHT_DTYPES, PackedWeight
from samebits.inference.scaled import Scaled

BAND_ROWS = 64  # every band but the last has a multiple of this
Selection = slice | torch.Tensor  # of rows


@dataclass(frozen=True, eq=False, repr=False)
class ImportedWeight:
    """An [N, K] weight, without loss. An element is its level times its block's scale times the global scale."""

    grid: Grid
    codes: torch.Tensor  # uint8: [N, K], or [N, ceil(K / 2)] with the even column in the low nibble
    shape: tuple[int, int]
    scales: torch.Tensor  # float32, one for each block
    block: tuple[int, int]
    scale_dtype: torch.dtype  # as the scales were stored
    global_scale: float | None = None
    zeros: torch.Tensor | None = None  # uint8, shaped as scales
    groups: torch.Tensor | None = None  # each column's block, if a g_idx puts them out of order

    @classmethod
    def of(cls, packed: PackedWeight) -> ImportedWeight:
        block = (1, packed.group_size)
        return cls(INT4, packed.codes, packed.shape, packed.scales.float(), block, packed.dtype, zeros=packed.zeros)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `dequantize()`: that of the scales, or float32 where they have 8 bits."""
        return self.scale_dtype if self.scale_dtype in WEIGHT_DTYPES else torch.float32

    @cached_property
    def order(self) -> torch.Tensor | None:
        """Column j of `packed` and of `scaled` is column `order[j]` of the weight. None if the two are the same."""
        return None if self.groups is None else self.groups.argsort(stable=True)

    @cached_property
    def is_symmetric(self) -> bool:
        return self.zeros is None or bool((self.zeros == self.grid.middle).all())

    @cached_property
    def packed(self) -> PackedWeight:
        if self.grid is not INT4:
            raise InputError(f"only an INT4 weight is a PackedWeight, and this one is {self.grid.name}: use .scaled")
        rows = torch.arange(self.shape[0], device=self.codes.device) // self.block[0]
        codes = join_nibbles(self._in_group_order(self.rows(slice(None)).codes)).contiguous()
        zeros = None if self.zeros is None else self.zeros[rows]
        return PackedWeight(codes, self.scales[rows].to(self.dtype), self.shape, self.block[1], zeros)

    @property
    def scaled(self) -> Scaled:
        """The weight as a scaled GEMM takes it. Zero points are subtracted from the values."""
        whole = self.rows(slice(None))
        if self.grid.is_float:
            values = whole.codes.view({FP4: torch.uint8, FP8: torch.float8_e4m3fn}[self.grid])
        elif self.grid is INT4 or self.is_symmetric:
            values = whole.levels().to(torch.int8)
        else:
            raise InputError("an INT8 weight with zero points does not fit a Scaled: use .dequantize()")
        global_scale = torch.tensor(self.global_scale or 1.0)
        return Scaled(self._in_group_order(values).contiguous(), self.scales, self.block, global_scale)

    def dequantize(self) -> torch.Tensor:
        """Returns the dense matrix, multiplied in float32 and then rounded to `dtype`."""
        dense = torch.empty(self.shape, dtype=self.dtype, device=self.codes.device)
        for rows, band in replace(self, global_scale=None).bands():
            dense[rows] = band.values().mul_(self.global_scale or 1)
        return dense

    def to(self, device: str) -> ImportedWeight:
        zeros, groups = (None if part is None else part.to(device) for part in (self.zeros, self.groups))
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), zeros=zeros, groups=groups)

    def rows(self, chosen: Selection) -> DecodedRows:
        codes, blocks = self.codes[chosen], chosen
        if codes.shape[1] != self.shape[1]:
            codes = split_nibbles(codes, self.shape[1])
        if self.block[0] > 1:
            blocks = torch.arange(self.shape[0], device=codes.device)[chosen] // self.block[0]
        scales = self.scales[blocks] if self.global_scale is None else self.scales[blocks] * self.global_scale
        zeros = None if self.zeros is None or self.is_symmetric else self.zeros[blocks].float()
        return DecodedRows(self, codes, scales, zeros)

    def bands(self) -> Iterator[tuple[slice, DecodedRows]]:
        """Yields the rows a few at a time, so that on a CPU the work on them stays in its cache."""
        elements = 1 << (24 if self.codes.is_cuda else 19)
        count = BAND_ROWS * max(1, elements // (BAND_ROWS * self.shape[1]))
        for start in range(0, self.shape[0], count):
            yield (rows := slice(start, start + count)), self.rows(rows)

    @cached_property
    def group_of_column(self) -> torch.Tensor:
        in_order = torch.arange(self.shape[1], device=self.codes.device) // self.block[1]
        return in_order if self.groups is None else self.groups

    def _in_group_order(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix if self.order is None else matrix[:, self.order]

    def __repr__(self) -> str:
        return f"ImportedWeight({self.grid.name} {list(self.shape)}, block={self.block})"


@dataclass(frozen=True)
class DecodedRows:
    """Some rows of a weight, with one code in each byte. A *group* is the part of a row that shares a scale."""

    weight: ImportedWeight
    codes: torch.Tensor  # uint8 [rows, K]
    scales: torch.Tensor  # float32 [rows, groups], with the global scale multiplied in
    zeros: torch.Tensor | None  # float32 [rows, groups]; None if all lie in the middle

    def grouped(self, matrix: torch.Tensor) -> torch.Tensor:
        """Returns a view of a [rows, K] matrix against which `spread` broadcasts."""
        return matrix.unflatten(1, (self.scales.shape[1], -1)) if self._groups_are_runs else matrix

    def spread(self, per_group: torch.Tensor) -> torch.Tensor:
        return per_group[:, :, None] if self._groups_are_runs else per_group[:, self.weight.group_of_column]

    def levels(self) -> torch.Tensor:
        if self.zeros is None:
            return self.weight.grid.levels(self.codes)
        return self.grouped(self.codes.float()).sub_(self.spread(self.zeros)).flatten(1)

    def values(self) -> torch.Tensor:
        return self.grouped(self.levels()).mul_(self.spread(self.scales)).flatten(1)

    @property
    def _groups_are_runs(self) -> bool:
        whole_groups = self.scales.shape[1] == 1 or self.weight.shape[1] % self.weight.block[1] == 0
        return whole_groups and self.weight.groups is None
