"""What the commands show while they work and when they end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from samebits.core.errors import InputError, explain
from samebits.core.verdict import Result, Status, Verdict

if TYPE_CHECKING:
    from samebits.jobs.run import Run

_OUTCOMES_SHOWN = 40
_COLOURS = {Verdict.PASS: "green", Verdict.FAIL: "red", Verdict.INCOMPLETE: "yellow"}


def say(text: str, *, colour: str | None = None, error: bool = False) -> None:
    typer.secho(text.encode(errors="backslashreplace").decode(), fg=colour, err=error)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float, float], None]]:
    """Yields a function to call with the work done and the work in all. Only a terminal shows the bar."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False)
    # Unless stdout is the terminal too, what is printed there must not be drawn above the bar.
    with Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    ) as progress:
        task = progress.add_task(label, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total or None)


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """One clear message and exit code 2, with no traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        say(f"samebits: {explain(error)}", colour="red", error=True)
        raise typer.Exit(2) from None


@contextmanager
def judging(command: str, scope: str, out: Path, activity: str) -> Iterator[Run]:
    """Yields the run for a job to fill in. Then it prints the result, and exits with its verdict."""
    from samebits.jobs.run import Run, recorded

    result = Result(command, scope)
    with refusing_bad_input(), recorded(result, out) as writer, progress_bar(activity) as progress:
        yield Run(result, writer, say, progress)
    show(result, out)
    raise typer.Exit(result.verdict.exit_code)


def show(result: Result, folder: Path) -> None:
    for row in result.facts.get("speed", []):
        spread = f" (geometric mean of {row['cases']}, lowest {row['lowest']:.2f})" if row["cases"] > 1 else ""
        say(f"speed: {row['topic']}: {row['speedup']:.2f}x {row['peer']}{spread}")
    notable = result.failures + [o for o in result.outcomes if o.status in (Status.NOT_RUN, Status.KNOWN_FAILURE)]
    for outcome in notable[:_OUTCOMES_SHOWN]:
        say(f"\n{outcome}")
    if len(notable) > _OUTCOMES_SHOWN:
        say(f"\nand {len(notable) - _OUTCOMES_SHOWN:,} more, in the receipt")
    if notable:
        say("")
    for gap in result.gaps:
        say(f"not covered: {gap}")
    say(f"receipt: {folder / 'receipt.json'}, and to read: {folder / 'report.html'}")
    say(result.headline, colour=_COLOURS[result.verdict])
