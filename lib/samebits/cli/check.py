"""`samebits check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar, say
from samebits.core.verdict import Outcome, verdict_of


def check(
    target: Annotated[str, typer.Argument(metavar="FILE[:NAME]", help="A Python file, or one subject in it.")],
    device: options.Device = None,
    out: options.Out = Path("reports/check"),
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the inputs.")] = 0,
    case: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Run only this check or case, as a failure names it. The run cannot pass."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0.1, help="How long one call may take. [default: 120; on a GPU, 600]"),
    ] = None,
) -> None:
    """Judge every module-level Subject of a Python file, each in a process of its own."""
    from samebits.cli.judging import judging, process_facts

    with judging("check", target, out) as (result, writer), progress_bar("checking") as show_progress:
        from samebits.core.files.python_files import split_target
        from samebits.core.machine.devices import choose_device
        from samebits.core.machine.identity import describe_machine, source_digests
        from samebits.harness.judge import Job, scope_gaps, scope_of
        from samebits.jobs.check.isolation import Judgement, judge_apart

        (file, name), choice = split_target(target), choose_device(device)
        result.scope, result.gaps = scope_of(target, choice.device), scope_gaps(choice.gap, case)
        subjects = result.facts["subjects"] = {}
        result.facts |= {"seed": seed, "machine": describe_machine(choice.device), "source": source_digests()}

        finished: list[Outcome] = []
        # On a GPU, a first call may wait minutes for the driver to compile a library's PTX.
        patience = timeout or (120 if choice.device == "cpu" else 600)

        def on_progress(current: Judgement, waiting: int) -> None:
            result.outcomes = finished + current.outcomes  # an interrupt keeps what is known
            show_progress(
                len(subjects) + len(current.outcomes) / (len(current.planned) + 1), len(subjects) + 1 + waiting
            )

        processes: list[dict[str, Any]] = []
        jobs = [Job(name or "", file, choice.device, seed, case)] if choice.device else []
        for judgement in judge_apart(jobs, patience, on_progress=on_progress):
            verdict = verdict_of(judgement.outcomes, whole_scope_ran=not result.gaps)
            statuses = {outcome.name: outcome.status for outcome in judgement.outcomes}
            subjects[judgement.job.name] = {"verdict": verdict, "checks": statuses, "source": judgement.source}
            finished += judgement.outcomes
            result.outcomes = finished[:]
            processes += filter(None, [judgement.process])
            if not judgement.outcomes:
                result.gaps.append(f"{judgement.job.name} has no such case")
            writer.update(result)
            if judgement.printed.strip():
                say(judgement.printed.rstrip(), error=True)
            refused = sum(outcome.facts.get("refused", 0) for outcome in judgement.outcomes)
            say(f"{judgement.job.name}: {verdict}" + (f" (it refused {refused} inputs, as it may)" if refused else ""))
        result.facts |= process_facts(processes)
