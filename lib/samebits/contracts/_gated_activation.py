"""The contract of an activation times a second input, as in SwiGLU and GeGLU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from samebits.contracts._arithmetic import ties_and_subnormals
from samebits.contracts._options import one_of
from samebits.contracts._rounding import TINY, Bounds, allowed_roundings, by_rounding
from samebits.contracts._rows import (
    A_PREFILL,
    MODEL_WIDTHS,
    MOST_ELEMENTS,
    batches_of,
    cases_of_every_value,
    every_value,
    hostile_rows,
    variants,
)
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Answer, Satisfies
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Case, Function, NamedCases
from samebits.harness.subject import Subject

_HUGE = 2.0**126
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
        special_cases=_special_cases,
        points=A_PREFILL,
        most_work=MOST_ELEMENTS,
        timed=lambda device: {"K": 14336, "rows": 257},
    )
    return contract(activate, **options)


def _draw(problem: Problem, rows: int, bits: Seeded) -> Case:
    gate, up = (hostile_rows(bits, rows, problem.K, problem.dtype) for _ in range(2))
    usual = bits.uniform(gate.shape, problem.dtype, bound=8)
    return _case(problem, usual.where(bits.integers(0, 1, gate.shape) == 0, gate), up)


def _special_cases(problem: Problem) -> NamedCases:
    def of_gates(gate: torch.Tensor, bits: Seeded) -> Case:
        return _case(problem, gate.where(gate.double().abs() <= _HUGE, 0), bits.floats(gate.shape, gate.dtype, (-3, 2)))

    def of_ups(up: torch.Tensor) -> Case:
        rows = problem.nearest_rows(3)
        return _case(problem, gates.to(problem.dtype).repeat(rows, 1), up.repeat(rows, 1))

    if problem.is_usual:
        gates = torch.full([problem.K], 48.0, dtype=torch.float64)  # all of it passes
        gates[1::2] = 0.5
        yield from ties_and_subnormals(problem.dtype, gates * _KINDS[problem.kind][0](gates), of_ups)
        yield from cases_of_every_value(problem, of_gates)
        yield from _extreme_gates(problem)


def _extreme_gates(problem: Problem) -> NamedCases:
    """Yields the cases for the 16-bit values that are NaN, infinite or huge."""
    gates = every_value((1 << 16,), problem.dtype, problem.bits("extreme"))
    gates = gates[~(gates.float().abs() <= _HUGE)]

    def draw(rows: torch.Tensor) -> Case:
        gate = gates[(rows[:, None] * problem.K + torch.arange(problem.K)) % len(gates)]
        return Case((gate, torch.full_like(gate, 0.25)), Satisfies(partial(_wrong_extreme, problem.kind, gate)))

    for number, rows in enumerate(batches_of(problem, -(-len(gates) // problem.K))):
        yield f"extreme-gates-{number}", partial(draw, rows)


def _wrong_extreme(kind: str, gate: torch.Tensor, output: torch.Tensor, *further: torch.Tensor) -> str | None:
    if further or (output.dtype, output.shape) != (gate.dtype, gate.shape):
        return "it should give one tensor like the gate"
    x, y = gate.double(), output.double()
    overflows = (y == torch.inf) & (kind != "silu")  # x * (1 + erf) may, before it is halved
    is_right = torch.where(x > 0, ((y - x / 4).abs() <= x * _HAIR) | overflows, y.abs() <= _HAIR)
    is_right = torch.where(x.isfinite(), is_right, y.isnan() | (y == x.clamp(min=0)))
    for place in (~is_right).nonzero()[:1].tolist():
        return f"at {place} it gives {float(y[tuple(place)]):.6g} for the gate {float(x[tuple(place)]):.6g} and up 0.25"
    return None


def _case(problem: Problem, gate: torch.Tensor, up: torch.Tensor) -> Case:
    def answer_for(rounding: str) -> Answer:
        (share, error, saturated), x = _KINDS[problem.kind], gate.double()
        activated = Bounds.near(x * share(x), _HAIR, x.abs().clamp(max=saturated) * error + TINY * (x != 0))
        activated = activated.rounded(problem.dtype) if rounding == "stepwise" else activated
        return activated.map(up.double().mul).answer(
            problem.dtype, lambda at: f"there the gate is {float(gate[at]):.6g} and up {float(up[at]):.6g}"
        )

    return Case((gate, up), by_rounding(problem.roundings, answer_for))
