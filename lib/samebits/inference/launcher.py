"""Launches Triton kernels with little overhead.

Triton examines every argument at each launch to choose a compiled kernel, which takes longer than a small kernel runs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

# The current stream's handle, by GPU. The public `current_stream` builds an object, which takes microseconds.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # absent from a build without CUDA


class Launcher:
    """Remembers the compiled kernel for each `key`, and from then on launches it directly.

    The key must tell apart all that Triton compiles in: constants, dtypes, and any alignment that it assumes.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, gpu: int, grid: tuple[int, int, int], *arguments: Any, **options: Any) -> None:
        """Launches the kernel. Every argument is positional, the constants too. `gpu` is -1 in the interpreter."""
        compiled = self._compiled.get((key, gpu))
        if compiled is not None and gpu == torch.cuda.current_device():
            compiled[grid](*arguments, stream=raw_stream(gpu))
            return
        with torch.cuda.device(gpu):
            self._compiled[key, gpu] = self._kernel[grid](*arguments, **options)

    def bound(self, key: Hashable, gpu: int, grid: tuple[int, int, int]) -> Callable[..., None]:
        """Returns the quickest launch of a kernel that has been launched under this key, on the current stream.

        `gpu` must be current whenever it is called. Tensors may be given as addresses. Triton's hooks do not run.
        """
        compiled = self._compiled[key, gpu]
        return partial(compiled.run, *grid, raw_stream(gpu), compiled.function, compiled.packed_metadata, *[None] * 3)
