"""What the driver says about a GPU. Nothing here creates a CUDA context."""

from __future__ import annotations

from typing import Any

import pynvml
import torch

DriverError = pynvml.NVMLError


class Gpu:
    def __init__(self, device: str = "cuda") -> None:
        self._properties = torch.cuda.get_device_properties(torch.device(device).index or 0)
        self.uuid = f"GPU-{self._properties.uuid}"
        pynvml.nvmlInit()
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)

    def computing_pids(self) -> set[int]:
        return {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)}

    def unexplained_bytes(self) -> int:
        """Memory in use while the driver lists no process at all: the sign of one that is hidden from us."""
        if self.computing_pids() or pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle):
            return 0
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle, version=pynvml.nvmlMemory_v2).used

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
