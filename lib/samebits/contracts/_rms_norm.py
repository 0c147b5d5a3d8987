"""The contract of an RMS norm, alone or fused with the residual's addition."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from samebits.contracts._rounding import Bounds, allowed_roundings, by_rounding
from samebits.contracts._rows import A_PREFILL, MODEL_WIDTHS, MOST_ELEMENTS, hostile_rows, variants
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Answer
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Argument, Case, Function
from samebits.harness.subject import Subject

_EPSILONS = (1e-6, 1e-5, 1e-8)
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
    eps = _EPSILONS[rows % len(_EPSILONS)]  # one for each size, since a graph freezes it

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
