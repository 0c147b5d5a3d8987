"""`samebits compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import refusing_bad_input, say
from samebits.core.errors import InputError
from samebits.core.verdict import Result


def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN", help="Two or more receipts, or the folders that hold them.")
    ],
    out: options.Out = Path("reports/compare"),
) -> None:
    """Show which results changed between receipts, beside what changed in card, driver and libraries."""
    from samebits.cli.judging import judging
    from samebits.jobs.compare import comparison

    with refusing_bad_input():  # before the frame clears --out
        if any(out.resolve() == (run.parent if run.name == "receipt.json" else run).resolve() for run in runs):
            raise InputError(f"--out {out} holds one of the receipts, which it would overwrite")
    with judging("compare", f"what {len(runs)} receipts have in common", out) as (result, _):
        if len({run.resolve() for run in runs}) < max(2, len(runs)):
            raise InputError("compare takes two or more different runs")
        receipts = {name: comparison.read_receipt(run) for name, run in zip(_names(runs), runs, strict=True)}
        if len(commands := {receipt["command"] for receipt in receipts.values()}) > 1:
            raise InputError(f"these are receipts of different commands: {', '.join(sorted(commands))}")
        comparison.compare(result, receipts)
        result.gaps += comparison.gaps_between(receipts)
        show_runs(result)


def _names(runs: list[Path]) -> list[str]:
    """The fewest last parts of their paths that tell them apart."""
    parts = [(run.parent if run.name == "receipt.json" else run).resolve().parts for run in runs]
    for count in range(1, max(map(len, parts))):
        if len(set(names := ["/".join(own[-count:]) for own in parts])) == len(runs):
            return names
    return [f"run {number}" for number in range(1, len(runs) + 1)]


def show_runs(result: Result) -> None:
    for run in result.facts["runs"]:
        say(f"{run['name']}: {run['verdict']}, in group {run['group']} ({run['machine']})")
    for what, values in result.facts["stack_changes"].items():
        say(f"{what} differs: " + "; ".join(f"{value} in {names}" for names, value in values.items()))
    if odd := [run["name"] for run in result.facts["runs"] if run["odd"]]:
        say(f"odd one out: {', '.join(odd)}", colour="red")
