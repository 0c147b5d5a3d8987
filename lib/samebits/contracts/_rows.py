"""Inputs that the row-by-row contracts share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from samebits.contracts._options import weight_dtypes
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.problem import Problem
from samebits.harness.scenario import Case, NamedCases

MOST_ELEMENTS = (1 << 16, 1 << 22)  # in one call, on a CPU and on a GPU
A_PREFILL = [{"K": 4096, "rows": (129,)}, {"K": 64, "rows": (8193,)}]  # points, which that limit does not cut
MODEL_WIDTHS = (576, 896, 1023, 1025, 2048, 2880, 4096, 4097, 5120, 7168, 8192, 8193, 11008, 14336, 16385, 28672)
_MOST_BATCHES = 512  # enough for every 16-bit value in single rows of 128


def variants(dtypes: Sequence[torch.dtype], **settings: object) -> list[dict[str, object]]:
    return [{"dtype": dtype, **settings} for dtype in weight_dtypes(dtypes)]


def extreme_exponents(dtype: torch.dtype) -> tuple[int, int]:
    """Returns the exponents of the tiniest and the hugest rows."""
    return (-22, 13) if dtype is torch.float16 else (-50, 50)


def hostile_rows(bits: Seeded, rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns rows of every size: ordinary, as small as a norm's epsilon, tiny, huge, zero, and with one outlier."""
    least, most = extreme_exponents(dtype)
    kinds = (bits.permutation(rows)[:, None] + bits.integers(0, 7, ())) % 8
    exponents = bits.integers(-2, 3, (rows, 1))
    for kind, (low, high) in enumerate([(-14, -6), (-14, -6), (least, -14), (6, most)]):
        exponents = bits.integers(low, high, (rows, 1)).where(kinds == kind, exponents)
    values = bits.words((rows, width), torch.int32) * powers_of_two(exponents - 31)
    is_outlier = (kinds == 4) & (torch.arange(width) == bits.integers(0, width - 1, (rows, 1)))
    values = values.where(~is_outlier, values.sign() * 1000 + values)
    values = values.where(kinds != 5, values.abs() * bits.signs((rows, 1)))
    return values.masked_fill((kinds == 6) & (bits.integers(0, 1, (rows, 1)) == 0) & (rows > 1), 0).to(dtype)


def batches_of(problem: Problem, rows: int) -> list[torch.Tensor]:
    """Returns the numbers from 0 to `rows`, in batches of a size that the kernel takes. The last may wrap around."""
    size = problem.nearest_rows(min(rows, -(-MOST_ELEMENTS[0] // problem.K)))
    return [torch.arange(first, first + size) % rows for first in range(0, rows, size)][:_MOST_BATCHES]


def rows_for_every_value(problem: Problem, width: int) -> int:
    return problem.nearest_rows(-(-(1 << 16) // width))


def every_value(shape: tuple[int, ...], dtype: torch.dtype, bits: Seeded) -> torch.Tensor:
    """Returns every 16-bit pattern if there is room, in any order. For float32 they are those of bfloat16."""
    patterns = bits.permutation(torch.Size(shape).numel()).to(torch.int16).view(shape)
    return patterns.view(dtype if dtype.itemsize == 2 else torch.bfloat16).to(dtype)


def cases_of_every_value(problem: Problem, case_for: Callable[[torch.Tensor, Seeded], Case]) -> NamedCases:
    """Yields cases that hold every 16-bit pattern between them, however few rows the kernel takes."""
    rows = -(-(1 << 16) // problem.K)
    values = cache(partial(every_value, (rows, problem.K), problem.dtype, problem.bits("every")))

    def draw(number: int, batch: torch.Tensor) -> Case:
        return case_for(values()[batch], problem.bits("every", number))

    for number, batch in enumerate(batches_of(problem, rows)):
        yield f"every-value-{number}", partial(draw, number, batch)
