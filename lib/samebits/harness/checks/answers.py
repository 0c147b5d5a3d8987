"""The checks on what a subject answers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from samebits.core.bits.trees import map_tensors
from samebits.harness.rig import FEW_ROWS, Probes, Rig
from samebits.harness.scenario import Case, Function, Inputs
from samebits.harness.values import Snapshot, snapshot

_REPEATS = 8
_CALLS_OF_A_LONG_RUN = 300


def reference(rig: Rig) -> Probes:
    def probe(make: Callable[[], Case]) -> None:
        case = make()
        if case.may_refuse and not rig.accepts(case.inputs):
            return
        require_answer(rig, case, rig.run(case.inputs))

    for name, make in rig.scenario.cases():
        yield name, partial(probe, make)
    yield from rig.scenario.trials(rig.run)


def require_answer(rig: Rig, case: Case, actual: Snapshot) -> None:
    if rig.subject.reference is None:
        rig.require_right(actual, case)
    else:
        expected = snapshot(_ask_reference(rig, rig.subject.reference, case.inputs))
        rig.require_same(actual, expected, "it differs from its reference")


def _ask_reference(rig: Rig, function: Function, inputs: Inputs) -> object:
    try:
        return rig.call(rig.put(inputs), function)
    except (RuntimeError, TypeError):
        if rig.device.type == "cpu":
            raise
        rig.notes["reference ran on the CPU"] += 1  # it uses numpy, or weights that lie there
        return function(*map_tensors(lambda tensor: tensor.clone(), inputs))


def repeatable(rig: Rig) -> Probes:
    def probe(rows: int, calls: int) -> None:
        for inputs, made_up in rig.variants(rows):
            first = rig.run(inputs)
            for call in range(2, calls + 1):
                rig.require_same(rig.run(inputs), first, f"call {call} differs from call 1 on the same input", made_up)

    for rows in rig.scenario.within(FEW_ROWS):
        yield f"rows={rows}", partial(probe, rows, _REPEATS if rows <= 64 else 3)
    if rig.is_first:
        yield "long-run", partial(probe, 2, _CALLS_OF_A_LONG_RUN)
