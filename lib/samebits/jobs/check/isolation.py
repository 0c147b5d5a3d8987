"""Judges subjects in child processes, so that a crash or a hang costs one verdict and no more."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from samebits.core.errors import InputError
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import Worker, follow
from samebits.harness.judge import Job

IMPORT_SECONDS = 120  # at least: a short --timeout is meant for the kernel, not for loading torch


@dataclass
class Judgement:
    job: Job
    planned: list[str]
    outcomes: list[Outcome] = field(default_factory=list)
    case: str = ""  # the one now running
    source: str | None = None
    process: dict[str, Any] | None = None
    printed: str = ""


def judge_apart(
    jobs: Sequence[Job],
    timeout: float,
    *,
    shared: bool = False,
    on_progress: Callable[[Judgement, int], None] = lambda judgement, waiting: None,
) -> Iterator[Judgement]:
    """One process for each subject; or, if `shared`, one for all of them until it dies."""
    waiting = list(jobs)
    while waiting:
        with _start(waiting if shared else waiting[:1], timeout) as worker:
            yield from _follow(worker, waiting, timeout, on_progress)


def _start(jobs: Sequence[Job], timeout: float) -> Worker:
    batch = json.dumps([asdict(job) for job in jobs])
    # Threads that spin while they wait make a check's small steps several times slower beside a busy core.
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    return Worker(
        lambda events: ["-m", "samebits.jobs.check.worker", events, batch], max(timeout, IMPORT_SECONDS), environment
    )


def _follow(
    worker: Worker, waiting: list[Job], timeout: float, on_progress: Callable[[Judgement, int], None]
) -> Iterator[Judgement]:
    current, judged_any = None, False
    for _, event in follow(worker):
        if event["kind"] == "begun":
            job, *others = (replace(waiting[0], name=name) for name in event["names"])
            waiting[:1] = others
            current = Judgement(job, event["checks"])
        elif current is None:
            continue
        elif event["kind"] == "case":
            current.case = event["case"]
        elif event["kind"] == "outcome":
            current.outcomes.append(Outcome(**event["outcome"]))
        elif event["kind"] == "judged":
            current.source, current.process, current.printed = event["source"], event["process"], worker.output()
            yield current
            current, judged_any = None, True
        worker.timeout = timeout if current else max(timeout, IMPORT_SECONDS)
        if current:
            on_progress(current, len(waiting))
    if current:
        yield _cut_short(current, worker.cause_of_death())
    elif not judged_any:
        raise InputError(f"{waiting[0].file} does not import: {worker.cause_of_death()}")


def _cut_short(judgement: Judgement, cause: str) -> Judgement:
    job, done = judgement.job, {outcome.name for outcome in judgement.outcomes}
    running, *lost = [name for name in judgement.planned if name not in done] or ["ends cleanly"]
    case = judgement.case or running
    judgement.outcomes.append(Outcome(job.name, running, Status.FAIL, f"in {case}: {cause}", job.rerun(case)))
    judgement.outcomes += [Outcome(job.name, name, Status.NOT_RUN, "its process had ended") for name in lost]
    return judgement
