"""Judges the subjects of a user's file, and records a verdict for each."""

from __future__ import annotations

from typing import Any

from samebits.core.files.python_files import split_target
from samebits.core.verdict import Outcome, verdict_of
from samebits.harness.judge import Job, scope_gaps, scope_of
from samebits.jobs.check.isolation import Judgement, judge_apart
from samebits.jobs.run import Run


def check_file(run: Run, target: str, device: str | None, seed: int, case: str | None, timeout: float | None) -> None:
    result, (file, name), device = run.result, split_target(target), run.choose_device(device)
    result.scope, result.gaps = scope_of(target, device), result.gaps + scope_gaps(None, case)
    subjects: dict[str, Any] = {}
    result.facts |= {"subjects": subjects, "seed": seed}
    finished: list[Outcome] = []
    processes: list[dict[str, Any]] = []
    # On a GPU, a first call may wait minutes for the driver to compile a library's PTX.
    timeout = timeout or (120 if device == "cpu" else 600)

    def on_progress(current: Judgement, waiting: int) -> None:
        result.outcomes = finished + current.outcomes  # an interrupt keeps what is known
        run.progress(len(subjects) + len(current.outcomes) / (len(current.planned) + 1), len(subjects) + 1 + waiting)

    jobs = [Job(name or "", file, device, seed, case)] if device else []
    for judgement in judge_apart(jobs, timeout, on_progress=on_progress):
        verdict = verdict_of(judgement.outcomes, whole_scope_ran=not result.gaps)
        statuses = {outcome.name: outcome.status for outcome in judgement.outcomes}
        subjects[judgement.job.name] = {"verdict": verdict, "checks": statuses, "source": judgement.source}
        finished += judgement.outcomes
        result.outcomes = finished[:]
        processes += filter(None, [judgement.process])
        if not judgement.outcomes:
            result.gaps.append(f"{judgement.job.name} has no such case")
        run.writer.update(result)
        if judgement.printed.strip():
            run.say(judgement.printed.rstrip())
        refused = sum(outcome.facts.get("refused", 0) for outcome in judgement.outcomes)
        run.say(f"{judgement.job.name}: {verdict}" + (f" (it refused {refused} inputs, as it may)" if refused else ""))
    run.record_processes(processes)
