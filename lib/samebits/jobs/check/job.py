"""Judges the subjects of a user's file or the adapters of a library, and records a verdict for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from samebits.core.errors import some_of
from samebits.core.text import one_line, show_output
from samebits.core.verdict import Status, verdict_of
from samebits.core.workers import Worker
from samebits.harness.check import arithmetic_of, case_gap, scope_of, what_ran
from samebits.harness.judge import Assignment
from samebits.jobs.check import targets
from samebits.jobs.check.isolation import Isolation
from samebits.jobs.check.judgements import Judgement
from samebits.jobs.run import Run


@dataclass(frozen=True)
class Options:
    """The options of `samebits check`."""

    device: str | None = None
    seed: int = 0
    case: str | None = None
    timeout: float | None = None
    jobs: int | None = None


def check_target(run: Run, server: Worker, target: str, options: Options) -> None:
    result, (source, name), device = run.result, targets.split(target), run.choose_device(options.device)
    result.scope = scope_of(target, device)
    result.gaps += filter(None, [case_gap(options.case)])
    is_whole, subjects, outside = not result.gaps, dict[str, Any](), dict[str, str]()
    result.facts |= {"subjects": subjects, "seed": options.seed}
    processes: list[dict[str, Any]] = []
    # On a GPU, a first call may wait minutes for the driver to compile a library's PTX.
    timeout = options.timeout or (120 if device == "cpu" else 600)

    def on_tick() -> None:
        result.outcomes = isolation.outcomes_so_far()  # an interrupt keeps what is known
        run.tick(*isolation.progress())

    with Isolation(server, timeout, on_tick) as isolation:
        asked = Assignment(name or "", source, device or "", options.seed, options.case)
        for judgement in isolation.judge(asked, options.jobs) if device else ():
            subject = judgement.assignment.name
            if reason := judgement.facts.get("outside_scope"):
                outside[subject] = reason
                result.facts["outside_scope"] = [f"{name}: {reason}" for name, reason in outside.items()]
                run.say(one_line(f"{subject}: outside the scope, since {reason}"))
            else:
                subjects[subject] = _reported(run, judgement, is_whole)
            processes += filter(None, [judgement.process])
            unchecked = [name for name, one in subjects.items() if one.get("behaviour_only")]
            result.scope = scope_of(target, device, unchecked)
            result.scope += f"; without {some_of(list(outside))}" if outside else ""
        result.outcomes = isolation.outcomes_so_far()
        result.facts["workers"] = {"processes": isolation.jobs}
    run.record_processes(processes)


def _reported(run: Run, judgement: Judgement, is_whole: bool) -> dict[str, Any]:
    """Prints a subject's verdict, notes any gap, and returns its section of the receipt."""
    subject, outcomes = judgement.assignment.name, judgement.outcomes
    verdict, statuses = verdict_of(outcomes, whole_scope_ran=is_whole), {one.name: one.status for one in outcomes}
    if arithmetic := arithmetic_of(outcomes):
        run.result.facts.setdefault("arithmetic", {})[subject] = arithmetic
    if not outcomes:
        run.result.gaps.append(f"{subject} has no such case")
    elif set(statuses.values()) == {Status.KNOWN_FAILURE}:
        run.result.gaps.append(f"no check of {subject} passed")
    show_output(f"{subject} printed", judgement.printed.strip())
    run.say(one_line(f"{subject}: {verdict}"))
    for line in what_ran(outcomes):
        run.say(one_line(f"  {line}"))
    return {"verdict": verdict, "checks": statuses, "source": None} | judgement.facts
