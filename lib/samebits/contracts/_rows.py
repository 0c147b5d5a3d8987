"""Inputs that the row-by-row contracts share."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from samebits.contracts._options import weight_dtypes
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.problem import Problem

MOST_ELEMENTS = (1 << 16, 1 << 22)  # in one call, on a CPU and on a GPU
A_PREFILL = [{"K": 4096, "rows": (129,)}, {"K": 64, "rows": (8193,)}]  # points, which that limit does not cut
MODEL_WIDTHS = (576, 896, 1023, 1025, 2048, 2880, 4096, 4097, 5120, 7168, 8192, 8193, 11008, 14336, 16385, 28672)


def variants(dtypes: Sequence[torch.dtype], **settings: object) -> list[dict[str, object]]:
    return [{"dtype": dtype, **settings} for dtype in weight_dtypes(dtypes)]


def hostile_rows(bits: Seeded, rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns rows of every size: ordinary, as small as a norm's epsilon, tiny, huge, zero, and with one outlier."""
    least, most = (-22, 13) if dtype is torch.float16 else (-50, 50)
    kinds = (bits.permutation(rows)[:, None] + bits.integers(0, 7, ())) % 8
    exponents = bits.integers(-2, 3, (rows, 1))
    for kind, (low, high) in enumerate([(-14, -6), (-14, -6), (least, -14), (6, most)]):
        exponents = bits.integers(low, high, (rows, 1)).where(kinds == kind, exponents)
    values = bits.words((rows, width), torch.int32) * powers_of_two(exponents - 31)
    is_outlier = (kinds == 4) & (torch.arange(width) == bits.integers(0, width - 1, (rows, 1)))
    values = values.where(~is_outlier, values.sign() * 1000 + values)
    values = values.where(kinds != 5, values.abs() * bits.signs((rows, 1)))
    return values.masked_fill((kinds == 6) & (bits.integers(0, 1, (rows, 1)) == 0) & (rows > 1), 0).to(dtype)


def rows_for_every_value(problem: Problem, width: int) -> int:
    return problem.nearest_rows(-(-(1 << 16) // width))


def every_value(shape: tuple[int, ...], dtype: torch.dtype, bits: Seeded) -> torch.Tensor:
    """Returns every 16-bit pattern if there is room, in any order. For float32 they are those of bfloat16."""
    patterns = bits.permutation(torch.Size(shape).numel()).to(torch.int16).view(shape)
    return patterns.view(dtype if dtype.itemsize == 2 else torch.bfloat16).to(dtype)
