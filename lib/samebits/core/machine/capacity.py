"""How many processes this machine has room for. A container's limits count."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from samebits.core.machine.nvml import CannotTell, DriverError, Gpu

_CGROUPS = Path("/sys/fs/cgroup")


def processes_that_fit(device: str, host_bytes: int, gpu_bytes: int) -> int:
    """Returns how many processes of this size can have a core and their memory now. It is at least 1."""
    counts = [usable_cores(), free_host_bytes() // host_bytes]
    if device != "cpu":
        try:
            gpu = Gpu(device)
            counts.append(gpu.free_bytes() // gpu_bytes)
            counts += [1] * gpu.takes_one_process()
        except (CannotTell, DriverError):
            counts.append(1)
    return max(1, min(counts))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _own_cgroups():
        with suppress(OSError, ValueError):  # without a limit, the file says `max`
            quota, period = map(int, (group / "cpu.max").read_text().split())
            cores = min(cores, math.ceil(quota / period))
    return cores


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    for group in _own_cgroups():
        with suppress(OSError, ValueError):
            limit = int((group / "memory.max").read_text())
            used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            free = min(free, limit - int(used["anon"]) - int(used["shmem"]))  # cached files give way
    return free


def _own_cgroups() -> Iterator[Path]:
    """Yields the folder of this process's control group (version 2), and those above it."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                yield from (_CGROUPS / group for group in (own, *own.parents))
