"""Judges subjects in child processes, so that a crash or a hang costs one verdict and no more."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from samebits.core.errors import InputError
from samebits.core.machine.vllm_setup import environment_for
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import Worker, follow
from samebits.harness.judge import Assignment
from samebits.harness.known_failures import KnownFailure, covers

IMPORT_SECONDS = 120  # at least: a short --timeout is meant for the kernel, not for loading torch


@dataclass
class Judgement:
    assignment: Assignment
    planned: list[str]
    crashes: dict[str, str]  # the known ones, by their keys in known_failures
    facts: dict[str, Any]  # for the subject's section of the receipt
    outcomes: list[Outcome] = field(default_factory=list)
    case: str = ""  # the one now running
    in_an_oracle: bool = False
    process: dict[str, Any] | None = None
    printed: str = ""


def judge_apart(
    assignments: Sequence[Assignment],
    timeout: float,
    *,
    shared: bool = False,
    on_progress: Callable[[Judgement, int], None] = lambda judgement, waiting: None,
) -> Iterator[Judgement]:
    """Yields a judgement for each subject. Each gets a process; or, if `shared`, all get one until it dies."""
    waiting, earlier = [replace(assignment, crashes_seen={}) for assignment in assignments], list[Outcome]()
    while waiting:
        with _start(waiting if shared else waiting[:1], timeout) as worker:
            for judgement in _follow(worker, waiting, timeout, on_progress):
                judgement.outcomes[:0], earlier = earlier, []
                if (resumed := _after_a_known_crash(judgement)) is None:
                    yield judgement
                else:
                    waiting.insert(0, resumed)
                    earlier = [outcome for outcome in judgement.outcomes if outcome.name in resumed.checks_done]


def _start(assignments: Sequence[Assignment], timeout: float) -> Worker:
    batch, first = json.dumps([asdict(assignment) for assignment in assignments]), assignments[0]
    # Threads that spin while they wait make a check's small steps several times slower beside a busy core.
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    environment |= environment_for(first.device) if first.file == "vllm" else {}
    arguments = ["-m", "samebits.jobs.check.worker"]
    return Worker(lambda events: [*arguments, events, batch], max(timeout, IMPORT_SECONDS), environment)


def _follow(
    worker: Worker, waiting: list[Assignment], timeout: float, on_progress: Callable[[Judgement, int], None]
) -> Iterator[Judgement]:
    current, judged_any = None, False
    for _, event in follow(worker):
        if event["kind"] == "begun":
            assignment, *others = (replace(waiting[0], name=name) for name in event["names"])
            waiting[:1] = others
            current = Judgement(assignment, event["checks"], event["crashes"], event["facts"])
        elif current is None:
            continue
        elif event["kind"] == "case":
            current.case = event["case"]
        elif event["kind"] == "oracle":
            current.in_an_oracle = event["running"]
        elif event["kind"] == "outcome":
            current.outcomes.append(Outcome(**event["outcome"]))
        elif event["kind"] == "judged":
            current.facts |= event["facts"]
            current.process, current.printed = event["process"], worker.output()
            yield current
            current, judged_any = None, True
        worker.timeout = timeout if current else max(timeout, IMPORT_SECONDS)
        if current:
            on_progress(current, len(waiting))
    if current:
        yield _cut_short(current, worker)
    elif not judged_any:
        raise InputError(f"{waiting[0].file} does not import: {worker.cause_of_death()}")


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
        outcome.status, outcome.message = Status.NOT_RUN, f"in {case}: its process was killed, as when memory runs out"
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


def _after_a_known_crash(judgement: Judgement) -> Assignment | None:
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
