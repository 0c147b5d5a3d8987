"""The `samebits` command. Heavy imports wait inside the commands, so that --help answers at once."""

from __future__ import annotations

import os
import signal
import sys
from typing import Annotated

import typer

import samebits
from samebits.cli import bench, capture, card, check, compare, diff, fleet, freeze, pack, parity, replay, verify
from samebits.core.text import keep_logs_as_text, show_traceback
from samebits.core.workers import collect_garbage_rarely

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"samebits {samebits.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Does this code, on this GPU, give exactly the bytes it should?

    Exit codes: 0 pass, 1 fail, 2 the call or an input was not understood, 3 incomplete.
    """


for _command, _summary in (
    (card.card, "Check this machine with the shipped suites."),
    (check.check, "Judge your own kernels and layers."),
    (diff.diff, "Compare safetensors files, bit by bit."),
    (pack.pack, "Pack a model in INT4: a bundle, or a checkpoint to ship."),
    (verify.verify, "Check a bundle or a quantized checkpoint."),
    (capture.capture, "Sample continuations from a target model."),
    (replay.replay, "Score a drafter on a capture."),
    (parity.parity, "Find where vLLM departs from transformers or itself."),
    (bench.bench, "Time the benchmarks against a baseline."),
    (compare.compare, "Show what changed between receipts."),
    (fleet.fleet, "Check every GPU of a Ray cluster."),
):
    app.command(short_help=_summary)(_command)
app.command(hidden=True)(freeze.freeze)  # for samebits' own developers


def _interrupt(number: int, frame: object) -> None:
    """Ends the command as Ctrl-C does. A closing terminal sends two SIGHUPs, and the second must not cut that short."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:  # the terminal is gone, and printing must not change how the run ends
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    raise KeyboardInterrupt


def main() -> None:
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _interrupt)
    collect_garbage_rarely()
    keep_logs_as_text()
    try:
        app(prog_name="samebits")
    except Exception as error:  # Python would print the names in its message as they are
        show_traceback(error)
        sys.exit(1)
