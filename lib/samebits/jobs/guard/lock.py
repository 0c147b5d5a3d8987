"""One exclusive lock for each GPU."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from samebits.core.errors import InputError


class NotSolo(Exception):
    """The run does not have the machine on the terms that it needs. The verdict is `incomplete`."""


def lock_path(folder: Path, uuid: str) -> Path:
    return folder / f"samebits-{uuid}.lock"


@contextmanager
def hold_lock(path: Path, inherited: int | None = None, shared: bool = False) -> Iterator[None]:
    """Takes the lock, or shows that the descriptor `inherited` already holds it.

    Shared runs hold it together. They still keep off a run that has the GPU to itself, which they would spoil.
    """
    descriptor = _open_for_all_users(path)
    try:
        if inherited is not None:
            _require_holder(inherited, descriptor, path)
        elif not _try_lock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            raise NotSolo(f"the GPU is busy: its lock {path.name} is held by {_holder(descriptor)}")
        yield
    finally:
        os.close(descriptor)


def name_process(pid: int) -> str:
    try:
        return f"process {pid} ({psutil.Process(pid).name()})"
    except (psutil.Error, ValueError):
        return f"process {pid} (not visible from here)"


def _open_for_all_users(path: Path) -> int:
    # In a sticky folder, O_CREAT is refused on another user's file, so creating is a step of its own.
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _require_holder(inherited: int, probe: int, path: Path) -> None:
    try:
        same_file = os.path.sameopenfile(inherited, probe) and inherited != probe
    except (OSError, OverflowError):
        same_file = False
    if not same_file:
        raise InputError(f"descriptor {inherited} is not open on the GPU's lock file, {path}")
    # Locking through the descriptor would succeed on a free file too, so first show that it is taken.
    if _try_lock(probe, fcntl.LOCK_SH):
        raise NotSolo(f"descriptor {inherited} does not hold the GPU's lock: nobody has locked it exclusively")
    if not _try_lock(inherited, fcntl.LOCK_EX):
        raise NotSolo(f"descriptor {inherited} does not hold the GPU's lock: {_holder(probe)} does")


def _holder(descriptor: int) -> str:
    status = os.fstat(descriptor)
    with suppress(OSError):  # sandboxes may lack this table
        for fields in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if fields[1] == "FLOCK" and fields[5].endswith(f":{status.st_ino}"):
                return name_process(int(fields[4]))
    return "a process that is not visible from here"
