"""The contract of a loader that fuses packed shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations
from typing import Any

import torch

from samebits.contracts._int4_data import paired
from samebits.contracts._int4_dequantize import random_weight
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Exact
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Case, Function, NamedCases
from samebits.harness.subject import Subject
from samebits.inference.packed.weight import PackedWeight

Load = Callable[[Iterator[tuple[int, PackedWeight]]], PackedWeight]

_FORMATS = (
    (torch.float16, 32, 97), (torch.bfloat16, 32, 48), (torch.float32, 128, 300), (torch.float16, 128, 256),
    (torch.bfloat16, 64, 1), (torch.bfloat16, 32, 64),
)  # fmt: skip
# Equal shards, grouped-query attention's, unrelated ones, and more than sort as text.
_HEIGHTS = ((4,), (1, 1), (8, 8), (3, 5), (4, 4, 4), (16, 4, 4), (1, 7, 3), (2, 2, 2, 2), (5, 1, 9, 2), (2,) * 12)
_REAL_HEIGHTS = ((4096, 1024, 1024), (5632, 5632))


def fused_shards(load: Load, *, zero_points: bool = True, **options: Any) -> Subject:
    """`load(shards)` takes a one-shot iterator of (slot, PackedWeight), in any order, and gives the fused weight.

    Slots count from 0. Some shards carry zero points, which it must keep or refuse, unless `zero_points` is False.
    """
    variants: list[dict[str, Any]] = [
        {"dtype": dtype, "group": group, "K": k, "zeros": False} for dtype, group, k in _FORMATS
    ]
    variants += [variants[-1] | {"zeros": True, "may_refuse": True}] * zero_points
    contract = Contract(
        "fused_shards",
        ["shards"],
        [
            Recipe(
                "", lambda problem, rows, bits: _case(problem, (2 * rows, rows, rows), (2, 0, 1), problem.zeros, bits)
            )
        ],
        axes={"K": Axis(64, 2048, large=())},
        variants=variants,
        points=[
            {
                "dtype": torch.bfloat16,
                "group": 32,
                "K": 2048,
                "zeros": False,
                "may_refuse": False,
                "real": True,
                "rows": (1,),
            }
        ],
        build=_build,
        special_cases=partial(_every_order, zero_points),
        most_work=(1 << 17, 1 << 17),
        one_right_answer=True,
    )
    return contract(load, **options)


def _parts_of(weight: Any) -> dict[str, Any]:
    if not all(hasattr(weight, part) for part in ("codes", "scales", "shape", "group_size")):
        raise TypeError(f"load(shards) must give a PackedWeight, not {type(weight).__name__}")
    zeros = getattr(weight, "zeros", None)
    return {
        "shape": torch.tensor(tuple(weight.shape)),
        "group_size": torch.tensor(weight.group_size),
        "codes": weight.codes,
        "scales": weight.scales,
        "zeros": torch.full_like(weight.scales, 8, dtype=torch.uint8) if zeros is None else zeros,
    }


def _weight(problem: Problem, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None) -> PackedWeight:
    return PackedWeight(codes, scales, (len(codes), problem.K), problem.group, zeros)


def _build(load: Load, problem: Problem) -> Function:
    def arrivals(shards: Sequence[dict[str, Any]]) -> Iterator[tuple[int, PackedWeight]]:
        for shard in shards:
            weight = _weight(problem, shard["codes"], shard["scales"], shard["zeros"])
            yield from ((slot, weight) for slot in shard["slots"])

    return lambda shards: _parts_of(load(arrivals(shards)))


def _case(problem: Problem, heights: Sequence[int], arrival: Sequence[int], with_zeros: bool, bits: Seeded) -> Case:
    """The answer is made first and cut into shards, so nothing here fuses anything."""
    heights = list(map(problem.nearest_rows, heights))
    nibbles, scales, zeros = random_weight(bits, sum(heights), problem.K, problem.group, problem.dtype, with_zeros)
    whole = _weight(problem, paired(nibbles), scales, zeros)
    pieces = [tensor.split(heights) for tensor in whole.tensors] + [[None] * len(heights)] * (zeros is None)
    shards = [
        {"slots": (slot,), "codes": pieces[0][slot], "scales": pieces[1][slot], "zeros": pieces[2][slot]}
        for slot in arrival
    ]
    return Case((shards,), Exact(_parts_of(whole)), may_refuse=with_zeros and not problem.zeros)


def _tied(problem: Problem) -> Case:
    """Returns one object for two slots, as when a model ties k and v."""
    ((shard,),) = _case(problem, (3,), (0,), False, problem.bits("tied")).inputs
    twice = _weight(problem, shard["codes"].repeat(2, 1), shard["scales"].repeat(2, 1), None)
    return Case(([shard | {"slots": (1, 0)}],), Exact(_parts_of(twice)))


def _every_order(zero_points: bool, problem: Problem) -> NamedCases:
    is_real = problem.fields.get("real", False)
    for heights in () if problem.zeros else _REAL_HEIGHTS if is_real else _HEIGHTS:
        slots = range(len(heights))
        shuffled = [tuple(problem.bits(turn).permutation(len(slots)).tolist()) for turn in range(3)]
        for arrival in permutations(slots) if len(slots) <= 4 else [tuple(slots), *shuffled]:
            name = f"rows={'+'.join(map(str, heights))}-order={','.join(map(str, arrival))}"
            yield name, partial(_case, problem, heights, arrival, False, problem.bits(name))
            if zero_points and not is_real:
                yield f"{name}-zeros", partial(_case, problem, heights, arrival, True, problem.bits(name))
    yield "tied", partial(_tied, problem)
