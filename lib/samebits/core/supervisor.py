"""Runs a command, and ends every process that it started once it has ended, or once the parent has.

Usage: `python -I -S supervisor.py PARENT_PID COMMAND...`. It exits as the command did. SIGTERM stops the command, and
SIGABRT is passed on to it. Only the standard library is imported, so that it starts in milliseconds.
"""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_AWAITED = {signal.SIGCHLD, signal.SIGTERM, signal.SIGABRT}
_prctl = ctypes.CDLL(None).prctl


def _die_with(parent: int, how: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:  # it died before the request was made
        os._exit(1)


def become_supervisor(parent: int) -> None:
    """Makes this process the heir of its orphaned descendants, and has it told when `parent` ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the kernel keeps no exit status
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _die_with(parent, signal.SIGTERM)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def fork_supervised() -> int | None:
    """Returns None in a new child. In the supervisor it returns the child's exit code, once nothing is left of it."""
    supervisor = os.getpid()
    if child := os.fork():
        code = _wait_for(child)
        _end_descendants(child)
        return code
    _die_with(supervisor, signal.SIGKILL)
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
    return None


def _wait_for(child: int) -> int:
    """Returns the child's exit code, which is negative for a signal."""
    while (received := signal.sigwait(_AWAITED)) != signal.SIGTERM:
        if received == signal.SIGABRT:
            os.kill(child, received)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
    return -signal.SIGTERM


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as status:
            if int(status.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(pid))
    return found


def _end_descendants(group: int) -> None:
    """Kills the group, and then each orphan as it becomes this process's child, which finds daemons too."""
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    while children := _children():
        for pid in children:
            with suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
        os.wait()


def main(parent: int, command: list[str]) -> None:
    become_supervisor(parent)
    if (code := fork_supervised()) is None:
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        os.execv(command[0], command)
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    os._exit(code)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
