"""Which device a command runs on."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from samebits.core.errors import InputError
from samebits.core.machine.bus import has_nvidia_device


@dataclass(frozen=True)
class DeviceChoice:
    device: str | None  # None: a GPU was asked for, and there is none
    gap: str | None = None  # why the verdict cannot be `pass`


def choose_device(asked: str | torch.device | None) -> DeviceChoice:
    """Returns the device that was asked for, or else the GPU if there is one. A GPU that torch cannot use is a gap."""
    if asked is None:
        if torch.cuda.is_available():
            return DeviceChoice("cuda")
        if not has_nvidia_device():
            return DeviceChoice("cpu")
        advice = "repair that, or ask for the CPU alone with --device cpu"
        return DeviceChoice("cpu", f"this machine has an NVIDIA device, but {_why_no_gpu()}: {advice}")
    name = "cuda" if asked == "gpu" else str(asked)
    if name == "cpu":
        return DeviceChoice(name)
    if not re.fullmatch(r"cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if not torch.cuda.is_available():
        return DeviceChoice(None, f"no GPU: {_why_no_gpu()}")
    if (torch.device(name).index or 0) >= torch.cuda.device_count():
        return DeviceChoice(None, f"no GPU {name}: torch sees {torch.cuda.device_count()}")
    return DeviceChoice(name)


def usable_device(asked: str | None) -> str:
    """Returns the device for a command that gives no verdict. What would be a gap is refused."""
    choice = choose_device(asked)
    if choice.gap or choice.device is None:
        raise InputError(str(choice.gap))
    return choice.device


def require_first_gpu(device: str) -> str:
    """Returns `cpu` or `cuda`, for work whose child processes take the first visible GPU."""
    if device not in ("cpu", "cuda", "cuda:0"):
        raise InputError(f"this command takes the first visible GPU, not {device}: choose with CUDA_VISIBLE_DEVICES")
    return device.partition(":")[0]


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    return f"torch {torch.__version__} finds no GPU that it can use (check the driver and CUDA_VISIBLE_DEVICES)"
