"""A file mapped into memory, which notices when the file is no longer the one that was mapped."""

from __future__ import annotations

import mmap
import os
import time
from pathlib import Path

import numpy as np

from samebits.core.errors import InputError
from samebits.core.files.tensor_files import read_header

_CLOCK_TICK_NS = 20_000_000  # file times advance in ticks of at most 10 ms


class MappedFile:
    def __init__(self, path: Path) -> None:
        self._path, self._name = path, os.fsencode(path.absolute())
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            # A write within the tick of the last one would leave the times as they are.
            age = time.time_ns() - status.st_ctime_ns
            time.sleep(max(0, _CLOCK_TICK_NS - abs(age)) / 1e9)
            self._identity = (status.st_ctime_ns, status.st_size, status.st_ino)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            self.tensors = read_header(path, file)
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)  # else each cold row drags in megabytes of read-ahead
        self.bytes = np.frombuffer(mapping, np.uint8)

    def require_unchanged(self) -> None:
        """Refuses a file that has changed. Call it first, since reading a truncated mapping kills the process."""
        try:
            status = os.stat(self._name)
        except OSError as error:
            raise InputError(f"{self._path} changed after the table was opened: {error.strerror}") from error
        if (status.st_ctime_ns, status.st_size, status.st_ino) != self._identity:
            raise InputError(f"{self._path} changed after the table was opened: open the table again")
