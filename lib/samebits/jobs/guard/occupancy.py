"""Tells the run's own processes on a GPU from strangers."""

from __future__ import annotations

import os

from samebits.jobs.guard.lock import NotSolo, name_process

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # fixed by the kernel
_BYTES_OF_A_CONTEXT = 128 << 20  # an idle GPU shows a few MiB, the smallest CUDA context several times this


def in_host_pid_namespace() -> bool:
    return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE


class Occupancy:
    def __init__(self, pids_match: bool) -> None:
        """`pids_match`: whether the driver is known to number processes as this one does."""
        self.pids_match = pids_match

    def require_idle(self, computing: set[int], unexplained_bytes: int, family: set[int]) -> None:
        """Refuses a GPU that is in use. Before the run starts CUDA, any process on it is someone else's."""
        _refuse(computing - family)
        if unexplained_bytes >= _BYTES_OF_A_CONTEXT:
            raise NotSolo(f"the GPU is busy: a process not visible from here holds {unexplained_bytes >> 20:,} MiB")

    def require_no_strangers(self, computing: set[int], family: set[int]) -> None:
        self.pids_match = self.pids_match or bool(computing & family)
        if self.pids_match:
            _refuse(computing - family)

    @property
    def limit(self) -> str | None:
        if self.pids_match:
            return None
        return "the driver's process ids could not be matched, so occupancy was checked only before CUDA started"


def _refuse(strangers: set[int]) -> None:
    if strangers:
        raise NotSolo(f"the GPU is busy: it is held by {', '.join(map(name_process, sorted(strangers)))}")
