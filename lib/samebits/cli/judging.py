"""The frame around every judging command: however it ends, receipt, JUnit and exit code agree."""

from __future__ import annotations

import math
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from samebits.cli.terminal import explain, refusing_bad_input, show
from samebits.core.errors import InputError
from samebits.core.verdict import Result
from samebits.jobs.guard.lock import NotSolo
from samebits.jobs.receipt.writer import ReceiptWriter

if TYPE_CHECKING:
    from samebits.jobs.guard.solo import Guard

_SECONDS_BETWEEN_INSPECTIONS = 0.25
_SECONDS_BETWEEN_UPDATES = 5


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


class Watch:
    """What a long run does all along: it inspects the guard, and brings the receipt up to date."""

    def __init__(self, guard: Guard, result: Result, writer: ReceiptWriter) -> None:
        self._guard, self._result, self._writer = guard, result, writer
        self._inspected = self._updated = -math.inf

    @contextmanager
    def holding(self, on_gpu: bool) -> Iterator[None]:
        try:
            with self._guard.holding(on_gpu):
                yield
        finally:
            self._result.facts["guard"] = self._guard.describe()

    def tick(self) -> None:
        if (now := time.monotonic()) - self._inspected > _SECONDS_BETWEEN_INSPECTIONS:
            self._guard.inspect()
            self._inspected = now
        if now - self._updated > _SECONDS_BETWEEN_UPDATES:
            self._writer.update(self._result)
            self._updated = now


def process_facts(processes: list[dict[str, Any]]) -> dict[str, Any]:
    """The receipt's sections on what the workers loaded and used."""
    from samebits.core.machine.identity import extension_digests

    peaks = {key: max((p[key] for p in processes), default=0) for key in ("peak_resident_bytes", "peak_card_bytes")}
    return peaks | {"extensions": extension_digests(path for process in processes for path in process["extensions"])}
