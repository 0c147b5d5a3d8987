"""Judges the subjects of a user's file or the adapters of a library, and records a verdict for each."""

from __future__ import annotations

from typing import Any

from samebits.core.errors import some_of
from samebits.core.text import one_line, show_output
from samebits.core.verdict import Outcome, Status, verdict_of
from samebits.harness.check import case_gap, scope_of, what_ran
from samebits.harness.judge import Assignment
from samebits.jobs.check import targets
from samebits.jobs.check.isolation import Judgement, judge_apart
from samebits.jobs.run import Run


def check_target(run: Run, target: str, device: str | None, seed: int, case: str | None, timeout: float | None) -> None:
    result, (source, name), device = run.result, targets.split(target), run.choose_device(device)
    result.scope = scope_of(target, device)
    result.gaps += filter(None, [case_gap(case)])
    is_whole, subjects, outside = not result.gaps, dict[str, Any](), dict[str, str]()
    result.facts |= {"subjects": subjects, "seed": seed}
    finished: list[Outcome] = []
    processes: list[dict[str, Any]] = []
    # On a GPU, a first call may wait minutes for the driver to compile a library's PTX.
    timeout = timeout or (120 if device == "cpu" else 600)

    def on_progress(current: Judgement, waiting: int) -> None:
        result.outcomes = finished + current.outcomes  # an interrupt keeps what is known
        run.progress(len(subjects) + len(current.outcomes) / (len(current.planned) + 1), len(subjects) + 1 + waiting)

    assignments = [Assignment(name or "", source, device, seed, case)] if device else []
    for judgement in judge_apart(assignments, timeout, on_progress=on_progress):
        subject, outcomes = judgement.assignment.name, judgement.outcomes
        if reason := judgement.facts.get("outside_scope"):
            outside[subject] = reason
            result.facts["outside_scope"] = [f"{name}: {reason}" for name, reason in outside.items()]
            run.say(one_line(f"{subject}: outside the scope, since {reason}"))
        else:
            verdict, statuses = (
                verdict_of(outcomes, whole_scope_ran=is_whole),
                {one.name: one.status for one in outcomes},
            )
            subjects[subject] = {"verdict": verdict, "checks": statuses, "source": None} | judgement.facts
            if not outcomes:
                result.gaps.append(f"{subject} has no such case")
            elif set(statuses.values()) == {Status.KNOWN_FAILURE}:
                result.gaps.append(f"no check of {subject} passed")
            show_output(f"{subject} printed", judgement.printed.strip())
            run.say(one_line(f"{subject}: {verdict}"))
            for line in what_ran(outcomes):
                run.say(one_line(f"  {line}"))
        finished += outcomes
        processes += filter(None, [judgement.process])
        result.outcomes = finished[:]
        result.scope = scope_of(target, device, [name for name, one in subjects.items() if one.get("behaviour_only")])
        result.scope += f"; without {some_of(list(outside))}" if outside else ""
        run.writer.update(result)
    run.record_processes(processes)
