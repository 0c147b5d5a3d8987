"""Child processes that report as they go, so that a crash or a hang loses nothing and names its place."""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import gc
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from samebits.core import paths
from samebits.core.errors import DISK_IS_FULL, InputError

Event = dict[str, Any]
POLL_SECONDS = 0.05

_PR_SET_PDEATHSIG = 1
_die_with_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
_LOG_LINES = 14
_LEAST_ROOM = 1 << 20


def collect_garbage_rarely() -> None:
    """For samebits' own processes. torch makes a million objects as it loads, and Python would keep walking them."""
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)


class Reporter:
    """The child's end."""

    def __init__(self, events_file: str) -> None:
        self._file = open(events_file, "a", buffering=1)  # noqa: SIM115 (it lives as long as the process)
        self._last_beat = 0.0
        collect_garbage_rarely()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(sys.__stderr__ or sys.stderr)

    def beat(self) -> None:
        """A sign of life, for work that has nothing else to report."""
        if time.monotonic() - self._last_beat > POLL_SECONDS:
            self._last_beat = time.monotonic()
            self.send("beat")

    def send(self, kind: str, **fields: object) -> None:
        self._file.write(json.dumps({"kind": kind, **fields}) + "\n")


class Worker:
    """The parent's end. `arguments` follow `python`, and are made from the name of the events file.

    The child counts as hung once it has sent no event for `timeout` seconds.
    """

    def __init__(
        self, arguments: Callable[[str], Sequence[str]], timeout: float, environment: Mapping[str, str] = os.environ
    ) -> None:
        _require_room()
        self.timeout, self._last_event = timeout, time.monotonic()
        self._folder = tempfile.TemporaryDirectory(prefix="samebits-", ignore_cleanup_errors=True)
        events, self._log = Path(self._folder.name, "events"), Path(self._folder.name, "log")
        self._events, self._unfinished_line = events.open("w+"), ""
        self._hung = self.ended = False
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", *arguments(str(events))],
                env=_finding_this_package(environment),
                stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT, process_group=0,
                preexec_fn=_die_with_parent,  # a killed run must not leave work on the GPU
            )  # fmt: skip

    def poll(self) -> list[Event]:
        """Returns the new events. Once `ended` is set, none remain."""
        exited = self._process.poll() is not None
        *lines, self._unfinished_line = (self._unfinished_line + self._events.read()).split("\n")
        if lines:
            self._last_event = time.monotonic()
        elif not exited and time.monotonic() - self._last_event > self.timeout:
            self._hung = exited = True
            self._process.send_signal(signal.SIGABRT)  # faulthandler answers with the place
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
        self.ended = exited
        if exited and self.exit_code:
            _require_room()  # or its death would be held against the code under test
        return [json.loads(line) for line in lines]

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    def output(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - (1 << 16)))
            return log.read().decode(errors="replace")

    def cause_of_death(self) -> str:
        code = self.exit_code or 0
        if self._hung:
            cause = f"hung: no progress for {self.timeout:g} s (--timeout raises the limit)"
        elif code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = f"crashed with {name} ({signal.strsignal(-code)})"
        else:
            cause = f"the process exited early, with status {code}"
        printed, _, dump = self.output().partition("Fatal Python error")
        place = re.findall(r"^  File .*", dump.partition("Current thread")[2], re.M)[: _LOG_LINES // 2]
        return "\n".join([cause, *place, *printed.strip().splitlines()[len(place) - _LOG_LINES :]])

    def wait(self) -> int | None:
        """Returns the exit code, once the child has ended or hung."""
        for _ in follow(self):
            pass
        return self.exit_code

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may outlive even that
            self._process.wait(10)
        self._events.close()
        self._folder.cleanup()


def follow(*workers: Worker, on_tick: Callable[[], None] = lambda: None) -> Iterator[tuple[Worker, Event]]:
    """Yields the workers' events as they come. The last of each worker is of the kind `ended`.

    An event of the kind `refused` raises an InputError. `on_tick` is called about twenty times a second.
    """
    while running := [worker for worker in workers if not worker.ended]:
        time.sleep(POLL_SECONDS)
        for worker in running:
            for event in worker.poll() + [{"kind": "ended"}] * worker.ended:
                if event["kind"] == "refused":
                    raise InputError(event["message"])
                yield worker, event
        on_tick()


def _require_room() -> None:
    if shutil.disk_usage(tempfile.gettempdir()).free < _LEAST_ROOM:
        raise InputError(f"{tempfile.gettempdir()}: {DISK_IS_FULL}")


def _finding_this_package(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment in which a child imports this very samebits, even from a bare checkout."""
    if paths.SUITES.is_relative_to(paths.PACKAGE):
        return dict(environment)
    folders = [str(paths.PACKAGE.parent), *filter(None, [environment.get("PYTHONPATH")])]
    return {**environment, "PYTHONPATH": os.pathsep.join(folders)}
