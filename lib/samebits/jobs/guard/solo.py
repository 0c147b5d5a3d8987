"""The solo guard: holds the GPU for a run, and watches the GPU and the pins while it lasts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch

from samebits.core.machine.identity import peak_resident_bytes
from samebits.core.machine.nvml import CannotTell, DriverError, Gpu
from samebits.jobs.guard.lock import NotSolo, hold_lock, lock_path
from samebits.jobs.guard.occupancy import Occupancy, in_host_pid_namespace
from samebits.jobs.guard.settings import GuardSettings, read_settings


class Guard:
    def __init__(self, settings: GuardSettings, inherited_lock: int | None = None, shared: bool = False) -> None:
        self._settings, self._inherited_lock, self._shared = settings, inherited_lock, shared
        self._watching = not shared  # whether it looks for other processes on the GPU
        self._limit = "the GPU was shared, so occupancy was not checked" if shared else None
        self._gpu: Gpu | None = None
        self._occupancy = Occupancy(in_host_pid_namespace())
        self._family_pids: set[int] = set()  # ever seen: the driver may list a child just after it has gone
        self._peak_resident_bytes = 0
        self._inspections = 0

    @classmethod
    def configured(cls, config: Path | None, inherited_lock: int | None, shared: bool = False) -> Guard:
        """Returns the guard that `--config`, `--lock-fd` and `--shared` ask for."""
        return cls(read_settings(config), inherited_lock, shared)

    @contextmanager
    def holding(self, on_gpu: bool) -> Iterator[None]:
        """Holds the GPU. Enter it before anything starts CUDA. Without a GPU, only the pins apply."""
        with ExitStack() as stack:
            try:
                if on_gpu:
                    self._take_gpu(stack)
                self.inspect()
                yield
                self.inspect()
            except DriverError as error:
                raise NotSolo(f"the driver cannot say who is using the GPU: {error}") from error

    def _take_gpu(self, stack: ExitStack) -> None:
        if (visible := torch.cuda.device_count()) != 1:
            raise NotSolo(f"{visible} GPUs are visible, and a run takes exactly one: set CUDA_VISIBLE_DEVICES")
        gpu, pinned = Gpu(), self._settings.uuid
        if pinned is not None and _bare(pinned) != _bare(gpu.uuid):
            raise NotSolo(f"the visible GPU is {gpu.uuid}, and the pin asks for {pinned}")
        path = lock_path(Path(self._settings.lock_folder), gpu.uuid)
        stack.enter_context(hold_lock(path, self._inherited_lock, self._shared))
        self._gpu = gpu
        self._family()
        computing, unexplained_bytes = self._computing_pids(), 0
        try:
            unexplained_bytes = gpu.unexplained_bytes() if self._watching else 0
        except CannotTell as reason:
            self._limit = f"{reason}, so a process that is hidden from this one would not be noticed"
        self._occupancy.require_idle(computing, unexplained_bytes, self._family_pids)

    def _computing_pids(self) -> set[int]:
        """Returns the processes on the GPU. If the driver cannot tell, the lock alone guards the run from then on."""
        try:
            return self._gpu.computing_pids() if self._gpu and self._watching else set()
        except CannotTell as reason:
            self._watching, self._limit = False, f"{reason}, so only the lock kept others off it"
            return set()

    def inspect(self) -> None:
        """Raises NotSolo if a stranger is on the GPU or a pin is broken. Call it often."""
        self._inspections += 1
        computing = self._computing_pids()
        resident = 0
        for process in self._family():
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                resident += process.memory_info().rss
                self._note_resident(peak_resident_bytes(process.pid))  # the kernel's mark catches brief peaks
                self._require_placement(process)
        self._note_resident(resident)
        self._occupancy.require_no_strangers(computing, self._family_pids)

    def _family(self) -> list[psutil.Process]:
        root = psutil.Process()
        family = [root, *root.children(recursive=True)]
        self._family_pids.update(process.pid for process in family)
        return family

    def _require_placement(self, process: psutil.Process) -> None:
        affinity, nice = self._settings.cpu_affinity, self._settings.nice
        if affinity is not None and (actual := process.cpu_affinity()) != sorted(set(affinity)):
            raise NotSolo(f"the run's CPU affinity is {actual}, and the pin asks for {affinity}: start it with taskset")
        if nice is not None and (level := os.getpriority(os.PRIO_PROCESS, process.pid)) != nice:
            raise NotSolo(f"the run's nice level is {level}, and the pin asks for {nice}: start it with nice")

    def _note_resident(self, size: int) -> None:
        self._peak_resident_bytes = max(self._peak_resident_bytes, size)
        if (limit := self._settings.peak_resident_mib) is not None and size > limit << 20:
            raise NotSolo(f"the run's resident memory reached {size >> 20:,} MiB, and the pin allows {limit:,}")

    def describe(self) -> dict[str, Any]:
        pins = {key: value for key, value in asdict(self._settings).items() if value is not None}
        del pins["lock_folder"]
        facts = {"pins": pins, "inspections": self._inspections, "peak_resident_bytes": self._peak_resident_bytes}
        if self._gpu:
            limits = filter(None, [self._limit, self._occupancy.limit if self._watching else None])
            lock = "inherited" if self._inherited_lock is not None else "shared" if self._shared else "taken"
            facts |= {"lock": lock, "limit": "; ".join(limits) or None}
        return facts


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
