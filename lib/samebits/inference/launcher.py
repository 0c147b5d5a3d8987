"""Launches a Triton kernel without examining its arguments anew, which takes longer than a small kernel runs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

# The current stream's handle, by GPU. The public `current_stream` builds an object, which takes microseconds.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # absent from a build without CUDA


class Launcher:
    """`key` must tell apart all that Triton compiles in: constants, dtypes, and any alignment that it assumes."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, card: int, grid: tuple[int, int, int], *arguments: Any, **options: Any) -> None:
        """Every argument is positional, the constants too. `card` is -1 in Triton's interpreter."""
        compiled = self._compiled.get((key, card))
        if compiled is not None and card == torch.cuda.current_device():
            compiled[grid](*arguments, stream=raw_stream(card))
            return
        with torch.cuda.device(card):
            self._compiled[key, card] = self._kernel[grid](*arguments, **options)
