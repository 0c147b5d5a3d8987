"""Obstacles for the adapters whose kernels need a certain kind of GPU."""

from __future__ import annotations

import torch

_ADA, _HOPPER = (8, 9), 9


def why_no_fp8(device: str) -> str | None:
    return None if torch.cuda.get_device_capability() >= _ADA else "this GPU has no FP8 tensor cores"


def why_not_hopper(device: str) -> str | None:
    return None if torch.cuda.get_device_capability()[0] == _HOPPER else "it is for Hopper GPUs only"
