"""The frame around every judging command: however it ends, receipt, JUnit and exit code agree."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from samebits.card.lock import NotSolo
from samebits.cli.terminal import explain, refusing_bad_input, show
from samebits.errors import InputError
from samebits.report.receipt import ReceiptWriter
from samebits.verdict import Result


@contextmanager
def judging(command: str, scope: str, out: Path) -> Iterator[tuple[Result, ReceiptWriter]]:
    """Yields a result to fill in, and then exits with its verdict."""
    result = Result(command, scope)
    with refusing_bad_input():
        writer = ReceiptWriter(out)
        writer.begin(result)
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            yield result, writer
        except KeyboardInterrupt:
            result.gaps.append("the run was interrupted")
        except NotSolo as refusal:
            result.gaps.append(str(refusal))
        except (InputError, OSError) as error:
            result.gaps.append(explain(error))
            writer.end(result)
            raise
        except Exception as error:
            traceback.print_exc()
            result.gaps.append(f"samebits itself failed: {error!r}")
        writer.end(result)
    show(result, out)
    raise typer.Exit(result.verdict.exit_code)


def process_facts(processes: list[dict[str, Any]]) -> dict[str, Any]:
    """The receipt's sections on what the workers loaded and used."""
    from samebits.card.identity import extension_digests

    peaks = {key: max((p[key] for p in processes), default=0) for key in ("peak_resident_bytes", "peak_card_bytes")}
    return peaks | {"extensions": extension_digests(path for process in processes for path in process["extensions"])}
