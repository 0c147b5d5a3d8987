"""Cases that measure a GEMM's arithmetic: its accumulator, where it applies scales, and what becomes of subnormals.

A kernel may take another path at each size, so the receipt keeps the coarsest arithmetic that any case showed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from samebits.contracts._gemm import advice
from samebits.contracts._gemm.operands import FP8, Gemm, Matrix, weight_of
from samebits.contracts._gemm.recipes import (
    any_activations,
    argument,
    places,
    scale_blocks,
    scattered,
    with_powers_of_two,
)
from samebits.contracts._gemm.weights import column_signs, exponents_of_two_sizes
from samebits.contracts._int4_data import exact_bits
from samebits.core.bits.seeded import Seeded, powers_of_two, significant_bits
from samebits.harness.answers import Answer, Between, Exact, OneOf
from samebits.harness.answers.base import Objections, specified
from samebits.harness.answers.exact import rounded_once
from samebits.harness.problem import Problem
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case
from samebits.harness.values import Snapshot

Tensor = torch.Tensor
Conventions = dict[str, list[str]]
_FLOAT32_BITS = significant_bits(torch.float32)
_BINADES_OF_E4M3 = 14  # between its normal powers of two
_LONG_K = 8192  # from here on, a sum that stays narrow over half of K is taken to stay so over all of it
_SPANS = (*(f"{2**power:,} columns" for power in range(21)), "all of K")
_MISFITS = 0.01  # the share of outputs that may miss a way of scaling, through near-ties in float32


@dataclass(frozen=True)
class _Measured(Answer):
    """The outputs must meet `demand`. `note(y, conventions)` then records what they show."""

    demand: Answer
    note: Callable[[Tensor, Conventions], None]

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        if not (objections := self.demand.objections(actual, case, rig)):
            self.note(next(iter(specified(actual, case, rig).values())).cpu(), rig.findings.conventions)
        return objections


def _within(precise: Tensor, slack: Tensor, dtype: torch.dtype, explain: Callable[..., str | None]) -> Answer:
    low, high = (rounded_once(precise + side * slack, dtype) for side in (-1, 1))
    return Between(low, other=Exact(high), explain=explain, any_zero_sign=True)


def ties(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns rows whose terms are 1, half an ULP of the output, and 2^-p: the output tells whether the last survived.

    Up to the bits that every kernel must keep, it has to. Beyond them, it measures the accumulator.
    """
    gemm, form = problem.gemm, problem.gemm.activations
    in_scales = form is not None and form.dtype is not FP8  # FP4 has no range, so each term takes a block
    large, small = exponents_of_two_sizes(gemm.weights)
    tie, deepest = _tie_and_deepest(gemm)
    turns = (torch.arange(rows) + bits.integers(0, 3, ())) % 4
    depths = bits.integers(tie, deepest, (rows,)).masked_fill(turns == 1, deepest)
    depths[turns % 2 == 0] = max(tie, gemm.least_sum_bits - 1)
    width = form.block[1] if in_scales else 2
    if (slots := problem.K // width) < 3:
        columns, exponents = torch.zeros(rows, 1, dtype=torch.int64), torch.zeros(rows, 1, dtype=torch.int64)
    else:
        columns = _three_columns(slots, width, in_scales, turns == 1, bits)
        exponents = torch.stack([0 * depths, large - small - tie + 0 * depths, large - small - depths], dim=1)
        exponents -= exponents.amax(dim=1, keepdim=True)
    signs = column_signs(problem)[columns] * bits.signs((rows, 1))
    scale_exponents = torch.full(scale_blocks(problem, rows), -2)
    if in_scales:
        numbers, scale_exponents = signs, (scale_exponents + 8).scatter_(1, columns // width, exponents + 6)
    else:
        numbers = signs * powers_of_two(exponents + 8)
    x = with_powers_of_two(problem, scattered(problem, columns, numbers), scale_exponents)
    entries, weight = signs * powers_of_two(exponents + 6), weight_of(problem)
    terms = [weight.columns(columns[:, term]) * entries[:, term, None] for term in range(columns.shape[1])]
    precise = sum(terms[1:], terms[0])
    slack = precise.abs() * 2.0 ** (1 - gemm.least_sum_bits) * (depths >= gemm.least_sum_bits)[:, None]
    y = rounded_once(precise, gemm.dtype)
    answer = _within(precise, slack, gemm.dtype, partial(advice.on_sums, gemm, y))
    if len(terms) == 3:
        answer = _Measured(answer, partial(_note_accumulator, problem, y, depths, columns), any_zero_sign=True)
    return Case((argument(problem, x),), answer)


def _tie_and_deepest(gemm: Gemm) -> tuple[int, int]:
    """Returns how many binades below the first term the second lies, and how far the formats let the third lie."""
    form, (large, small) = gemm.activations, exponents_of_two_sizes(gemm.weights)
    tie = significant_bits(torch.bfloat16 if gemm.dtype is torch.float32 else gemm.dtype)
    if form is not None and form.scales_are_fp8:
        return tie, _BINADES_OF_E4M3 + min(large - small, tie)
    return tie, _BINADES_OF_E4M3 + large - small if form and form.dtype is FP8 else _FLOAT32_BITS - 1


def _three_columns(slots: int, width: int, in_scales: bool, is_far: Tensor, bits: Seeded) -> Tensor:
    """Returns [rows, 3]: an even column, an odd one beside it, and an odd one at any distance."""
    first = bits.integers(0, slots - 2, is_far.shape).masked_fill(is_far, 0)
    distances = bits.integers(0, slots, is_far.shape) >> bits.integers(0, slots.bit_length(), is_far.shape)
    third = (first + 2 + distances % (slots - 2)).remainder(slots).masked_fill(is_far, slots - 1)
    return torch.stack([first, first + in_scales, third], dim=1) * width + torch.tensor([0, 1, 1])


def _note_accumulator(
    problem: Problem, expected: Tensor, depths: Tensor, columns: Tensor, y: Tensor, conventions: Conventions
) -> None:
    tie, deepest = _tie_and_deepest(problem.gemm)
    is_lost = (y != expected).any(dim=1)
    if not is_lost.any():
        if deepest in depths:
            conventions.setdefault("accumulator", [f"at least {deepest + 1} bits"])
        return
    widths = [name for count in range(_FLOAT32_BITS, 7, -1) for name in (f"{count} bits", f"at most {count} bits")]
    kept = int(depths[is_lost].min())
    _keep_the_later(conventions, "accumulator", widths, f"{'at most ' * (kept == tie)}{kept} bits")
    first, _, third = columns[is_lost].T
    is_all = problem.K >= _LONG_K and (first - third).abs().max() >= problem.K // 2
    span = _SPANS[-1 if is_all else int((first ^ third).max()).bit_length()]
    _keep_the_later(conventions, "span of the accumulator", _SPANS, span)


def _keep_the_later(conventions: Conventions, question: str, order: Sequence[str], name: str) -> None:
    so_far = [earlier for earlier in conventions.get(question, ()) if earlier in order]
    conventions[question] = [max([name, *so_far], key=order.index)]


def subnormals(problem: Problem, what: str, bits: Seeded) -> Case:
    """Returns a case of the recipe of ties in which the "results", or else the "activations", lie below 2^-126."""
    rows, is_result = problem.nearest_rows(17), what == "results"
    columns = 2 * bits.integers(0, problem.K // 2 - 1, (rows, 1)) + is_result
    exponents = torch.full(scale_blocks(problem, rows), -126 if is_result else -127)
    numbers = scattered(problem, columns, torch.ones(rows, 1))
    if (form := problem.gemm.activations) and form.scales_are_fp8:
        numbers, exponents = numbers / 2, exponents + 1  # its global scale takes one more binade off
    y = (weight_of(problem).columns(columns[:, 0]) * 2.0 ** (-126 if is_result else -127)).to(problem.dtype)
    kept, flushed = Exact(y, any_zero_sign=True), Between(y, other=Exact(torch.zeros_like(y)), any_zero_sign=True)
    answer = OneOf(f"subnormal {what}", {"kept": kept, "flushed to zero": flushed}, nested=True)
    return Case((argument(problem, with_powers_of_two(problem, numbers, exponents)),), answer)


def full_products(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns a case of the one-hot recipe in which x has full mantissas too. Its roundings show where scales go in."""
    gemm, weight = problem.gemm, weight_of(problem)
    x, columns, entries, x_scales = _full_entries(problem, rows, bits)
    outputs, entries = torch.arange(problem.N), entries[:, :, None]
    weights, scales = weight.at(outputs, columns[:, :, None]), weight.scales_at(outputs, columns[:, :1])
    precise, outer = (weights * entries).sum(dim=1), x_scales * _outermost(weight, scales)

    def rounded(values: Tensor) -> Tensor:
        return rounded_once(values, gemm.dtype).double()

    unscaled = rounded(precise / outer)
    ways = {
        "after the sum": precise,
        "after the sum is rounded": (unscaled * outer).where(unscaled.isfinite(), precise),
        "before the sum, rounding the weight": (rounded(weights) * entries).sum(dim=1),
    }
    if gemm.takes_scaled:
        ways["before the sum, rounding both operands"] = (rounded(weights) * rounded(entries)).sum(dim=1)
    # A kernel that takes an offset off integer codes errs in proportion to the scale, even where the code is zero.
    sizes, limits = weights.abs() + scales.abs()[:, None] * (weight.form.dtype is torch.int8), torch.finfo(gemm.dtype)
    errors = sizes * entries.abs() * max(2 * limits.eps, 2.0**-12) + (2 + sizes) * limits.tiny * limits.eps
    demand = _within(precise, errors.sum(dim=1), gemm.dtype, partial(advice.on_one_product, gemm, precise))
    if gemm.dtype is not torch.float32:
        fits_14_bits = weights.abs().amax(dim=1) <= 4 * weights.abs().amin(dim=1)
        note = partial(_note_scaling, {name: rounded(values) for name, values in ways.items()}, fits_14_bits)
        demand = _Measured(demand, note, any_zero_sign=True)
    return Case((argument(problem, x),), demand)


def _full_entries(problem: Problem, rows: int, bits: Seeded) -> tuple[Matrix | Tensor, Tensor, Tensor, Tensor | float]:
    """Returns x with entries below 1, their columns and their values by row, and the scale that a kernel applies last.

    Quantized rows have two entries side by side, since one product of narrow numbers needs no rounding.
    """
    form, columns = problem.gemm.activations, places(problem, (rows, 1), bits)
    if form is None:
        entries = bits.floats((rows, 1), problem.dtype, (-1, -1), bits=exact_bits(problem.dtype)).double()
        return scattered(problem, columns, entries), columns, entries, 1.0
    columns = columns % (problem.K // 2) * 2 + torch.arange(2 - problem.group % 2)
    largest = form.grid[form.grid > form.limit / 2]
    numbers = largest[bits.integers(0, len(largest) - 1, columns.shape)] * bits.signs((rows, 1))
    numbers[:, 1:] /= 8 if form.dtype is FP8 else 1
    exponents = torch.full(scale_blocks(problem, rows), -3 - int(math.log2(form.limit)) - 7 * form.scales_are_fp8)
    x, row = (
        any_activations(problem, scattered(problem, columns, numbers), exponents, bits),
        torch.arange(rows)[:, None],
    )
    return x, columns, x.at(row, columns), _outermost(x, x.scales_at(row, columns[:, :1]))


def _outermost(matrix: Matrix, scales: Tensor) -> Tensor | float:
    return matrix.global_scale if matrix.form.scales_are_fp8 else scales


def _note_scaling(ways: dict[str, Tensor], is_telling: Tensor, y: Tensor, conventions: Conventions) -> None:
    most_misfits = 1 + _MISFITS * int(is_telling.sum())
    fitting = [name for name, values in ways.items() if (y != values)[is_telling].sum() <= most_misfits]
    if len(fitting) < len(ways):
        fitting = fitting or ["in another way"]
        so_far = conventions.get("scaling", fitting)
        conventions["scaling"] = [name for name in so_far if name in fitting] or ["in ways that change with the sizes"]
