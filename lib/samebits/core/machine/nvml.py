"""What the driver says about a GPU. Nothing here creates a CUDA context."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml
import torch

DriverError = pynvml.NVMLError
# These mean that the driver will not say. Any other error, such as that of a lost GPU, is a fault of the machine.
_NO_ANSWER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
)


class CannotTell(Exception):
    """The driver works, but does not answer this question on this machine."""


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        if error.value not in _NO_ANSWER:
            raise
        raise CannotTell(f"the driver does not report {what} ({error})") from error


class Gpu:
    """A whole GPU, or one MIG instance of it."""

    def __init__(self, device: str = "cuda") -> None:
        self._properties = torch.cuda.get_device_properties(torch.device(device).index or 0)
        self.uuid, self._handle = f"GPU-{self._properties.uuid}", None
        self._why_blind = ""  # why the driver's account of who uses the GPU is of no use
        try:
            with _asking("on this GPU"):
                pynvml.nvmlInit()
                self._find()
        except CannotTell as reason:
            self._why_blind = str(reason)
        # Windows' own use counts as memory in use, and the driver does not list processes as Linux numbers them.
        if "microsoft" in platform.release().lower():
            self._why_blind = "under WSL2, the driver does not report who uses the GPU"

    def _find(self) -> None:
        """Sets the handle. CUDA gives the UUID without the prefix that NVML needs, which is `MIG-` for an instance."""
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
        except DriverError as error:
            if error.value not in (*_NO_ANSWER, pynvml.NVML_ERROR_INVALID_ARGUMENT):
                raise
            instance = f"MIG-{self._properties.uuid}"
        else:
            if not self._is_divided():
                return
            # CUDA named the whole GPU, whose processes include those of the other instances.
            instance = os.environ.get("CUDA_VISIBLE_DEVICES", "")
            if not re.fullmatch(r"MIG-[0-9a-f-]{36}", instance):
                raise CannotTell("CUDA_VISIBLE_DEVICES does not name the MIG instance by its UUID")
        self._handle, self.uuid = pynvml.nvmlDeviceGetHandleByUUID(instance), instance

    def _is_divided(self) -> bool:
        with suppress(DriverError):  # most GPUs have no such mode
            return pynvml.nvmlDeviceGetMigMode(self._handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        return False

    def computing_pids(self) -> set[int]:
        if self._why_blind:
            raise CannotTell(self._why_blind)
        with _asking("the GPU's processes"):
            return {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)}

    def unexplained_bytes(self) -> int:
        """Returns the memory in use if the driver lists no process at all: the sign of one that is hidden from us."""
        with _asking("the memory in use"):  # a GB10 has none of its own
            if self.computing_pids() or pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle):
                return 0
            return pynvml.nvmlDeviceGetMemoryInfo(self._handle, version=pynvml.nvmlMemory_v2).used

    def free_bytes(self) -> int:
        if self._handle is None:
            raise CannotTell(self._why_blind)
        with _asking("the free memory"):
            return pynvml.nvmlDeviceGetMemoryInfo(self._handle).free

    def takes_one_process(self) -> bool:
        """Returns whether the GPU is in the compute mode that refuses a second CUDA context."""
        with suppress(DriverError):
            return pynvml.nvmlDeviceGetComputeMode(self._handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
        return False

    def describe(self) -> dict[str, Any]:
        driver_cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return {
            "name": self._properties.name,
            "uuid": self.uuid,
            "compute_capability": f"{self._properties.major}.{self._properties.minor}",
            "multiprocessors": self._properties.multi_processor_count,
            "memory_bytes": self._properties.total_memory,
            "driver": pynvml.nvmlSystemGetDriverVersion(),
            "driver_cuda": f"{driver_cuda // 1000}.{driver_cuda % 1000 // 10}",
        }
