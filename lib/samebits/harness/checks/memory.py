"""The checks on memory that a subject must neither write nor read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

from samebits.harness.checks.history import BUILDS_DIFFER
from samebits.harness.fences import FencedAllocations, Fences, fresh_memory_holding
from samebits.harness.findings import summary_of
from samebits.harness.rig import FEW_ROWS, Rig, Trials
from samebits.harness.scenario import Function, Inputs
from samebits.harness.values import Fault, Snapshot, SubjectError, cloned

# As floats: zero, NaN, and a large finite number, which a maximum does not ignore.
_FILLS = (0x00, 0xFF, 0x7B)


class _Watched:
    """The subject, built and called with one fill byte in all the memory that it has not written."""

    def __init__(self, rig: Rig, fill: int, function: Function | None = None) -> None:
        self._rig, self._fill, self._intercepting = rig, fill, True
        self.built_in = Fences(fill)
        place = partial(self.built_in.copy, device=rig.device)
        self.function = (
            function or self._under(self.built_in, lambda: None, lambda _: rig.scenario.build(rig.device, place))[1]
        )

    def run(self, inputs: Inputs) -> tuple[Snapshot, Fences]:
        fences, rig = Fences(self._fill), self._rig
        put = partial(rig.put, inputs, partial(fences.copy, device=rig.device))
        placed, returned = self._under(fences, put, partial(rig.invoke, function=self.function))
        rig.findings.counts["pinned buffers, which get no guards"] += fences.pinned
        return cloned(rig.outputs_of(returned, placed)), fences

    def _under(self, fences: Fences, prepare: Callable[[], Any], work: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Returns what `prepare` gave, and what `work` made of it while its allocations were fenced."""
        prepared = prepare()
        with fresh_memory_holding(self._fill, self._rig.device):
            try:
                with FencedAllocations(fences) if self._intercepting else nullcontext():
                    return prepared, work(prepared)
            except SubjectError as raised:
                if not self._intercepting:
                    raise
                error = summary_of(raised.__cause__ or raised)
            prepared = prepare()
            result = prepared, work(prepared)
        # It works unwatched, so the watching was at fault. The inputs still have their guards.
        self._intercepting = False
        self._rig.findings.obstacle = f"its own buffers could not be watched, since it then raises an error\n{error}"
        return result


def stays_in_bounds(rig: Rig) -> Trials:
    watched = cache(partial(_Watched, rig))
    earlier: list[Fences] = []  # a workspace may be allocated in one call and overrun in a later one

    def trial(rows: int) -> None:
        for fill in _FILLS[1:]:  # two, since a stray write may happen to equal one
            _, fences = watched(fill).run(rig.scenario.draw(rows).inputs)
            for kept in (fences, watched(fill).built_in, *earlier):
                kept.require_intact()
            if len(earlier) < len(_FILLS[1:]):
                earlier.append(fences)

    for rows in rig.scenario.within((*FEW_ROWS, 1025) if rig.is_first else FEW_ROWS):
        yield f"rows={rows}", partial(trial, rows)


def no_unwritten_reads(rig: Rig) -> Trials:
    @cache
    def instances() -> list[_Watched]:
        inputs = rig.scenario.draw(2).inputs
        first, second = (_Watched(rig, _FILLS[0]) for _ in range(2))
        alike = not rig.difference(first.run(inputs)[0], second.run(inputs)[0])
        rig.findings.counts[BUILDS_DIFFER] += not alike
        return [_Watched(rig, fill, None if alike else first.function) for fill in _FILLS]

    def trial(rows: int) -> None:
        case = rig.scenario.draw(rows)
        clean, *others = (instance.run(case.inputs)[0] for instance in instances())
        for fill, actual in zip(_FILLS[1:], others, strict=True):
            complaint = f"its answer changes when memory that it never wrote holds 0x{fill:02x} in place of 0x00"
            try:
                rig.require_same(actual, clean, complaint)
            except Fault as fault:
                # If the fill alone decides, this is the cause, also of a failure of `repeatable`.
                fault.is_a_cause = not any(rig.difference(instances()[0].run(case.inputs)[0], clean) for _ in range(3))
                raise
        rig.require_contracts_answer(clean, case)

    for rows in rig.scenario.within(FEW_ROWS):
        yield f"rows={rows}", partial(trial, rows)
