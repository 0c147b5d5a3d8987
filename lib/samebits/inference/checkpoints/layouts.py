"""Reads the tensors of each tool's layout into an ImportedWeight."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from samebits.core.errors import DamagedData
from samebits.inference.checkpoints.grids import FP4, FP8, Grid
from samebits.inference.checkpoints.weight import ImportedWeight
from samebits.inference.packed.reference import split_nibbles
from samebits.inference.packed.weight import WEIGHT_DTYPES

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # the column that each nibble of a word holds
WHOLE = -1  # as a block's size: every row, or every column
E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_INDEX_DTYPES = (torch.int32, torch.int64)
Parts = Mapping[str, torch.Tensor]  # one module's tensors, by the last word of their names
# How GPTQ's zero points are stored. Version 1 stores each one less 1, and GPTQModel subtracts from whole words.
GptqZeros = Literal["as they are", "each less one", "less one with borrow"]


@dataclass(frozen=True)
class Scheme:
    """How a config says that a module is stored."""

    layout: Callable[[Parts, Scheme], ImportedWeight]
    grid: Grid
    block: tuple[int, int]
    symmetric: bool | None = True  # None if the config does not say
    scale_dtypes: tuple[torch.dtype, ...] = WEIGHT_DTYPES
    reordered: bool = False  # the columns were grouped by activation order, so a g_idx must say how
    activation_scales: tuple[str, ...] = ()  # the names of the static ones

    def __str__(self) -> str:
        rows, columns = self.block
        if columns == WHOLE:
            return f"{self.grid.name} by {'tensor' if rows == WHOLE else 'row'}"
        if self.scale_dtypes == E8M0_DTYPES:
            return f"MX{self.grid.name}"
        if self.grid is FP4:
            return "NVFP4"
        return f"{self.grid.name} in " + (f"groups of {columns}" if rows == 1 else f"blocks of {rows} x {columns}")


def from_packed_integers(parts: Parts, scheme: Scheme) -> ImportedWeight:
    """Reads compressed-tensors' `pack-quantized`. The zero points are packed along N."""
    rows, columns = _part(parts, "weight_shape", (2,), _INDEX_DTYPES).tolist()
    per_word = 32 // scheme.grid.bits
    words = _part(parts, "weight_packed", (rows, -(-columns // per_word)))
    codes = _bytes(words)[:, : -(-columns * scheme.grid.bits // 8)]
    weight = _assemble(scheme, codes if columns > 1 else codes & _top(scheme), columns, parts, "weight_scale")
    if scheme.symmetric is False or "weight_zero_point" in parts:
        zero_words = _part(parts, "weight_zero_point", (-(-rows // per_word), weight.scales.shape[1]))
        weight = _with_zeros(weight, scheme, _unpacked(zero_words.T, scheme)[:, :rows].T)
    return _with_groups(weight, scheme, parts, "weight_g_idx")


def from_gptq(parts: Parts, scheme: Scheme, zeros_stored: GptqZeros) -> ImportedWeight:
    words, per_word = _part(parts, "qweight", (None, None)), 32 // scheme.grid.bits
    rows, columns = words.shape[1], per_word * len(words)
    scales = _part(parts, "scales", (None, rows), WEIGHT_DTYPES)
    zero_words = _part(parts, "qzeros", (len(scales), -(-rows // per_word)))
    if zeros_stored == "less one with borrow":
        zero_words = zero_words + (0x11111111 if scheme.grid.bits == 4 else 0x01010101)
    zeros = _unpacked(zero_words, scheme)[:, :rows]
    if zeros_stored == "each less one":
        zeros = (zeros + 1) & _top(scheme)
    weight = _assemble(scheme, _bytes(words.T), columns, {"scales": scales.T}, "scales")
    return _with_groups(_with_zeros(weight, scheme, zeros.T), scheme, parts, "g_idx")


def from_awq(parts: Parts, scheme: Scheme) -> ImportedWeight:
    words = _part(parts, "qweight", (None, None))
    scales = _part(parts, "scales", (None, 8 * words.shape[1]), WEIGHT_DTYPES)
    zeros = _awq_rows(_part(parts, "qzeros", (len(scales), words.shape[1])))
    weight = _assemble(scheme, _awq_rows(words), len(words), {"scales": scales.T}, "scales")
    return _with_groups(_with_zeros(weight, scheme, zeros), scheme, parts, "g_idx")


def from_values(
    parts: Parts, scheme: Scheme, values: str = "weight", scales: Sequence[str] = ("weight_scale",)
) -> ImportedWeight:
    """Reads a matrix of E4M3, of int8, or of FP4 with two codes in a byte. The scales have one of these names."""
    if values == "blocks" and values in parts and parts[values].ndim == 3:  # gpt-oss keeps [N, groups, 16]
        parts = {**parts, values: parts[values].flatten(1)}
    dtypes = {FP8: (torch.float8_e4m3fn,), FP4: (torch.uint8, torch.float4_e2m1fn_x2)}.get(scheme.grid, (torch.int8,))
    codes = _part(parts, values, (None, None), dtypes).view(torch.uint8)
    if scheme.grid is FP8 and (codes.amax() == 0xFF or codes.view(torch.int8).amax() == 0x7F):
        raise DamagedData(f"{values} holds NaN, as when a value beyond 448 is cast to E4M3 without a clamp")
    if not scheme.grid.is_float and (codes := codes.add(scheme.grid.middle)).amax() > _top(scheme):
        raise DamagedData(f"{values} has values that do not fit {scheme.grid.bits} bits")
    columns = codes.shape[1] * (2 if scheme.grid is FP4 else 1)
    weight = _assemble(scheme, codes, columns, parts, next((name for name in scales if name in parts), scales[0]))
    if scheme.symmetric is False:
        zeros = _by_block(parts, "weight_zero_point", weight.scales.shape, (torch.int8,)).view(torch.uint8)
        weight = _with_zeros(weight, scheme, zeros + scheme.grid.middle)
    elif "weight_zero_point" in parts and parts["weight_zero_point"].float().any():
        raise DamagedData("the config says symmetric, but not every zero point is 0")
    return _with_groups(weight, scheme, parts, "weight_g_idx")


def from_nvfp4(parts: Parts, scheme: Scheme, values: str, global_scale: str, divides: bool) -> ImportedWeight:
    """compressed-tensors divides by its global scale, and ModelOpt multiplies."""
    if global_scale not in parts:
        raise DamagedData(f"{global_scale} is missing; likely cause: lost global scale")
    stored = _by_block(parts, global_scale, (1, 1), WEIGHT_DTYPES).float()
    factor = float(1 / stored if divides else stored)
    if not 0 < factor < torch.inf:
        raise DamagedData(f"{global_scale} is {float(stored)}, and must be finite and positive")
    return replace(from_values(parts, scheme, values), global_scale=factor)


def _top(scheme: Scheme) -> int:
    return (1 << scheme.grid.bits) - 1


def _bytes(words: torch.Tensor) -> torch.Tensor:
    """int32 [A, B] -> uint8 [A, 4 B], low byte first."""
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)


def _unpacked(words: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    return _bytes(words) if scheme.grid.bits == 8 else split_nibbles(_bytes(words), 8 * words.shape[1])


def _awq_rows(words: torch.Tensor) -> torch.Tensor:
    """int32 [K, N / 8] -> uint8 [N, K]."""
    words = words.T.contiguous()
    rows = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for nibble, row in enumerate(AWQ_COLUMNS):
        rows[:, row] = (words >> 4 * nibble).bitwise_and_(15)
    return rows.flatten(0, 1)


def _part(
    parts: Parts, name: str, shape: tuple[int | None, ...], dtypes: tuple[torch.dtype, ...] = (torch.int32,)
) -> torch.Tensor:
    if name not in parts:
        raise DamagedData(f"{name} is missing")
    part = parts[name]
    fits = part.ndim == len(shape) and all(want in (None, size) for size, want in zip(part.shape, shape, strict=True))
    if not fits or part.dtype not in dtypes or not part.numel():
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        kinds = " or ".join(map(str, dtypes))
        raise DamagedData(f"{name} is {part.dtype} {list(part.shape)}, and must be {kinds} [{wanted}]")
    return part


def _by_block(parts: Parts, name: str, blocks: Sequence[int], dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    """Returns a part that has one element for each block. Writers drop or add dimensions of size 1."""
    part = parts.get(name)
    if part is not None and part.ndim != 2 and [n for n in part.shape if n != 1] == [n for n in blocks if n != 1]:
        parts = {name: part.reshape(*blocks)}
    return _part(parts, name, tuple(blocks), dtypes)


def _assemble(scheme: Scheme, codes: torch.Tensor, columns: int, parts: Parts, scales_name: str) -> ImportedWeight:
    shape = (len(codes), columns)
    height, width = (size if step == WHOLE else step for size, step in zip(shape, scheme.block, strict=True))
    blocks, stored = (-(-shape[0] // height), -(-columns // width)), parts.get(scales_name)
    if stored is not None and stored.ndim == 2 and len(stored) == blocks[0] and stored.shape[1] != blocks[1]:
        raise DamagedData(f"{stored.shape[1]} scales a row do not fit {columns} columns in groups of {width}")
    stored = _by_block(parts, scales_name, blocks, scheme.scale_dtypes)
    stored = stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
    scales = stored.float().contiguous()
    return ImportedWeight(scheme.grid, codes, shape, scales, (height, width), stored.dtype)


def _with_zeros(weight: ImportedWeight, scheme: Scheme, zeros: torch.Tensor) -> ImportedWeight:
    weight, middle = replace(weight, zeros=zeros.contiguous()), scheme.grid.middle
    if scheme.symmetric and not weight.is_symmetric:
        shifted = bool(((zeros == middle - 1) | (zeros == middle + 1)).all())
        cause = "; likely cause: zero point off by one, as when one GPTQ version is labelled as the other" * shifted
        raise DamagedData(f"the config says symmetric, but not every zero point is {middle}{cause}")
    return weight


def _with_groups(weight: ImportedWeight, scheme: Scheme, parts: Parts, name: str) -> ImportedWeight:
    if name not in parts and not (scheme.reordered and weight.scales.shape[1] > 1):
        return weight
    groups, in_order = _part(parts, name, weight.shape[1:], _INDEX_DTYPES).long(), weight.group_of_column
    if (groups == -1).all() or torch.equal(groups, in_order):  # compressed-tensors leaves an unused one at -1
        return weight
    if not torch.equal(groups.sort().values, in_order):
        raise DamagedData(f"{name} does not give each of the {weight.scales.shape[1]} groups {weight.block[1]} columns")
    return replace(weight, groups=groups)
