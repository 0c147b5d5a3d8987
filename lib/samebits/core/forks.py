"""Starts workers as copies of a process that has already imported what they need.

The server gets its requests on a socket, which is its standard input. For each it forks a supervisor, and that forks
the worker. The supervisor answers on a socket of that request: first with its process id, then with the exit code.
"""

from __future__ import annotations

import gc
import json
import os
import random
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from samebits.core.supervisor import become_supervisor, fork_supervised

_LONGEST_PATH, _MOST_DESCRIPTORS = 4096, 8


class ForkedProcess:
    """The parent's handle on a forked worker, with those methods of `subprocess.Popen` that a Worker uses.

    `descriptors` are the worker's input, its output, and any that are to stay open until it has ended.
    """

    def __init__(
        self,
        requests: socket.socket,
        folder: Path,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        descriptors: Sequence[int],
    ) -> None:
        self.returncode: int | None = None
        self._supervisor: int | None = None
        request = folder / "request.json"
        request.write_text(json.dumps({"arguments": arguments, "variables": variables, "cwd": os.getcwd()}))
        self._answers, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, suppress(ConnectionError):  # if the server was killed, the worker counts as killed too
            socket.send_fds(requests, [bytes(request)], [theirs.fileno(), *descriptors])

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float) -> int:
        while self.returncode is None:
            self._answers.settimeout(timeout)
            try:
                answer = self._answers.recv(32)
            except (BlockingIOError, TimeoutError):
                raise subprocess.TimeoutExpired("a forked worker", timeout) from None
            if answer and self._supervisor is None:
                self._supervisor = int(answer)
            else:
                self.returncode = int(answer or -signal.SIGKILL)
        return self.returncode

    def send_signal(self, number: signal.Signals) -> None:
        if self.poll() is not None:
            return
        if self._supervisor is None:
            self.returncode = -number  # it will not start, since its first answer finds the socket closed
        else:
            with suppress(ProcessLookupError):
                os.kill(self._supervisor, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def __enter__(self) -> ForkedProcess:
        return self

    def __exit__(self, *exception: object) -> None:
        self._answers.close()


def take_requests() -> socket.socket:
    """Returns the server's socket, and puts an empty standard input in its place."""
    requests = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return requests


def unshareable_state() -> list[set[str]]:
    """Returns what copies of this process would lose, or would have in common. Compare it before and after an import.

    A fork loses threads, and OpenMP and CUDA do not recover from that. Open files, CUDA's devices among them, shared
    memory, child processes and temporary files would let one copy disturb another.
    """
    import psutil

    if not (child := os.fork()):  # OpenBLAS puts its threads away at a fork, so those do no harm
        os._exit(0)
    os.waitpid(child, 0)
    shared_memory = re.findall(r"^\S+ .w.s", os.fsdecode(Path("/proc/self/maps").read_bytes()), re.M)
    children = [str(process.pid) for process in psutil.Process().children()]
    listings = map(os.listdir, ("/proc/self/task", "/proc/self/fd", tempfile.gettempdir()))
    return [set(names) for names in (shared_memory, children, *listings)]


def serve_forks(requests: socket.socket) -> NoReturn:
    """Forks a worker for each request, until the parent has gone. The workers leave this function by SystemExit."""
    gc.freeze()  # a collection would write to every object, and so copy the pages that the workers share
    server, random_state = os.getpid(), random.getstate()
    while True:
        path, descriptors, _, _ = socket.recv_fds(requests, _LONGEST_PATH, _MOST_DESCRIPTORS)
        if not path:
            os._exit(0)
        if not os.fork():
            requests.close()
            _supervise(server, answers=descriptors[0])
            random.setstate(random_state)  # Python seeds it anew at a fork
            _run(json.loads(Path(os.fsdecode(path)).read_text()), descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _supervise(server: int, answers: int) -> None:
    """Returns only in the worker. The supervisor must run none of the server's exit handlers."""
    code: int | None = -signal.SIGKILL
    try:
        become_supervisor(server)
        os.write(answers, b"%d" % os.getpid())
        if (code := fork_supervised()) is not None and os.getppid() == server:
            os.write(answers, b"%d" % code)
    finally:
        if code is not None:
            os._exit(0)


def _run(request: dict, descriptors: list[int]) -> NoReturn:
    _, stdin, output, *_ = descriptors
    for source, target in ((stdin, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    for descriptor in descriptors:
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.update(request["variables"])
    tempfile.tempdir = None  # so that the new TMPDIR is read
    is_a_module = request["arguments"][0] == "-m"
    sys.argv = request["arguments"][is_a_module:]
    (runpy.run_module if is_a_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    sys.exit()
