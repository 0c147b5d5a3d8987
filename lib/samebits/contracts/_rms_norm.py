"""The contract of an RMS norm, alone or fused with the residual's addition."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from samebits.contracts._arithmetic import measuring, ties_and_subnormals
from samebits.contracts._rounding import Bounds, allowed_roundings, by_rounding
from samebits.contracts._rows import A_PREFILL, MODEL_WIDTHS, MOST_ELEMENTS, batches_of, hostile_rows, variants
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.answers import Answer
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Argument, Case, Function, NamedCases
from samebits.harness.subject import Subject

Tensor = torch.Tensor
_EPSILONS = (1e-6, 1e-5, 1e-8)
_OF_MEAN_SQUARE_1 = [1.5] * 7 + [0.5] + [0.0] * 8
_BITS, _TIES_TRIED = range(28, 5, -1), 6
_SUMS = (", from the rounded sum", ", from the unrounded sum")


def rms_norm(
    norm: Function,
    residual: bool = False,
    rounding: str | None = None,
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    **options: Any,
) -> Subject:
    """`norm(x[T, K], weight[K], eps)` gives `x / sqrt(mean(x ** 2) + eps) * weight`.

    With `residual`, `norm(x, residual, weight, eps)` gives that of `x + residual`, and then the sum itself.
    `rounding` is `"once"`, or `"stepwise"` for a kernel that also rounds before the weight. By default either passes.
    """
    roundings = tuple(name + of for name in allowed_roundings(rounding) for of in (_SUMS if residual else [""]))
    contract = Contract(
        "rms_norm",
        ["x", *["residual"] * bool(residual), Argument("weight", shared=True), "eps"],
        [Recipe("rows", _draw)],
        axes={"K": Axis(128, 65537, large=(*MODEL_WIDTHS, 65537))},
        variants=variants(dtypes, residual=bool(residual), roundings=roundings),
        points=A_PREFILL,
        special_cases=_special_cases,
        most_work=MOST_ELEMENTS,
        timed=lambda device: {"K": 4096, "rows": 1025},
    )
    return contract(norm, **options)


def _draw(problem: Problem, rows: int, bits: Seeded) -> Case:
    dtype, width = problem.dtype, problem.K
    terms = [hostile_rows(bits, rows, width, dtype)]
    if problem.residual:  # about as large as x, far larger, or unrelated
        alike = terms[0].roll(1, dims=1) * bits.floats((rows, 1), torch.float32, (-2, 0)) * bits.signs((rows, width))
        terms.append(alike.to(dtype).where(bits.integers(0, 2, (rows, 1)) > 0, hostile_rows(bits, rows, width, dtype)))
    weight = bits.floats((width,), dtype, (-4, 3)).masked_fill(torch.arange(width) % 29 == 11, 0)
    return _case(problem, terms, weight, _EPSILONS[rows % len(_EPSILONS)])  # one eps a size, since a graph freezes it


def _special_cases(problem: Problem) -> NamedCases:
    def of_weights(weight: Tensor) -> Case:
        return _probe(problem, (normalized * 2**14).repeat(problem.nearest_rows(3), 1), weight)

    if problem.is_usual and problem.K >= 16:
        normalized = torch.ones(problem.K, dtype=torch.float64)
        normalized[: problem.K // 16 * 16] = torch.tensor(_OF_MEAN_SQUARE_1).repeat(problem.K // 16)
        yield from ties_and_subnormals(problem.dtype, normalized, of_weights)
        for number, rows in enumerate(batches_of(problem, len(_BITS) * 2 * _TIES_TRIED)):
            yield f"sum-of-squares-{number}", partial(_near_a_tie, problem, rows)


def _near_a_tie(problem: Problem, rows: Tensor) -> Case:
    """Returns rows whose first output would be a tie if their sum of squares were 2^-bits smaller, or larger.

    It rounds to the right side only if the kernel has that sum, and its root, right to so many bits.
    """
    dtype, width, step = problem.dtype, problem.K, torch.finfo(problem.dtype).eps
    place, is_larger, which = rows // (2 * _TIES_TRIED), rows // _TIES_TRIED % 2 == 1, rows.double() % _TIES_TRIED
    tie = (35 + 5 * which) / 64 + step / 4
    x = torch.zeros(len(rows), width, dtype=torch.float64)
    x[:, 0] = (21 - which) * 2.0 ** (6 - width.bit_length() // 2)
    shift = powers_of_two(-torch.tensor(_BITS)[place]).double() * (2 * is_larger - 1)
    missing = width * ((x[:, 0] / tie).square() - _EPSILONS[-1]) * (1 + shift) - x[:, 0].square()
    for column in torch.linspace(0, width - 1, 8).long()[1:]:  # each square leaves at most 2^-5 of what is missing
        x[:, column] = (missing.sqrt() * (1 - step)).to(dtype)
        missing -= x[:, column].square()

    def measure(output: Tensor) -> int:
        wrong = place[(output[:, 0] < tie) != is_larger]
        return int(wrong.max()) + 1 if len(wrong) else 0

    names = [*(f"right to {bits} bits" for bits in _BITS), f"right to under {_BITS[-1]} bits"]
    return measuring(_probe(problem, x, torch.ones(width, dtype=dtype)), "sum of squares", names, measure)


def _probe(problem: Problem, x: Tensor, weight: Tensor) -> Case:
    x = x.to(problem.dtype)
    return _case(problem, [x, *[torch.zeros_like(x)] * problem.residual], weight, _EPSILONS[-1])


def _case(problem: Problem, terms: list[Tensor], weight: Tensor, eps: float) -> Case:
    dtype, width = problem.dtype, problem.K

    def answer_for(rounding: str) -> Answer:
        total = sum(term.double() for term in terms[1:]) + terms[0].double()
        x = total.to(dtype).double() if rounding.endswith(_SUMS[0]) else total
        mean_square = x.square().mean(dim=1, keepdim=True)
        # The error of a float32 sum grows with the root of its length, if it is added up in order.
        normalized = Bounds.near(x * (mean_square + eps).rsqrt(), 2.0**-19 * max(1, math.sqrt(width) / 16))
        normalized = normalized.rounded(dtype) if rounding.startswith("stepwise") else normalized
        return normalized.map(weight.double().mul).answer(
            dtype,
            lambda at: (
                f"in row {at[0]} the mean square is {float(mean_square[at[0]]):.6g} and eps {eps:g};"
                f" x is {float(x[at]):.6g} and the weight {float(weight[at[1]]):.6g}"
            ),
            *[total.to(dtype)] * problem.residual,
        )

    return Case((*terms, weight, eps), by_rounding(problem.roundings, answer_for))
