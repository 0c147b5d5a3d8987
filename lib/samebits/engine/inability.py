"""Tells an engine that cannot run a model on this machine from one that was given bad arguments, or that crashed."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samebits.core.errors import DamagedData, InputError, shortage

# How torch, the CUDA runtime and vLLM say that a kernel was not built, or does not suit the GPU or its driver.
_NO_KERNEL = re.compile(
    r"'_OpNamespace' '\w+' object has no attribute|no kernel image is available|unsupported toolchain"
    r"|cudaErrorUnsupportedPtxVersion|Failed to find a kernel"
)


class CannotRun(Exception):
    """vLLM cannot run this model here. That is no fault of the model's or the user's, so the run is `incomplete`."""

    def __init__(self, error: Exception) -> None:
        cause = " ".join(str(error).split())[:600]
        super().__init__(shortage(error) or f"vLLM cannot run this model here: {type(error).__name__}: {cause}")


@contextmanager
def starting(has_users_arguments: bool) -> Iterator[None]:
    """Surrounds an engine's start. What vLLM rejects before it has a worker may be the user's arguments."""
    try:
        yield
    except (InputError, DamagedData):
        raise
    except Exception as error:
        folders = {Path(frame.filename).parent.name for frame in traceback.extract_tb(error.__traceback__)}
        is_about_arguments = isinstance(error, TypeError | ValueError) and folders.isdisjoint({"executor", "worker"})
        if has_users_arguments and is_about_arguments:
            raise InputError(f"vLLM does not take these arguments for this model: {error}") from error
        raise CannotRun(error) from error


@contextmanager
def running() -> Iterator[None]:
    """Surrounds an engine's work. Some kernels are looked for only at the first step. Any other error is a crash."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NotImplementedError) or _NO_KERNEL.search(str(error)):
            raise CannotRun(error) from error
        raise
