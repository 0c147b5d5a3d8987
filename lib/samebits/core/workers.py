"""Child processes that report as they go, so that a crash or a hang loses nothing and names its place."""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import gc
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from samebits.core import paths
from samebits.core.errors import DISK_IS_FULL, InputError
from samebits.core.forks import ForkedProcess
from samebits.core.scratch import held_pipes, make_child_tmpdir, scratch_folder
from samebits.core.text import show_output

Event = dict[str, Any]
POLL_SECONDS = 0.05
# As from a .env file. A secret among them must be known here, where it is masked.
variables_set_by_children: set[tuple[str, str]] = set()

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_OUTPUT_LINES, _STACK_LINES = 30, 7
_FREQUENT_KINDS = ("beat", "case")
_LEAST_ROOM = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def collect_garbage_rarely() -> None:
    """Speeds up samebits' own processes. torch makes a million objects as it loads, and Python keeps walking them."""
    gc.set_threshold(50_000, 20, 20)


def keep_freed_memory() -> None:
    """Speeds up checks by up to a third. Otherwise malloc maps each large tensor anew, a page fault at a time."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def exit_quickly() -> None:
    """Skips the last garbage collection, which takes a third of a second in every child.

    Extensions that are built with nanobind, as Triton is, then list their objects as leaked, so stderr is closed first.
    """
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class Reporter:
    """The child's end."""

    def __init__(self, events_file: str) -> None:
        self._file = open(events_file, "a", buffering=1)  # noqa: SIM115 (it lives as long as the process)
        self._last_beat, self._environment = 0.0, set(os.environ.items())
        collect_garbage_rarely()
        atexit.register(exit_quickly)
        # A file of its own keeps the place of a crash apart from what the child prints.
        faulthandler.enable(os.open(f"{events_file}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))

    def beat(self) -> None:
        """A sign of life, for work that has nothing else to report."""
        if time.monotonic() - self._last_beat > POLL_SECONDS:
            self._last_beat = time.monotonic()
            self.send("beat")

    def send(self, kind: str, **fields: object) -> None:
        if kind not in _FREQUENT_KINDS:
            fields["new_variables"] = list(set(os.environ.items()) - self._environment)
        self._file.write(json.dumps({"kind": kind, **fields}) + "\n")


class Worker:
    """The parent's end. `arguments` follow `python`, and are made from the name of the events file.

    The child counts as hung once it has sent no event for `timeout` seconds. However this process ends, neither the
    child, nor any process that it started, nor anything in its temporary folder is left.

    A worker that `serves_forks` can be the `server` of others. They then start as copies of it, with all that it has
    imported. Their arguments name a script, or a module after `-m`. Their `environment` is added to the server's.
    """

    def __init__(
        self,
        arguments: Callable[[str], Sequence[str]],
        timeout: float,
        environment: Mapping[str, str] = os.environ,
        *,
        server: Worker | None = None,
        serves_forks: bool = False,
    ) -> None:
        _require_room()
        self.timeout, self._silent_seconds, self._polled = timeout, 0.0, time.monotonic()
        self._hung = self.ended = False
        with ExitStack() as stack, ExitStack() as handed_over:
            earlier_pipes = held_pipes()
            self._folder = stack.enter_context(scratch_folder())
            self._events, self._unfinished_line = stack.enter_context((self._folder / "events").open("w+")), ""
            log = stack.enter_context((self._folder / "log").open("wb"))
            if serves_forks:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                self._fork_requests, stdin = stack.enter_context(ours), handed_over.enter_context(theirs).fileno()
            else:
                stdin = handed_over.enter_context(open(os.devnull)).fileno()
            words, tmpdir = arguments(self._events.name), make_child_tmpdir(self._folder / "tmp")
            self._process: subprocess.Popen[bytes] | ForkedProcess
            if server is None:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", _SUPERVISOR, str(os.getpid()), sys.executable, "-P", "-u", *words],
                    env=_finding_this_package(environment) | tmpdir,
                    stdin=stdin, stdout=log, stderr=subprocess.STDOUT, process_group=0, pass_fds=held_pipes(),
                )  # fmt: skip
            else:
                descriptors = [stdin, log.fileno(), *set(held_pipes()).difference(earlier_pipes)]
                self._process = stack.enter_context(
                    ForkedProcess(server._fork_requests, self._folder, words, {**environment, **tmpdir}, descriptors)
                )
            self._cleanup = stack.pop_all()

    def poll(self, sharers: int = 1) -> list[Event]:
        """Returns the new events. Once `ended` is set, none remain.

        While the child is one of several `sharers` of the machine, its timeout runs out that many times more slowly.
        """
        exited, now = self._process.poll() is not None, time.monotonic()
        self._silent_seconds, self._polled = self._silent_seconds + (now - self._polled) / sharers, now
        *lines, self._unfinished_line = (self._unfinished_line + self._events.read()).split("\n")
        if lines:
            self._silent_seconds = 0.0
        elif not exited and self._silent_seconds > self.timeout:
            self._hung = exited = True
            self._process.send_signal(signal.SIGABRT)  # faulthandler answers with the place
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
        self.ended = exited
        if exited and self.exit_code:
            _require_room()  # or its death would be held against the code under test
        events = [json.loads(line) for line in lines]
        variables_set_by_children.update(tuple(pair) for event in events for pair in event.pop("new_variables", ()))
        return events

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    def output(self) -> str:
        """Returns the end of what the child printed. It may be private, so it is for the terminal alone."""
        return _end_of(self._folder / "log")

    def cause_of_death(self) -> str:
        """Returns how and where the child ended, for a receipt. The end of its output goes to stderr instead."""
        code = self.exit_code or 0
        if self._hung:
            cause = f"hung: no progress for {self.timeout:g} s (--timeout raises the limit)"
        elif code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = f"crashed with {name} ({signal.strsignal(-code)})"
        else:
            cause = f"the process exited early, with status {code}"
        show_output("the process printed", "\n".join(self.output().strip().splitlines()[-_OUTPUT_LINES:]))
        stack = self._folder / "events.stack"
        dump = _end_of(stack).partition("Current thread")[2] if stack.exists() else ""
        return "\n".join([cause, *re.findall(r"^  File .*", dump, re.M)[:_STACK_LINES]])

    def wait(self) -> int | None:
        """Returns the exit code, once the child has ended or hung."""
        for _ in follow(self):
            pass
        return self.exit_code

    def close(self) -> None:
        """Ends the child and all that it started, and removes its folder."""
        with self._cleanup, suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
            self._process.terminate()
            self._process.wait(10)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def follow(*workers: Worker, on_tick: Callable[[], None] = lambda: None) -> Iterator[tuple[Worker, Event]]:
    """Yields the workers' events as they come. The last of each worker is of the kind `ended`.

    An event of the kind `refused` raises an InputError. `on_tick` is called about twenty times a second.
    """
    return follow_all(workers, on_tick)


def follow_all(workers: Collection[Worker], on_tick: Callable[[], None]) -> Iterator[tuple[Worker, Event]]:
    """Like `follow`, for a collection that may grow meanwhile."""
    while running := [worker for worker in workers if not worker.ended]:
        time.sleep(POLL_SECONDS)
        for worker in running:
            for event in worker.poll() + [{"kind": "ended"}] * worker.ended:
                if event["kind"] == "refused":
                    raise InputError(event["message"])
                yield worker, event
        on_tick()


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - (1 << 16)))
        return file.read().decode(errors="replace")


def _require_room() -> None:
    if shutil.disk_usage(tempfile.gettempdir()).free < _LEAST_ROOM:
        raise InputError(f"{tempfile.gettempdir()}: {DISK_IS_FULL}")


def _finding_this_package(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment in which a child imports this very samebits, even from a bare checkout."""
    if paths.SUITES.is_relative_to(paths.PACKAGE):
        return dict(environment)
    folders = [str(paths.PACKAGE.parent), *filter(None, [environment.get("PYTHONPATH")])]
    return {**environment, "PYTHONPATH": os.pathsep.join(folders)}
