"""Reads a worker's reports into one judgement for each subject, also when the worker dies."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from samebits.core.verdict import Outcome, Status
from samebits.core.workers import Event, Worker
from samebits.harness.judge import Assignment
from samebits.harness.known_failures import KnownFailure, covers
from samebits.jobs.check.launch import IMPORT_SECONDS

KILLED = "its process was killed, as when memory runs out"


@dataclass
class Judgement:
    assignment: Assignment
    planned: list[str] = field(default_factory=list)
    crashes: dict[str, str] = field(default_factory=dict)  # the known ones, by their keys in known_failures
    facts: dict[str, Any] = field(default_factory=dict)  # for the subject's section of the receipt
    outcomes: list[Outcome] = field(default_factory=list)
    case: str = ""  # the one now running
    in_an_oracle: bool = False
    process: dict[str, Any] | None = None
    printed: str = ""
    refusal: str | None = None  # why its file could not be used
    had_company: bool = False  # other subjects ran at the same time


class Reports:
    """What one worker has said about the subjects that it judges in turn."""

    def __init__(self, worker: Worker, assignments: Sequence[Assignment], timeout: float) -> None:
        self.worker, self.waiting, self._timeout = worker, list(assignments), timeout
        self.current: Judgement | None = None
        self._judged_any = False

    def poll(self, sharers: int = 1) -> list[Judgement]:
        """Returns the judgements that have been completed since the last call."""
        return self.read(self.worker.poll(sharers))

    def read(self, events: Sequence[Event]) -> list[Judgement]:
        completed = list(filter(None, map(self._take, events)))
        self._judged_any |= bool(completed)
        self.worker.timeout = self._timeout if self.current else max(self._timeout, IMPORT_SECONDS)
        if self.worker.ended and self.current:
            completed.append(_cut_short(self.current, self.worker))
        elif self.worker.ended and not self._judged_any:
            completed.append(self._refused(f"{self.waiting[0].file} does not import: {self.worker.cause_of_death()}"))
        return completed

    def _take(self, event: Event) -> Judgement | None:
        if event["kind"] == "refused":
            return self._refused(event["message"])
        if event["kind"] == "begun":
            self.current = Judgement(self.waiting.pop(0), event["checks"], event["crashes"], event["facts"])
        elif (current := self.current) is None:
            return None
        elif event["kind"] == "case":
            current.case = event["case"]
        elif event["kind"] == "oracle":
            current.in_an_oracle = event["running"]
        elif event["kind"] == "outcome":
            current.outcomes.append(Outcome(**event["outcome"]))
        elif event["kind"] == "judged":
            current.facts |= event["facts"]
            current.process, current.printed, self.current = event["process"], self.worker.output(), None
            return current
        return None

    def _refused(self, message: str) -> Judgement:
        assignment, self.current = self.current.assignment if self.current else self.waiting.pop(0), None
        return Judgement(assignment, refusal=message)


def _cut_short(judgement: Judgement, worker: Worker) -> Judgement:
    assignment, done, cause = (
        judgement.assignment,
        {outcome.name for outcome in judgement.outcomes},
        worker.cause_of_death(),
    )
    running, *lost = [name for name in judgement.planned if name not in done] or ["ends cleanly"]
    case = judgement.case if judgement.case.partition("/")[0] == running else running
    outcome = Outcome(assignment.name, running, Status.FAIL, f"in {case}: {cause}", assignment.rerun(case))
    if worker.exit_code == -signal.SIGKILL:
        outcome.status, outcome.message = Status.NOT_RUN, f"in {case}: {KILLED}"
    elif judgement.in_an_oracle:
        outcome.status, outcome.message = Status.NOT_RUN, f"in {case}, its reference or formula {cause}"
    else:
        outcome.facts = {"case": case, "crash": cause.partition("\n")[0]}
    judgement.facts["no_digests"] = "its process ended early"
    judgement.outcomes.append(outcome)
    judgement.outcomes += [
        Outcome(assignment.name, name, Status.NOT_RUN, "its process had ended", facts={"follows": running})
        for name in lost
    ]
    return judgement


def after_a_known_crash(judgement: Judgement) -> Assignment | None:
    """Returns the rest of the work, if the subject lost its process or its CUDA context just as it is known to."""
    assignment = judgement.assignment
    for number, outcome in enumerate(judgement.outcomes):
        for key, crash in judgement.crashes.items() if "crash" in outcome.facts else ():
            seen, is_named = (
                assignment.crashes_seen or {},
                KnownFailure("", crash=crash).excuses_crash(outcome.facts["crash"]),
            )
            if is_named and key not in seen and covers(key, outcome.facts["case"]):
                done = tuple(earlier.name for earlier in judgement.outcomes[:number])
                return replace(assignment, crashes_seen=seen | {key: outcome.message}, checks_done=done)
    return None
