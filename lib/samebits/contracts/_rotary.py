"""The contract of rotary position embedding, from tables of cosines and sines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial as bound
from typing import Any

import torch

from samebits.contracts._arithmetic import ties_and_subnormals
from samebits.contracts._options import one_of
from samebits.contracts._rounding import Bounds, allowed_roundings, by_rounding
from samebits.contracts._rows import MOST_ELEMENTS, hostile_rows, variants
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Answer
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Argument, Case, Function, NamedCases
from samebits.harness.subject import Subject

_FUSED = "stepwise, with a fused multiply-add"
_USUAL_POSITIONS, _MOST_POSITIONS = 67, (1 << 17) + 4099
_POINTS = [{"H": heads, "D": size, "rows": (1, 5, 17)} for heads, size in ((32, 128), (8, 80), (40, 96), (128, 64))]
_ALMOST_FLOAT32 = 2.0**-23


def rotary(
    rotate: Function,
    pairs: str = "halves",
    rounding: str | None = None,
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    partial: bool = True,
    **options: Any,
) -> Subject:
    """`rotate(x[T, H, D], positions[T], cos[P, R / 2], sin[P, R / 2])` turns the first R entries of each head.

    Pair i is entries i and i + R / 2, or with `"adjacent"` 2i and 2i + 1. R is always D if `partial` is false.
    `rounding` is `"once"`, or `"stepwise"` for a kernel that also rounds the products. By default either passes.
    """
    one_of("pairs", pairs, "halves", "adjacent")
    roundings = allowed_roundings(rounding)
    contract = Contract(
        "rotary",
        ["x", "positions", *(Argument(name, shared=True, constrained=True) for name in ("cos", "sin"))],
        [Recipe("partial", _draw), Recipe("whole", _draw)][not partial :],
        axes={"H": Axis(4, 128), "D": Axis(32, 512, smallest=2)},
        variants=variants(dtypes, pairs=pairs, roundings=(*roundings, *[_FUSED] * ("stepwise" in roundings))),
        points=_POINTS,
        special_cases=_special_cases,
        most_work=MOST_ELEMENTS,
        timed=lambda device: {"H": 32, "D": 128, "rows": 1025},
    )
    stated = options.pop("multiple_of", None) or {}
    return contract(rotate, multiple_of={"D": 2} | stated if isinstance(stated, dict) else stated, **options)


def _special_cases(problem: Problem) -> NamedCases:
    if not problem.is_usual:
        return
    rows, last = problem.nearest_rows(65), _MOST_POSITIONS - 1
    steps = torch.arange(rows)
    patterns = {
        "from-0": steps,
        "from-1000": steps + 1000,
        "two-requests": steps % 40,
        "all-0": steps * 0,
        "short-and-long": (steps * 77).where(steps % 2 == 0, steps),
        "past-2^17": last - steps * last // rows,
    }
    for name, positions in patterns.items():
        yield f"positions-{name}", bound(_draw, problem, rows, problem.bits(name), positions)
    cos = torch.full([problem.D // 2], 1.5, dtype=torch.float64)
    cos[1::2] = 0.5
    pair, _, _ = _pairing(problem.pairs, len(cos))
    yield from ties_and_subnormals(problem.dtype, cos[pair], bound(_without_sines, problem, cos))


def _without_sines(problem: Problem, cos: torch.Tensor, head: torch.Tensor) -> Case:
    rows, table = problem.nearest_rows(3), cos.to(problem.dtype).repeat(2, 1)
    return _case(problem, head.repeat(rows, problem.H, 1), torch.ones(rows, dtype=torch.int64), table, table * 0)


def _draw(problem: Problem, rows: int, bits: Seeded, positions: torch.Tensor | None = None) -> Case:
    dtype, size = problem.dtype, problem.D
    pairs = max(1, size // 2 * (2, 1, 3)[rows % 3] // 4) if problem.recipe.name == "partial" else size // 2
    # A partial rotation's width is a multiple of 8 where the head allows it, as in every model.
    pairs -= pairs % 4 * (pairs > 4 and pairs < size // 2)
    length = _USUAL_POSITIONS if positions is None else int(positions.max()) + 1
    at = bits.integers(0, length - 1, (rows,)) if positions is None else positions
    x = hostile_rows(bits, rows * problem.H, size, dtype).view(rows, problem.H, size)
    cos, sin = (bits.uniform((length, pairs), dtype) for _ in range(2))
    return _case(problem, x, at, cos, sin)


def _case(problem: Problem, x: torch.Tensor, positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Case:
    inputs = x, positions, cos, sin
    return Case(inputs, by_rounding(problem.roundings, bound(_answer, problem, *inputs)))


def _pairing(pairs: str, half: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns for each entry that turns its pair, whether it is the second of that, and the other entry."""
    entries = torch.arange(2 * half)
    if pairs == "halves":
        return entries % half, entries // half, (entries + half) % (2 * half)
    return entries // 2, entries % 2, entries ^ 1


def _answer(
    problem: Problem, x: torch.Tensor, positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rounding: str
) -> Answer:
    half = cos.shape[1]
    pair, is_second, partner = _pairing(problem.pairs, half)
    wide, (c, s) = x.double(), (table[positions][:, None, pair].double() for table in (cos, sin))
    own, crossed = wide[..., : 2 * half] * c, wide[..., partner] * s * (2 * is_second - 1)

    def rounded(product: torch.Tensor) -> torch.Tensor:
        return product.to(x.dtype).double()  # exact in float32, so it is rounded only once

    sums: dict[str, Callable[[], Bounds]] = {
        "once": lambda: Bounds.near(own + crossed, _ALMOST_FLOAT32),
        "stepwise": lambda: Bounds.near(rounded(own) + rounded(crossed), _ALMOST_FLOAT32),
        _FUSED: lambda: Bounds.near(rounded(own) + crossed, _ALMOST_FLOAT32).joined(
            Bounds.near(own + rounded(crossed), _ALMOST_FLOAT32)
        ),
    }
    in_float32 = (
        Bounds.near(own + crossed, 0, (own.abs() + crossed.abs()) * 2 * _ALMOST_FLOAT32)
        if x.element_size() == 4
        else None
    )
    turned = in_float32 or sums[rounding]()

    def explain(at: tuple[int, ...]) -> str:
        token, head, entry = at
        role = (
            f"is in pair {int(pair[entry])}, with entry {int(partner[entry])}" if entry < 2 * half else "must not turn"
        )
        return f"token {token} is at position {int(positions[token])}; entry {entry} of head {head} {role}"

    return turned.map(lambda part: torch.cat([part, wide[..., 2 * half :]], dim=2)).answer(x.dtype, explain)
