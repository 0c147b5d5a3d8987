"""Turns each foreign layout's tensors into a PackedWeight, without loss."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from samebits.core.errors import DamagedData
from samebits.inference.packed.reference import join_nibbles, split_nibbles
from samebits.inference.packed.weight import WEIGHT_DTYPES, PackedWeight

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # the column that each nibble of a word holds
_AWQ_NIBBLES = tuple(AWQ_COLUMNS.index(column) for column in range(8))
_INDEX_DTYPES = (torch.int32, torch.int64)
Parts = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class ImportedWeight:
    """Column j of `packed` is column `order[j]` of the weight. Only a `g_idx` out of order gives an order."""

    packed: PackedWeight
    order: torch.Tensor | None = None

    def dequantize(self) -> torch.Tensor:
        dense = self.packed.dequantize()
        return dense if self.order is None else dense[:, self.order.argsort()]


def from_compressed_tensors(parts: Parts, group_sizes: Collection[int], symmetric: bool | None) -> ImportedWeight:
    rows, columns = _part(parts, "weight_shape", (2,), _INDEX_DTYPES).tolist()
    words = _part(parts, "weight_packed", (rows, -(-columns // 8)))
    scales = parts.get("weight_scale")
    if scales is not None and scales.numel() == 1 and -1 in group_sizes:  # one scale for the whole tensor
        parts = {**parts, "weight_scale": scales.reshape(1, 1).repeat(rows, 1)}
    scales = _part(parts, "weight_scale", (rows, None), WEIGHT_DTYPES)
    zeros = None
    if symmetric is False or "weight_zero_point" in parts:
        zeros = _nibbles(_part(parts, "weight_zero_point", (-(-rows // 8), scales.shape[1])).T)[:, :rows].T
    return _assemble(_nibbles(words)[:, :columns], scales, zeros, group_sizes, symmetric, parts, "weight_g_idx")


def from_gptq(parts: Parts, group_sizes: Collection[int], symmetric: bool | None, version: int) -> ImportedWeight:
    nibbles = _nibbles(_part(parts, "qweight", (None, None)).T)
    scales = _part(parts, "scales", (None, len(nibbles)), WEIGHT_DTYPES)
    zeros = _nibbles(_part(parts, "qzeros", (len(scales), -(-len(nibbles) // 8))))[:, : len(nibbles)]
    if version == 1:
        zeros = (zeros + 1) & 15  # it stores zero - 1, and so 15 for a zero of 0
    return _assemble(nibbles, scales.T, zeros.T, group_sizes, symmetric, parts, "g_idx")


def from_awq(parts: Parts, group_sizes: Collection[int], symmetric: bool | None) -> ImportedWeight:
    words = _part(parts, "qweight", (None, None))
    scales = _part(parts, "scales", (None, 8 * words.shape[1]), WEIGHT_DTYPES)
    zero_words = _part(parts, "qzeros", (len(scales), words.shape[1]))
    nibbles, zeros = (reordered(_nibbles(part).T, _AWQ_NIBBLES, dim=0) for part in (words, zero_words))
    return _assemble(nibbles, scales.T, zeros, group_sizes, symmetric, parts, "g_idx")


def reordered(nibbles: torch.Tensor, order: Sequence[int], dim: int) -> torch.Tensor:
    """Takes every run of 8 along `dim` in this order. What is left over stays as it is."""
    size = nibbles.shape[dim]
    index = torch.arange(size)
    index[: size - size % 8] = index[: size - size % 8].view(-1, 8)[:, list(order)].flatten()
    return nibbles.index_select(dim, index.to(nibbles.device))


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """int32 [A, B] -> uint8 [A, 8 B], low nibble first."""
    return split_nibbles(words.reshape(-1).view(torch.uint8).view(len(words), -1), 8 * words.shape[1])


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


def _assemble(
    nibbles: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    group_sizes: Collection[int],
    symmetric: bool | None,
    parts: Parts,
    index_name: str,
) -> ImportedWeight:
    rows, columns = nibbles.shape
    sizes = sorted(columns if size == -1 else size for size in group_sizes)
    group_size = next((size for size in sizes if -(-columns // size) == scales.shape[1]), None)
    if group_size is None:
        raise DamagedData(f"{scales.shape[1]} scales a row do not fit {columns} columns in groups of {sizes[0]}")
    if symmetric and zeros is not None and (zeros != 8).any():
        shifted = bool(((zeros == 7) | (zeros == 9)).all())
        cause = "; likely cause: zero point off by one, as when one GPTQ version is labelled as the other" * shifted
        raise DamagedData(f"the config says symmetric, but not every zero point is 8{cause}")

    order = None
    index = _part(parts, index_name, (columns,), _INDEX_DTYPES) if index_name in parts else None
    if index is not None and not (index == -1).all():  # compressed-tensors leaves an unused one at -1
        groups, order = index.long().sort(stable=True)
        if not torch.equal(groups, torch.arange(columns) // group_size):
            raise DamagedData(f"{index_name} does not give each of the {scales.shape[1]} groups {group_size} columns")
        nibbles, order = (nibbles, None) if torch.equal(groups, index.long()) else (nibbles[:, order], order)
    zeros = None if zeros is None else zeros.contiguous()
    codes = join_nibbles(nibbles).contiguous()
    return ImportedWeight(PackedWeight(codes, scales.contiguous(), (rows, columns), group_size, zeros), order)
