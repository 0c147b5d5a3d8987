"""The contract of a mixture of experts' router."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from samebits.contracts._options import one_of
from samebits.contracts._router_answer import Routed
from samebits.contracts._routing import REAL_ROUTERS, with_enough_experts
from samebits.contracts._rows import variants
from samebits.core.bits.seeded import Seeded, powers_of_two, significant_bits
from samebits.core.errors import InputError
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe, positive_ints
from samebits.harness.scenario import Argument, Case, Function, NamedCases
from samebits.harness.subject import Subject

Tensor = torch.Tensor
_LOGITS_OF_A_PREFILL = 1 << 19


def router(
    route: Function,
    scoring: str = "softmax",
    groups: tuple[int, int] | None = None,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16),
    **options: Any,
) -> Subject:
    """`route(logits[T, E], bias, top_k)` gives `(ids, weights)`, each `[T, top_k]`, with weights that add up to 1.

    With `scoring="sigmoid"`, a float32 `bias[E]` joins in the choice and not in the weights. Otherwise it is None.
    `groups=(8, 4)` cuts the experts into 8 groups, of which each token keeps to the best 4.
    """
    one_of("scoring", scoring, "softmax", "sigmoid")
    if groups is not None and (len(positive_ints("groups", groups)) != 2 or groups[0] < groups[1]):
        raise InputError(f"groups must be the number of groups and how many of them are kept, not {groups!r}")
    contract = Contract(
        "router",
        ["logits", Argument("bias", shared=True), "top_k"],
        [
            Recipe("ordinary", partial(_draw, _ordinary)),
            Recipe("ties", partial(_draw, _tied)),
            Recipe("extreme", partial(_draw, _extreme)),
        ],
        axes={"top_k": Axis(4, 32), "E": Axis(16, 1024, large=(1024,))},
        variants=variants(dtypes, scoring=scoring, groups=groups and tuple(groups)),
        points=[{"E": experts, "top_k": top_k} for experts, top_k in REAL_ROUTERS],
        special_cases=_special_cases,
        fitted=with_enough_experts,
        most_work=(1 << 20, 1 << 23),
        timed=lambda device: {"E": 256, "top_k": 8, "rows": 1025},
    )
    return contract(route, **options)


def _special_cases(problem: Problem) -> NamedCases:
    """Yields prefills, and scores too small for float32."""

    wanted: dict[str, tuple[int, Callable[[Problem, int, Seeded], Case]]] = {}
    if (problem.E, problem.top_k) in REAL_ROUTERS:
        logits = _LOGITS_OF_A_PREFILL // (1 if problem.recipe.name == "ordinary" else 8)
        wanted["prefill"] = logits // problem.E + 1, problem.recipe.draw
    if problem.is_usual:
        wanted |= {"prefill": (65537, problem.recipe.draw), "underflow": (64, partial(_draw, _underflowing))}
    for name, (rows, draw) in wanted.items():
        rows = problem.nearest_rows(rows)
        yield f"rows={rows}-{name}", partial(draw, problem, rows, problem.bits(name))


def _draw(logits_of: Callable[[Problem, int, Seeded], Tensor], problem: Problem, rows: int, bits: Seeded) -> Case:
    logits = logits_of(problem, rows, bits).to(problem.dtype)
    bias = _bias(problem, bits, tied=logits_of is _tied) if problem.scoring == "sigmoid" else None
    return Case((logits, bias, problem.top_k), Routed(problem.groups, any_nan_payload=True))


def _spread(shape: tuple[int, ...], bits: Seeded) -> Tensor:
    """Returns values from -1 to 1, with full mantissas."""
    return bits.words(shape, torch.int32) * 2.0**-31


def _ordinary(problem: Problem, rows: int, bits: Seeded) -> Tensor:
    """Returns rows from nearly flat to peaked. In some, every logit is negative, or every one positive."""
    logits = _spread((rows, problem.E), bits) * powers_of_two(bits.integers(-2, 2, (rows, 1)))
    side = bits.integers(-2, 2, (rows, 1))
    return (logits.abs() * side.sign()).where(side.abs() == 2, logits)


def _tied(problem: Problem, rows: int, bits: Seeded) -> Tensor:
    """Returns rows of a few levels, which are equal, or from one ULP to a sixteenth apart."""
    levels = bits.integers(0, 1 << 20, (rows, problem.E)) % powers_of_two(bits.integers(0, 5, (rows, 1)))
    step = powers_of_two(-bits.integers(4, min(significant_bits(problem.dtype) - 1, 17), (rows, 1)))
    return (1 + levels * step) * bits.integers(-2, 2, (rows, 1)) / 2


def _extreme(problem: Problem, rows: int, bits: Seeded) -> Tensor:
    """Returns rows that are all very low or all very high, or in which a few experts are far ahead."""
    shape, kinds = (rows, problem.E), bits.integers(0, 5, (rows, 1))
    logits = _spread(shape, bits) * 4
    if problem.scoring == "sigmoid":
        shift = -bits.integers(8, 72, (rows, 1)).where(kinds > 1, -bits.integers(8, 120, (rows, 1)))
        return (logits * 18).where(kinds == 5, logits + shift)
    widest = 15 if problem.dtype is torch.float16 else 127
    exponents = bits.integers(4, widest, (rows, 1)).where(kinds == 0, bits.integers(4, 14, (rows, 1)))
    shift = powers_of_two(exponents) * (bits.integers(-3, 1, (rows, 1)) + 0.5).sign() * 1.5
    logits = (logits + shift).where(kinds < 4, logits * powers_of_two(bits.integers(2, 8, (rows, 1))))
    # Masked experts leave at least top_k others, which a group need not hold.
    ranks = (bits.permutation(problem.E) + bits.integers(0, problem.E, (rows, 1))) % problem.E
    is_masked = (bits.integers(0, 3, (rows, 1)) == 0) & (ranks >= problem.top_k * bits.integers(1, 2, (rows, 1)))
    return logits if problem.groups else logits.masked_fill(is_masked, -torch.inf)


def _underflowing(problem: Problem, rows: int, bits: Seeded) -> Tensor:
    """Returns rows whose sigmoids are all zero in float32, or whose softmax is subnormal but for the first."""
    logits = _spread((rows, problem.E), bits) - (200 if problem.scoring == "sigmoid" else 92)
    return logits if problem.scoring == "sigmoid" else logits.index_fill(1, torch.tensor(0), 0)


def _bias(problem: Problem, bits: Seeded, tied: bool) -> Tensor:
    """Returns biases around 0, around 7 as trained ones are, below -1, or in the hundreds. Some nearly tie."""
    centre = (0, 0, 0, 7, 7, -3, -7, -300)[int(bits.integers(0, 7, ()))]
    if tied:
        step = 2.0 ** -int(bits.integers(8, 16, ())) * bool(bits.integers(0, 3, ()))
        return (centre + bits.integers(-1, 1, (problem.E,)) * step).float()
    return (centre + _spread((problem.E,), bits) * 2.0 ** int(bits.integers(-8, 2, ()))).float()
