"""The contract of an activation times a second input, as in SwiGLU and GeGLU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from samebits.contracts._options import one_of
from samebits.contracts._rounding import TINY, Bounds, allowed_roundings, by_rounding
from samebits.contracts._rows import (
    A_PREFILL,
    MODEL_WIDTHS,
    MOST_ELEMENTS,
    every_value,
    hostile_rows,
    rows_for_every_value,
    variants,
)
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Answer
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Case, Function, NamedCases
from samebits.harness.subject import Subject

_HAIR = 2.0**-16  # a fast exponential's error grows with its argument
# For each kind, the share of the gate that passes; its absolute error in float32; and the gate at which it saturates.
_KINDS: dict[str, tuple[Callable[[torch.Tensor], torch.Tensor], float, float]] = {
    "silu": (torch.sigmoid, TINY, 128),
    "gelu": (torch.special.ndtr, 2.0**-21, 8),
    "gelu-tanh": (lambda x: torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), 2.0**-21, 8),
}


def gated_activation(
    activate: Function,
    kind: str = "silu",
    rounding: str | None = None,
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    **options: Any,
) -> Subject:
    """`activate(gate[T, K], up[T, K])` gives `silu(gate) * up`, or the same with `"gelu"` or `"gelu-tanh"`.

    `rounding` is `"once"`, or `"stepwise"` for a kernel that also rounds before the product. By default either passes.
    """
    one_of("kind", kind, *_KINDS)
    contract = Contract(
        "gated_activation",
        ["gate", "up"],
        [Recipe("rows", _draw)],
        axes={"K": Axis(128, 65537, large=(*MODEL_WIDTHS, 65537))},
        variants=variants(dtypes, kind=kind, roundings=allowed_roundings(rounding)),
        special_cases=_every_gate,
        points=A_PREFILL,
        most_work=MOST_ELEMENTS,
        timed=lambda device: {"K": 14336, "rows": 257},
    )
    return contract(activate, **options)


def _draw(problem: Problem, rows: int, bits: Seeded) -> Case:
    gate, up = (hostile_rows(bits, rows, problem.K, problem.dtype) for _ in range(2))
    usual = bits.uniform(gate.shape, problem.dtype, bound=8)
    return _case(problem, usual.where(bits.integers(0, 1, gate.shape) == 0, gate), up)


def _every_gate(problem: Problem) -> NamedCases:
    def draw(bits: Seeded) -> Case:
        shape = (rows_for_every_value(problem, problem.K), problem.K)
        gate = every_value(shape, problem.dtype, bits).nan_to_num(0, 0, 0)
        # Within a factor of two of the type's end, x * (1 + erf) overflows before it is halved.
        return _case(
            problem,
            gate.float().clamp(-(2.0**126), 2.0**126).to(gate.dtype),
            bits.floats(shape, problem.dtype, (-3, 2)),
        )

    if problem.is_usual:
        yield "every-value", partial(draw, problem.bits("every"))


def _case(problem: Problem, gate: torch.Tensor, up: torch.Tensor) -> Case:
    def answer_for(rounding: str) -> Answer:
        (share, error, saturated), x = _KINDS[problem.kind], gate.double()
        activated = Bounds.near(x * share(x), _HAIR, x.abs().clamp(max=saturated) * error + TINY * (x != 0))
        activated = activated.rounded(problem.dtype) if rounding == "stepwise" else activated
        return activated.map(up.double().mul).answer(
            problem.dtype, lambda at: f"there the gate is {float(gate[at]):.6g} and up {float(up[at]):.6g}"
        )

    return Case((gate, up), by_rounding(problem.roundings, answer_for))
