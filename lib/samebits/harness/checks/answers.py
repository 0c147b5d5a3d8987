"""The checks on what a subject answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from samebits.harness import made_up
from samebits.harness.answers import Answer, Exact, Formula, Unchecked
from samebits.harness.digests import record_digests
from samebits.harness.rig import FEW_ROWS, Rig, Trials
from samebits.harness.scenario import THRESHOLD_ROWS, Case
from samebits.harness.user_scenario import UserScenario
from samebits.harness.values import CannotTest

RIGHT_ANSWERS = "right answers"
_REPEATS = 8
_CALLS_OF_A_LONG_RUN = 300
_ROWS_WHEN_SCALED = (3, 33)
_NO_ANSWER = """its values are held against nothing. Add one of these lines to the Subject:
    formula=lambda x: ...,    # the mathematics in plain torch, which gets float64 inputs
    reference=lambda x: ...,  # a function that gives the very same bytes
    behaviour_only=True,      # if the values are not to be checked"""


def reference(rig: Rig) -> Trials:
    """Holds the subject against its reference, or against its contract's answers."""
    if not rig.subject.has_answers:
        raise CannotTest(_NO_ANSWER)
    return _against(rig, rig.scenario.reference if isinstance(rig.scenario, UserScenario) else None)


def formula(rig: Rig) -> Trials:
    return _against(rig, None)


def _against(rig: Rig, answer: Answer | None) -> Trials:
    """Holds every case against `answer`, or against its own. A formula also gets inputs scaled by powers of two."""

    def trial(make: Callable[[], Case]) -> None:
        case = make() if answer is None else replace(make(), answer=answer)
        if case.comes_after is not None:
            rig.run(case.comes_after)
        actual = rig.run_unless_refused(case.inputs) if case.may_refuse else rig.run(case.inputs)
        if actual is None or case.answer is None or isinstance(case.answer, Unchecked):
            return
        if type(case.answer) is not Exact:  # there the verdict already tells the bytes
            record_digests(rig, case.inputs, actual)
        rig.require_right(actual, case)
        rig.findings.counts[RIGHT_ANSWERS] += not case.may_refuse

    def when_scaled(case: Case) -> None:
        try:
            trial(lambda: case)
        except CannotTest:
            rig.findings.counts["scaled inputs that the formula cannot take"] += 1

    for name, make in rig.scenario.cases():
        yield name, partial(trial, make)
    for rows in rig.scenario.within(_ROWS_WHEN_SCALED) if answer is None and rig.scenario.is_usual else ():
        if isinstance((case := rig.scenario.draw(rows)).answer, Formula):
            for name, inputs in made_up.scaled(rig.scenario, case.inputs):
                scaled = Case(inputs, replace(case.answer, made_up=True), may_refuse=True)
                yield f"rows={rows}-{name}", partial(when_scaled, scaled)


def repeatable(rig: Rig) -> Trials:
    def trial(rows: int, calls: int) -> None:
        for case, is_made_up in rig.variants(rows):
            first, complaint = rig.run(case.inputs), "call {} differs from call 1 on the same input"
            for call in range(2, calls + 1):
                rig.require_same(rig.run(case.inputs), first, complaint.format(call), is_made_up)
            rig.require_contracts_answer(first, case)
            record_digests(rig, case.inputs, first, is_made_up)

    # With no answers, this is the only check that meets every size.
    for rows in rig.scenario.within(FEW_ROWS if rig.subject.has_answers else THRESHOLD_ROWS):
        yield f"rows={rows}", partial(trial, rows, 2 if rows not in FEW_ROWS else _REPEATS if rows <= 64 else 3)
    if rig.is_first:
        yield "long-run", partial(trial, 2, _CALLS_OF_A_LONG_RUN)
