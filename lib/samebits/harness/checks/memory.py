"""The checks on memory that a subject must neither write nor read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

from samebits.core.bits.trees import map_tensors
from samebits.harness.fences import FencedAllocations, Fences, fresh_memory_holding
from samebits.harness.rig import FEW_ROWS, Probes, Rig
from samebits.harness.scenario import Function, Inputs
from samebits.harness.values import Snapshot, snapshot

# As floats: zero, NaN, and a large finite number, which a maximum does not ignore.
_FILLS = (0x00, 0xFF, 0x7B)


class _Watched:
    """The subject, built and called with one fill byte in all the memory that it has not written."""

    def __init__(self, rig: Rig, fill: int, function: Function | None = None) -> None:
        self._rig, self._fill, self._intercepting = rig, fill, True
        self.built_in = Fences(fill)
        place = partial(self.built_in.copy, device=rig.device)
        if function is None:
            function = self._under(self.built_in, lambda: rig.scenario.build(rig.device, place))
        self.function = function

    def run(self, inputs: Inputs) -> tuple[Snapshot, Fences]:
        fences, rig = Fences(self._fill), self._rig
        placed = map_tensors(partial(fences.copy, device=rig.device), inputs)
        return snapshot(self._under(fences, lambda: rig.call(placed, self.function))), fences

    def _under(self, fences: Fences, work: Callable[[], Any]) -> Any:
        with fresh_memory_holding(self._fill, self._rig.device):
            try:
                with FencedAllocations(fences) if self._intercepting else nullcontext():
                    return work()
            except Exception:
                if not self._intercepting:
                    raise
            # If it works unwatched, the watching was at fault and not the subject.
            self._intercepting = False
            self._rig.notes["its own allocations could not be fenced"] += 1
            return work()


def stays_in_bounds(rig: Rig) -> Probes:
    watched = cache(partial(_Watched, rig))
    earlier: list[Fences] = []  # a workspace may be allocated in one call and overrun in a later one

    def probe(rows: int) -> None:
        for fill in _FILLS[1:]:  # two, since a stray write may happen to equal one
            _, fences = watched(fill).run(rig.scenario.draw(rows).inputs)
            for kept in (fences, watched(fill).built_in, *earlier):
                kept.require_intact()
            if len(earlier) < len(_FILLS[1:]):
                earlier.append(fences)

    for rows in rig.scenario.within((*FEW_ROWS, 1025) if rig.is_first else FEW_ROWS):
        yield f"rows={rows}", partial(probe, rows)


def no_unwritten_reads(rig: Rig) -> Probes:
    @cache
    def instances() -> list[_Watched]:
        inputs = rig.scenario.draw(2).inputs
        first, second = (_Watched(rig, _FILLS[0]) for _ in range(2))
        alike = not rig.difference(first.run(inputs)[0], second.run(inputs)[0])
        rig.notes["builds differ, so none were compared"] += not alike
        return [_Watched(rig, fill, None if alike else first.function) for fill in _FILLS]

    def probe(rows: int) -> None:
        inputs = rig.scenario.draw(rows).inputs
        clean, *soiled = (instance.run(inputs)[0] for instance in instances())
        for fill, actual in zip(_FILLS[1:], soiled, strict=True):
            complaint = f"its answer changes when memory that it never wrote holds 0x{fill:02x} in place of 0x00"
            rig.require_same(actual, clean, complaint)

    for rows in rig.scenario.within(FEW_ROWS):
        yield f"rows={rows}", partial(probe, rows)
