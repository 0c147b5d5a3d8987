"""The contract of a drafter's selector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from samebits.contracts._options import weight_dtypes
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Exact
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe, positive_ints
from samebits.harness.scenario import Case
from samebits.harness.subject import Subject

Select = Callable[[torch.Tensor, int, float], tuple[torch.Tensor, torch.Tensor]]

_KINDS = 18
_TEMPERATURES = (0.7, 1.0, 0.05, 2.5, 1e-4, 300.0)
_VOCABULARIES = (255, 256, 1000, 1025, 4097, 32_000, 49_152, 65_537, 129_280, 262_145)
_LOWEST = dict.fromkeys((torch.bfloat16, torch.float32), torch.finfo(torch.bfloat16).min) | {torch.float16: -65504.0}
_EXP_ERROR = 2.0**-48  # how far a sound float64 exp, and the division before it, may be off


def draft_selector(
    select: Select,
    *,
    top_ks: Sequence[int] = (32, 1, 5, 64),
    dtypes: Sequence[torch.dtype] = (torch.bfloat16, torch.float32, torch.float16),
    **options: Any,
) -> Subject:
    """`select(logits[R, V], top_k, temperature)` gives `(ids, counts)`, as `draft_distribution` does."""
    (first, *other_top_ks), (usual, *other_dtypes) = positive_ints("top_ks", top_ks), weight_dtypes(dtypes)
    variants: list[dict[str, Any]] = [{"dtype": usual, "top": first, "temperature": 0.7, "rows": 4097}]
    variants += [variants[0] | {"top": top_k, "rows": 3 * _KINDS} for top_k in other_top_ks]
    # A row's kind depends on its place, so every problem gets enough rows for all the kinds.
    few = {"dtype": usual, "rows": (1, 2 * _KINDS)}
    points: list[dict[str, Any]] = [
        few | {"top": top_k, "V": size, "temperature": temperature}
        for top_k in (first, *other_top_ks)
        for size in (top_k, top_k + 1, 2 * top_k + 3)
        for temperature in _TEMPERATURES
    ]
    points += [
        few | {"top": top_k, "V": size, "temperature": _TEMPERATURES[turn % 4]}
        for turn, size in enumerate(_VOCABULARIES)
        for top_k in (first, variants[turn % len(variants)]["top"])
    ]
    points += [
        {"dtype": dtype, "top": first, "V": first + 301, "rows": (1, 8 * _KINDS), "may_refuse": True}
        for dtype in other_dtypes
    ]
    contract = Contract(
        "draft_selector",
        ["logits"],
        [Recipe("", _draw)],
        axes={"V": Axis(128, _VOCABULARIES[-1], smallest="top", large=())},
        variants=variants,
        points=points,
        weights=lambda problem, bits: (1.3 if problem.instance else problem.temperature,),
        build=lambda select, problem, temperature: lambda logits: _named(select(logits, problem.top, temperature)),
        one_right_answer=True,
        timed=lambda device: {"V": first + 301, "rows": 513},
    )
    return contract(select, **options)


def awkward_logits(
    bits: Seeded, rows: int, size: int, top_k: int, dtype: torch.dtype, temperature: float = 0.7
) -> torch.Tensor:
    """Returns logits whose rows take turns at the ways in which a selector goes wrong."""
    logits, first = bits.uniform((rows, size), torch.float32, bound=8), int(bits.integers(0, _KINDS - 1, ()))
    kinds = [logits[(kind - first) % _KINDS :: _KINDS] for kind in range(_KINDS)]

    def scattered(kind: int, count: int, values: torch.Tensor | float) -> None:
        places = bits.integers(0, size - 1, (len(kinds[kind]), count))
        kinds[kind].scatter_(1, places, torch.as_tensor(values, dtype=torch.float32).expand(places.shape))

    scattered(0, 2 * top_k, 8 + bits.uniform((len(kinds[0]), 2 * top_k), torch.float32, bound=4).abs())  # as real rows
    kinds[1].round_()  # ties everywhere, for the top too
    kinds[2].clamp_(max=0).mul_(kinds[2] < -7.5).mul_(bits.signs(kinds[2].shape)).clamp_(max=0)  # zeros of both signs
    kinds[3].fill_(-torch.inf)  # masked, with fewer than top_k tokens left
    scattered(3, max(1, top_k // 3), bits.uniform((len(kinds[3]), max(1, top_k // 3)), torch.float32))
    kinds[4].sub_(100)  # all far below zero
    kinds[5].fill_(1.5)
    kinds[6][:, -top_k:] += 16  # all the best at the end, and the very best last
    kinds[6][:, -1] = 25
    kinds[7].mul_(2.0**12 if dtype is torch.float16 else 2.0**100)
    kinds[8].mul_(2.0**-10)  # nearly uniform, so that neighbours in rank have equal counts
    scattered(9, 3 * top_k, 9.0)  # a tie at the cut among far-flung ids, with a few above it
    scattered(9, max(1, top_k // 2), 9.5)
    kinds[10].mul_(2.0**-20 if dtype is torch.float16 else 2.0**-130)  # subnormal
    kinds[11][:, size // 2 : size // 2 + 2 * top_k] += 16  # all the best in one tile
    scattered(12, 1, 8 + 9.0)  # one token takes nearly all, and counts near zero follow
    for row in kinds[13]:  # all the best in one lane
        row[size % 3 % size :: min(1024, 1 << max(0, (size // top_k).bit_length() - 1))] += 16
    kinds[14].copy_(torch.where(kinds[14] < 0, -torch.inf, _LOWEST[dtype]))  # masked in two ways
    scattered(14, 1, 0.0)
    kinds[15].sign_().mul_(2.0**-149)  # zeros only once they are rounded
    kinds[16].mul_(2.0**-22)  # so small beside the top that float32 cannot hold the difference
    scattered(16, 1, min(1.0, temperature))
    kinds[17].fill_(-torch.inf)  # a tie for the top, whose split the faintest weights decide
    scattered(17, 2, -temperature * (25.5 + bits.uniform((len(kinds[17]), 2), torch.float32, bound=2)))
    scattered(17, 2, 0.0)
    return logits.to(dtype)


def distribution_by_definition(row: np.ndarray, top_k: int, temperature: float) -> tuple[list[int], list[int]] | None:
    """Returns the ids and counts from numpy and Python's integers; None if the last bits of exp could change them."""
    contenders = np.flatnonzero(row >= np.partition(row, -top_k)[-top_k])
    ranked = contenders[np.argsort(-row[contenders], kind="stable")[:top_k]]
    exact, answers = np.exp((row[ranked] - row[ranked[0]]) / temperature) * 2.0**38, []
    for factor in (1 - _EXP_ERROR, 1, 1 + _EXP_ERROR):
        weights = np.rint(exact * factor).astype(np.int64)
        answers.append((weights << 24) // weights.sum())
    if not (np.array_equal(answers[0], answers[1]) and np.array_equal(answers[1], answers[2])):
        return None
    answers[1][0] += (1 << 24) - answers[1].sum()
    return np.sort(ranked).tolist(), answers[1][np.argsort(ranked)].tolist()


def _named(emitted: Any) -> dict[str, torch.Tensor]:
    ids, counts = (part.long() if part.dtype is torch.int32 else part for part in emitted)
    return {"ids": ids, "counts": counts}


def _draw(problem: Problem, rows: int, bits: Seeded) -> Case:
    (temperature,) = problem.weights
    while True:
        logits = awkward_logits(bits, rows, problem.V, problem.top, problem.dtype, temperature)
        answers = [
            distribution_by_definition(row, problem.top, temperature) for row in logits.bfloat16().double().numpy()
        ]
        if None not in answers:
            return Case((logits,), Exact(_named(torch.tensor(answers).unbind(dim=1))))
