"""The errors that samebits raises on purpose."""

import errno
from collections.abc import Sequence

DISK_IS_FULL = "the disk is full: free some space, or set TMPDIR to a folder on another"
_NO_MEMORY = (
    "can't allocate memory",  # torch's CPU allocator
    "Cannot allocate memory",  # the system
    "CUDA error: out of memory",
    "Triton Error [CUDA]: out of memory",
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
)
_ELSEWHERE = ": choose another folder"
_ADVICE = {errno.ENOSPC: f"{_ELSEWHERE}, or free some space", errno.EDQUOT: _ELSEWHERE, errno.EROFS: _ELSEWHERE}


class InputError(ValueError):
    """A call or a file could not be understood. Commands print the message and exit with 2."""


class DamagedData(Exception):
    """Stored data is not what its own record says it is. The verdict is `fail`."""


def some_of(names: Sequence[str]) -> str:
    """Returns the first few names, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def explain(error: Exception) -> str:
    """Returns the message for bad input, with advice if it is an error of the file system."""
    if not isinstance(error, OSError):
        return str(error)
    advice = _ADVICE.get(error.errno or 0, "")
    return (f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)) + advice


def shortage(error: BaseException) -> str | None:
    """Returns what the machine ran out of, if that caused the error. The check has then not run, and has not failed."""
    if type(error).__name__ in ("OutOfMemoryError", "MemoryError") or any(words in str(error) for words in _NO_MEMORY):
        return f"out of memory: {error}".removesuffix(": ")
    return DISK_IS_FULL if "No space left on device" in str(error) else None
