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
from samebits.harness.findings import Findings
from samebits.harness.problem import Problem
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case, NamedCases
from samebits.harness.values import Snapshot

Tensor = torch.Tensor
_FLOAT32_BITS = significant_bits(torch.float32)
_BINADES_OF_E4M3 = 14  # between its normal powers of two
_LONG_K = 8192  # from here on, a sum that stays narrow over half of K is taken to stay so over all of it
_SPANS = (*(f"{2**power:,} columns" for power in range(21)), "all of K")
_MISFITS = 0.01  # the share of outputs that may miss a way of scaling, through near-ties in float32


@dataclass(frozen=True)
class _Measured(Answer):
    """The outputs must meet `demand`. `note(y, findings)` then records what they show."""

    demand: Answer
    note: Callable[[Tensor, Findings], None]

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        if not (objections := self.demand.objections(actual, case, rig)):
            self.note(next(iter(specified(actual, case, rig).values())).cpu(), rig.findings)
        return objections


def _within(precise: Tensor, slack: Tensor, dtype: torch.dtype, explain: Callable[..., str | None]) -> Answer:
    low, high = (rounded_once(precise + side * slack, dtype) for side in (-1, 1))
    return Between(low, other=Exact(high), explain=explain, any_zero_sign=True)


def ties(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns rows whose terms are 1, half an ULP of the output, and 2^-p: the output tells whether the last survived.

    Up to the bits that every kernel must keep, it has to. Beyond them, it measures the accumulator.
    """
    (tie, deepest), slots = _tie_and_deepest(problem.gemm), max(3, problem.K // _slot_width(problem.gemm))
    turns = (torch.arange(rows) + bits.integers(0, 3, ())) % 4
    depths = bits.integers(tie, deepest, (rows,)).masked_fill(turns == 1, deepest)
    depths[turns % 2 == 0] = max(tie, problem.gemm.least_sum_bits - 1)
    first = bits.integers(0, slots - 2, (rows,)).masked_fill(turns == 1, 0)
    distances = bits.integers(0, slots, (rows,)) >> bits.integers(0, slots.bit_length(), (rows,))
    third = (first + 2 + distances % (slots - 2)).remainder(slots).masked_fill(turns == 1, slots - 1)
    return _three_terms(problem, depths, first, third, bits)


def ladder(problem: Problem) -> NamedCases:
    """Yields ties with every p side by side, and with the greatest p at every power of two along K."""
    (tie, deepest), slots = _tie_and_deepest(problem.gemm), problem.K // _slot_width(problem.gemm)
    rungs = [(depth, 2) for depth in range(tie, deepest + 1)]
    rungs += [(deepest, 2**power) for power in range(2, (slots - 1).bit_length())]
    rows = problem.nearest_rows(len(rungs))
    for start in range(0, len(rungs), rows):
        depths, third = torch.tensor(rungs)[torch.arange(start, start + rows) % len(rungs)].T
        draw = partial(_three_terms, problem, depths, torch.zeros_like(third), third, problem.bits("ladder", start))
        yield f"rows={rows}-ladder{start}", draw


def _slot_width(gemm: Gemm) -> int:
    """Returns how many columns a term takes: an even and an odd one, or in FP4, which has no range, a whole block."""
    return gemm.activations.block[1] if gemm.activations and gemm.activations.dtype is not FP8 else 2


def _three_terms(problem: Problem, depths: Tensor, first: Tensor, third: Tensor, bits: Seeded) -> Case:
    """Returns a row for each p in `depths`, with its first and its third term in these slots."""
    gemm, rows, width = problem.gemm, len(depths), _slot_width(problem.gemm)
    in_scales, (large, small) = width > 2, exponents_of_two_sizes(gemm.weights)
    columns = torch.stack([first, first + in_scales, third], dim=1) * width + torch.tensor([0, 1, 1])
    below = torch.stack([torch.zeros_like(depths), torch.full_like(depths, _tie_and_deepest(gemm)[0]), depths], dim=1)
    exponents = torch.tensor([0, large - small, large - small]) - below  # the odd columns have the small weights
    if problem.K // width < 3:
        columns, exponents = torch.zeros_like(columns[:, :1]), exponents[:, :1]
    exponents = exponents - exponents.amax(dim=1, keepdim=True)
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


def _note_accumulator(
    problem: Problem, expected: Tensor, depths: Tensor, columns: Tensor, y: Tensor, findings: Findings
) -> None:
    tie, deepest = _tie_and_deepest(problem.gemm)
    is_lost = (y != expected).any(dim=1)
    if not is_lost.any():
        if deepest in depths:
            findings.conventions.setdefault("accumulator", [f"at least {deepest + 1} bits"])
        return
    widths = [name for count in range(_FLOAT32_BITS, 7, -1) for name in (f"{count} bits", f"at most {count} bits")]
    kept = int(depths[is_lost].min())
    _keep_the_later(findings, "accumulator", widths, f"{'at most ' * (kept == tie)}{kept} bits")
    first, _, third = columns[is_lost].T
    distance = int((first - third).abs().max())
    span = _SPANS[-1 if problem.K >= _LONG_K and distance >= problem.K // 2 else distance.bit_length()]
    _keep_the_later(findings, "span of the accumulator", _SPANS, span)


def _keep_the_later(findings: Findings, question: str, order: Sequence[str], name: str) -> None:
    so_far = [earlier for earlier in findings.conventions.get(question, ()) if earlier in order]
    findings.conventions[question] = [max([name, *so_far], key=order.index)]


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
    precise, weight_scales = (weights * entries).sum(dim=1), _outermost(weight, scales)

    def rounded(values: Tensor) -> Tensor:
        return rounded_once(values, gemm.dtype).double()

    def rounded_before(last_scales: Tensor | float) -> Tensor:
        unscaled = rounded(precise / last_scales)
        return (unscaled * last_scales).where(unscaled.isfinite(), precise)

    ways = {
        "after the sum": precise,
        "after the sum is rounded": rounded_before(x_scales * weight_scales),
        "before the sum, rounding the weight": (rounded(weights) * entries).sum(dim=1),
    }
    if gemm.takes_scaled:
        ways["after the sum, rounding between the two scales"] = rounded_before(weight_scales)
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


def _note_scaling(ways: dict[str, Tensor], is_telling: Tensor, y: Tensor, findings: Findings) -> None:
    most_misfits = 1 + _MISFITS * int(is_telling.sum())
    fitting = [name for name, values in ways.items() if (y != values)[is_telling].sum() <= most_misfits]
    if len(fitting) < len(ways):
        findings.observed("scaling", fitting or ["in another way"], "in ways that change with the sizes")
