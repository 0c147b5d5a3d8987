"""What the commands show while they work and when they end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from samebits.core.errors import InputError, explain
from samebits.core.text import one_line, printable
from samebits.core.verdict import Outcome, Result, Status, Verdict

if TYPE_CHECKING:
    from samebits.jobs.run import Run

_OUTCOMES_SHOWN = 40
_REASON_SHOWN = 80  # characters of a known failure's reason
_COLOURS = {Verdict.PASS: "green", Verdict.FAIL: "red", Verdict.INCOMPLETE: "yellow"}


def say(text: str, *, colour: str | None = None, error: bool = False) -> None:
    """Prints a line. Names in it may be anyone's, so control characters are spelled out and further lines indented."""
    body = printable(text).lstrip("\n")
    typer.secho("\n" * text.startswith("\n") + body.replace("\n", "\n  "), fg=colour, err=error)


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
    _show_some(result, [Status.KNOWN_FAILURE], _show_briefly)
    if _show_some(result, [Status.FAIL, Status.NOT_RUN], _show_in_full):
        say("")
    for gap in result.gaps:
        say(f"not covered: {gap}")
    say(one_line(f"receipt: {folder / 'receipt.json'}, and to read: {folder / 'report.html'}"))
    say(one_line(result.headline), colour=_COLOURS[result.verdict])


def _show_some(result: Result, statuses: list[Status], show_one: Callable[[Outcome], None]) -> bool:
    """Shows the first outcomes with these statuses, and returns whether there were any."""
    notable = result.notable
    outcomes = [outcome for status in statuses for outcome in notable if outcome.status is status]
    for outcome in outcomes[:_OUTCOMES_SHOWN]:
        show_one(outcome)
    if len(outcomes) > _OUTCOMES_SHOWN:
        say(f"and {len(outcomes) - _OUTCOMES_SHOWN:,} more, in the receipt")
    return bool(outcomes)


def _title(outcome: Outcome) -> str:
    return one_line(f"{outcome.status.upper()} {outcome.group}: {outcome.name}")


def _show_briefly(outcome: Outcome) -> None:
    reason = outcome.message.partition("\n")[0]
    cut = reason[:_REASON_SHOWN] + "..." * (len(reason) > _REASON_SHOWN)
    say(_title(outcome) + (f": {cut}" if cut else ""))


def _show_in_full(outcome: Outcome) -> None:
    say("\n".join(["", _title(outcome), *outcome.message.splitlines()]))
    if outcome.rerun:  # not indented, so that no line of a message can pass for it
        say(f"rerun: {one_line(outcome.rerun)}")
