"""`samebits compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import judging, refusing_bad_input, say
from samebits.core.verdict import Result, Status


def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN", help="Two or more receipts, or the folders that hold them.")
    ],
    out: options.Out = Path("reports/compare"),
) -> None:
    """Show which results changed between receipts, beside what changed in GPU, driver and libraries."""
    from samebits.jobs.compare import job

    with refusing_bad_input():
        job.require_apart(runs, out)
    with judging("compare", f"{len(runs)} receipts", out, "comparing") as run:
        job.compare_runs(run, runs)
        show_runs(run.result)
        for outcome in run.result.outcomes:
            if outcome.status is Status.PASS and outcome.message:
                say(str(outcome))


def show_runs(result: Result) -> None:
    from samebits.jobs.compare.stacks import describe_changes

    for run in result.facts.get("runs", []):
        say(f"{run['name']}: {run['verdict']}, in group {run['group']} ({run['machine']})")
    for line in describe_changes(result.facts.get("stack_changes", {})):
        say(line)
    if odd := [run["name"] for run in result.facts.get("runs", []) if run["odd"]]:
        say(f"odd one out: {', '.join(odd)}", colour="red")
