"""The contract of a quantizer that takes each block's scale from its largest magnitude."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from samebits.contracts._options import one_of
from samebits.contracts._quantized_answer import Quantized, allowed_scale_rules
from samebits.contracts._quantized_formats import FORMATS
from samebits.contracts._rows import (
    A_PREFILL,
    MODEL_WIDTHS,
    MOST_ELEMENTS,
    cases_of_every_value,
    extreme_exponents,
    hostile_rows,
    variants,
)
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Case, Function, NamedCases
from samebits.harness.subject import Subject

Tensor = torch.Tensor


def quantize(
    quantize: Function,
    to: str = "fp8-group",
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    scale: str | None = None,
    **options: Any,
) -> Subject:
    """`quantize(x[T, K])` gives `(values, scales)`, as in a `Scaled` of the format `to`.

    For `"nvfp4"` it may give a global scale as well. The receipt names how it chooses scales, and how it breaks ties.
    `scale` demands one rule by its name. `"ceil"` gives an FP8 format scales that are powers of two.
    """
    one_of("to", to, *FORMATS)
    rules = allowed_scale_rules(FORMATS[to], scale)
    contract = Contract(
        "quantize",
        ["x"],
        [Recipe("rows", _hostile), Recipe("ties", _on_the_grid, at_every_size=False)],
        axes={"K": Axis(256, 28672, large=MODEL_WIDTHS)},
        variants=variants(dtypes, to=to, rules=rules),
        special_cases=_special_cases,
        points=A_PREFILL,
        most_work=MOST_ELEMENTS,
        timed=lambda device: {"K": 4096, "rows": 1025},
    )
    return contract(quantize, **options)


def _case(problem: Problem, x: Tensor) -> Case:
    return Case((x,), Quantized(FORMATS[problem.to], problem.rules, any_zero_sign=True))


def _hostile(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns rows of every size, in which each block has a size of its own, and some are zero."""
    form, x = FORMATS[problem.to], hostile_rows(bits, rows, problem.K, problem.dtype)
    if form.block[0] != 1 or form.scales_are_fp8:  # one huge row would leave nothing of the others
        x = bits.uniform(x.shape, torch.float32) * bits.floats((rows, 1), torch.float32, (1, 3))
        x[bits.integers(0, rows - 1, ()), bits.integers(0, problem.K - 1, ())] *= 16
    # A maximum that skips part of a row shows only if the row has one peak, and it lies there.
    peaks = bits.integers(0, problem.K - 1, (rows, 1))
    peaks[0::3], peaks[2::6] = problem.K - 1, 0
    x.scatter_(1, peaks, x.abs().amax(dim=1, keepdim=True) * 1.25 * bits.signs((rows, 1)))
    blocks = form.largest_in_blocks(x).shape
    sizes = powers_of_two(bits.integers(-3, 1, blocks)) * (bits.integers(0, 15, blocks) > 0)
    return _case(problem, (x * form.spread(sizes, x.shape)).to(problem.dtype))


def _on_the_grid(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns blocks whose scale is a power of two, full of the format's values and of the ties between them."""
    form, shape = FORMATS[problem.to], (rows, problem.K)
    grid = form.grid[form.grid.abs() <= form.limit]
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    x = points[bits.integers(0, len(points) - 1, shape)]
    x[:, :: form.block[1] or problem.K] = form.limit * bits.signs((rows, 1)).double()
    sizes = powers_of_two(bits.integers(-4, 4, form.largest_in_blocks(x).shape))
    return _case(problem, (x * form.spread(sizes, shape)).to(problem.dtype))


def _special_cases(problem: Problem) -> NamedCases:
    def within_range(x: Tensor, bits: Seeded) -> Case:
        limit = FORMATS[problem.to].limit
        return _case(problem, x.nan_to_num(0, 0, 0).clamp(-limit, limit))

    def of_size(exponent: int) -> Case:
        x = problem.bits(exponent).uniform((problem.nearest_rows(3), problem.K), torch.float32)
        return _case(problem, (x * 2.0**exponent).to(problem.dtype))

    if problem.is_usual:
        yield "zeros", partial(_case, problem, torch.zeros(problem.nearest_rows(3), problem.K, dtype=problem.dtype))
        least, most = extreme_exponents(problem.dtype)
        for exponent in (least, least // 2, -7, most // 2, most):  # for the scales that several rows share
            yield f"all-below-2^{exponent}", partial(of_size, exponent)
        yield from cases_of_every_value(problem, within_range)
