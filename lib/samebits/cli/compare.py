"""`samebits compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import judging, refusing_bad_input, say
from samebits.core.verdict import Result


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
    with judging("compare", f"what {len(runs)} receipts have in common", out, "comparing") as run:
        job.compare_runs(run.result, runs)
        show_runs(run.result)


def show_runs(result: Result) -> None:
    for run in result.facts.get("runs", []):
        say(f"{run['name']}: {run['verdict']}, in group {run['group']} ({run['machine']})")
    for what, values in result.facts.get("stack_changes", {}).items():
        say(f"{what} differs: " + "; ".join(f"{value} in {names}" for names, value in values.items()))
    if odd := [run["name"] for run in result.facts.get("runs", []) if run["odd"]]:
        say(f"odd one out: {', '.join(odd)}", colour="red")
