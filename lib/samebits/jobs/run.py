"""The frame of every command that gives a verdict: however the run ends, its receipt and its result agree."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samebits.core.errors import InputError, explain
from samebits.core.text import show_traceback
from samebits.core.verdict import Result
from samebits.jobs.guard.lock import NotSolo
from samebits.jobs.receipt.writer import ReceiptWriter

if TYPE_CHECKING:
    from samebits.jobs.guard.solo import Guard

_SECONDS_BETWEEN_INSPECTIONS = 0.25
_SECONDS_BETWEEN_UPDATES = 5


@dataclass
class Run:
    """What a job works with. Its methods import torch late, so that the receipt says `incomplete` from the start."""

    result: Result
    writer: ReceiptWriter
    say: Callable[[str], None]  # for the terminal alone
    progress: Callable[[float, float], None]  # the work done, and the work in all
    _guard: Guard | None = None
    _inspected: float = -math.inf
    _updated: float = -math.inf

    def choose_device(self, asked: str | None) -> str | None:
        """Returns the device, or None if a GPU was asked for and there is none. The receipt describes the machine."""
        from samebits.core.machine.devices import choose_device
        from samebits.core.machine.identity import describe_machine, source_digests

        choice = choose_device(asked)
        self.result.facts |= {"machine": describe_machine(choice.device), "source": source_digests()}
        self.result.gaps += filter(None, [choice.gap])
        return choice.device

    @contextmanager
    def guarded(self, guard: Guard, on_gpu: bool) -> Iterator[None]:
        """Holds the solo guard, which `tick` then inspects."""
        self._guard = guard
        try:
            with guard.holding(on_gpu):
                yield
        finally:
            self._guard, self.result.facts["guard"] = None, guard.describe()

    def tick(self, done: float, total: float) -> None:
        """Shows the progress, inspects the guard and updates the receipt. A long job calls it often."""
        self.progress(done, total)
        if (now := time.monotonic()) - self._inspected > _SECONDS_BETWEEN_INSPECTIONS and self._guard:
            self._guard.inspect()
            self._inspected = now
        if now - self._updated > _SECONDS_BETWEEN_UPDATES:
            self.writer.update(self.result)
            self._updated = now

    def record_processes(self, processes: list[dict[str, Any]]) -> None:
        """Adds the receipt's sections on what the workers loaded, and on their peak memory."""
        from samebits.core.machine.identity import extension_digests

        for key in ("peak_resident_bytes", "peak_card_bytes"):
            self.result.facts[key] = max((process[key] for process in processes), default=0)
        self.result.facts["extensions"] = extension_digests(path for one in processes for path in one["extensions"])


@contextmanager
def recorded(result: Result, out: Path) -> Iterator[ReceiptWriter]:
    """Keeps a receipt of `result` in `out`. An error becomes a gap, and only bad input is raised again."""
    writer = ReceiptWriter(out)
    writer.begin(result)
    try:
        yield writer
    except KeyboardInterrupt:
        result.gaps.append("the run was interrupted")
    except NotSolo as refusal:
        result.gaps.append(str(refusal))
    except (InputError, OSError) as error:
        result.gaps.append(explain(error))
        writer.end(result)
        raise
    except Exception as error:
        show_traceback(error)
        result.gaps.append(f"samebits itself failed: {error!r}")
    writer.end(result)
