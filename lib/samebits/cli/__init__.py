"""The `samebits` command. Heavy imports wait inside the commands, so that --help answers at once."""

from __future__ import annotations

from typing import Annotated

import typer

import samebits
from samebits.cli import bench, capture, card, check, compare, diff, fleet, freeze, pack, parity, replay, verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"samebits {samebits.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Does this code, on this card, give exactly the bytes it should?

    Exit codes: 0 pass, 1 fail, 2 the call or an input was not understood, 3 incomplete.
    """


for _command in (
    card.card,
    check.check,
    diff.diff,
    pack.pack,
    verify.verify,
    capture.capture,
    replay.replay,
    parity.parity,
    bench.bench,
    compare.compare,
    fleet.fleet,
    freeze.freeze,
):
    app.command()(_command)


def main() -> None:
    app(prog_name="samebits")
