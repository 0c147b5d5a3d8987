"""The one way to claim an output folder: for one run at a time, and never at the cost of someone else's file."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from samebits.core.errors import InputError

LOCK = ".samebits.lock"  # only a run that is still going, or was killed, leaves it behind
_CANNOT_LOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre when it is mounted without `flock`

# Returns the files that an earlier run left in a folder. It raises an InputError if someone else's are in the way.
Leftovers = Callable[[Path], Iterable[Path]]


def is_plain_file(path: Path) -> bool:
    """Returns whether this is a regular file itself. samebits writes no links, pipes or devices."""
    return path.is_file() and not path.is_symlink()


def require_claimable(folder: Path, leftovers: Leftovers) -> None:
    """Refuses a folder that holds something in the way, and touches nothing."""
    real = Path(os.path.realpath(folder))  # `new/../old` does not exist yet, but will lead to `old`
    if real.is_dir():
        leftovers(folder if folder.exists() else real)
    elif real.exists():
        raise InputError(f"{folder} is a file, and the output needs a folder")


@contextmanager
def claimed_folder(folder: Path, leftovers: Leftovers) -> Iterator[None]:
    """Makes and locks the folder, and removes what an earlier run left. A new one that stays empty is removed."""
    real = Path(os.path.realpath(folder))
    is_new, was_locked = not real.exists(), os.path.lexists(real / LOCK)
    if not was_locked:  # otherwise the first thing to say is whether another run is writing there
        require_claimable(folder, leftovers)
    for path in (real, folder):
        path.mkdir(parents=True, exist_ok=True)
    lock, keep_lock = _take_lock(folder), was_locked  # a refusal leaves a killed run's remains as they were
    try:
        for path in leftovers(folder):
            path.unlink()
        keep_lock = False
        yield
    finally:
        with suppress(OSError):
            if not keep_lock:
                (real / LOCK).unlink()
            if is_new:
                real.rmdir()
        os.close(lock)


def _take_lock(folder: Path) -> int:
    """Returns a descriptor that holds the lock. A file is locked, since NFS does not share the lock of a folder."""
    path = folder / LOCK
    while True:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG((found := path.lstat()).st_mode) or found.st_size:
                raise InputError(f"{path} was not written by samebits, and is in the way: choose another folder")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _CANNOT_LOCK:
                os.close(descriptor)
                raise InputError(f"another run is writing to {folder}: wait for it, or choose another folder") from None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.lstat()):
                return descriptor
        os.close(descriptor)  # its last holder removed this file just now
