"""The contract of a loader that fuses packed shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import torch

from samebits.contracts._int4_data import SHORT_NAME, paired
from samebits.contracts._int4_dequantize import random_weight
from samebits.contracts._subjects import Claims, KnownFailures, subject_of
from samebits.core.bits.seeded import Seeded
from samebits.harness.scenario import Case, Contract, Function, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.inference.packed.weight import PackedWeight

Load = Callable[[Iterator[tuple[int, PackedWeight]]], PackedWeight]

_FORMATS = (
    (torch.bfloat16, 32, 64), (torch.bfloat16, 32, 48), (torch.float16, 32, 97), (torch.float32, 128, 300),
    (torch.float16, 128, 256), (torch.bfloat16, 64, 1),
)  # fmt: skip
# Equal shards, grouped-query attention's, unrelated ones, and more than sort as text.
_HEIGHTS = ((4,), (1, 1), (8, 8), (3, 5), (4, 4, 4), (16, 4, 4), (1, 7, 3), (2, 2, 2, 2), (5, 1, 9, 2), (2,) * 12)
_REAL_HEIGHTS = ((4096, 1024, 1024), (5632, 5632))


def fused_shards(
    load: Load, *, zero_points: bool = True, claims: Claims = (), known_failures: KnownFailures = None
) -> Subject:
    """`load(shards)` takes a one-shot iterator of (slot, PackedWeight), in any order, and gives the fused weight.

    Slots count from 0. Some shards carry zero points, which it must keep or refuse, unless `zero_points` is False.
    """

    def domain(purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
        if purpose is not Purpose.ANSWERS:
            yield _Loader(load, seed, *_FORMATS[2], (), False)
            if zero_points:
                yield _Loader(load, seed, *_FORMATS[0], (), True, may_refuse=True)
            return
        yield from (_Loader(load, seed, *stored_as, _HEIGHTS, zero_points) for stored_as in _FORMATS)
        yield _Loader(load, seed, torch.bfloat16, 32, 2048, _REAL_HEIGHTS, False)

    return subject_of(Contract("fused_shards", load, domain), claims, known_failures)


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


@dataclass
class _Loader(Scenario):
    load: Load
    seed: int
    dtype: torch.dtype
    group_size: int
    columns: int
    heights: Sequence[tuple[int, ...]]
    zero_points: bool
    may_refuse: bool = False

    one_right_answer = True

    def __post_init__(self) -> None:
        self.name = f"{SHORT_NAME[self.dtype]}-group{self.group_size}-K{self.columns}"

    def _weight(self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None) -> PackedWeight:
        return PackedWeight(codes, scales, (len(codes), self.columns), self.group_size, zeros)

    def build(self, device: torch.device, place: Callable[[torch.Tensor], torch.Tensor]) -> Function:
        def arrivals(shards: Sequence[Any]) -> Iterator[tuple[int, PackedWeight]]:
            for slots, *parts in shards:
                weight = self._weight(*parts)
                yield from ((slot, weight) for slot in slots)

        return lambda *shards: _parts_of(self.load(arrivals(shards)))

    def draw(self, rows: int, label: str = "") -> Case:
        return self._case((2 * rows, rows, rows), (2, 0, 1), self.zero_points, label)

    def name_of_input(self, number: int) -> str:
        arrival, part = divmod(number, 3 if self.zero_points else 2)
        return f"the {('codes', 'scales', 'zeros')[part]} of the shard that arrives as number {arrival + 1}"

    def _tied(self) -> Case:
        """One object for two slots, as when a model ties k and v."""
        ((_, codes, scales, _),) = self._case((3,), (0,), False).inputs
        return Case(
            (((1, 0), codes, scales, None),), _parts_of(self._weight(codes.repeat(2, 1), scales.repeat(2, 1), None))
        )

    def _case(self, heights: Sequence[int], arrival: Sequence[int], with_zeros: bool, label: str = "") -> Case:
        """The answer is made first and cut into shards, so nothing here fuses anything."""
        bits = Seeded(self.seed, self.name, heights, arrival, label)
        nibbles, scales, zeros = random_weight(
            bits, sum(heights), self.columns, self.group_size, self.dtype, with_zeros
        )
        whole = self._weight(paired(nibbles), scales, zeros)
        pieces = [tensor.split(list(heights)) for tensor in whole.tensors] + [[None] * len(heights)] * (zeros is None)
        shards = tuple(((slot,), *(piece[slot] for piece in pieces)) for slot in arrival)
        return Case(shards, _parts_of(whole), may_refuse=with_zeros)

    def cases(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        for heights in self.heights:
            slots = range(len(heights))
            shuffled = [tuple(Seeded(self.seed, turn).permutation(len(slots)).tolist()) for turn in range(3)]
            for arrival in permutations(slots) if len(slots) <= 4 else [tuple(slots), *shuffled]:
                name = f"rows={'+'.join(map(str, heights))}-order={','.join(map(str, arrival))}"
                yield name, partial(self._case, heights, arrival, False)
                if self.zero_points:
                    yield f"{name}-zeros", partial(self._case, heights, arrival, True)
        yield "tied", self._tied
