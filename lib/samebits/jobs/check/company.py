"""Keeps a subject from being blamed for the subjects that ran beside it, and its own faults from being excused."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import replace

from samebits.core.verdict import Outcome, Status
from samebits.harness.judge import Assignment
from samebits.jobs.check.judgements import KILLED, Judgement

_NOT_SEEN_AGAIN = (
    "it failed beside other subjects but not alone, so it has a race, or depends on free memory or a shared file "
    "(--jobs 1 judges each subject alone)"
)


def is_in_doubt(judgement: Judgement) -> bool:
    """Returns whether the other subjects may be the reason why this one did not pass."""
    return judgement.had_company and (_was_stopped(judgement) or bool(_doubtful_failures(judgement)))


def settled(first: Judgement, assignment: Assignment, judge_alone: Callable[[Assignment], Judgement]) -> Judgement:
    """Returns the judgement that stands, after the doubtful one has been tried again with the machine to itself."""
    if not _was_stopped(first):
        case = shlex.split(_doubtful_failures(first)[0].rerun)[-1]
        if any(outcome.status is Status.FAIL for outcome in judge_alone(replace(assignment, case=case)).outcomes):
            return first
    second, doubtful = judge_alone(assignment), _doubtful_failures(first)
    seen = {outcome.name: outcome for outcome in first.outcomes if _is_evidence(outcome)}
    for position, outcome in enumerate(second.outcomes):
        if outcome.status is Status.FAIL or (earlier := seen.get(outcome.name)) is None:
            continue
        if earlier in doubtful:
            earlier = replace(earlier, status=Status.NOT_RUN, message=f"{_NOT_SEEN_AGAIN}\n{earlier.message}", facts={})
        second.outcomes[position] = earlier
    return second


def _was_stopped(judgement: Judgement) -> bool:
    """Returns whether its file did not import this time, or memory ran short."""
    reasons = [outcome.message for outcome in judgement.outcomes if outcome.status is not Status.PASS]
    return bool(judgement.refusal) or any("out of memory" in reason or KILLED in reason for reason in reasons)


def _doubtful_failures(judgement: Judgement) -> list[Outcome]:
    """A port or a file that is taken, or a failed allocation, can show in any way.

    A hang is not in doubt, because the timeout allows for the others.
    """
    return [
        outcome
        for outcome in judgement.outcomes
        if outcome.status is Status.FAIL and outcome.rerun and not outcome.facts.get("crash", "").startswith("hung")
    ]


def _is_evidence(outcome: Outcome) -> bool:
    """Returns whether it is a failure by wrong bytes or a crash, which a later pass does not undo."""
    is_a_shortage = "out of memory" in outcome.message
    return outcome.status is Status.FAIL and not is_a_shortage and bool(outcome.facts.keys() & {"fault", "crash"})
