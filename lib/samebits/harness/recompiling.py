"""Keeps a compiled subject compiled. Past its limit on recompiling, Dynamo would run it eagerly, or raise."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_LIMIT_HIT = "recompile limit exceeded"


class OwnLimitReached(Exception):
    """The code set a limit on recompiling itself, and reached it."""


_hits_at_last_reset = 0


def _hits() -> int:
    """Returns how often Dynamo has reached a limit in this process."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return sum(count for why, count in dynamo.counters["unimplemented"].items() if _LIMIT_HIT in why) if dynamo else 0


@contextmanager
def always_recompiling() -> Iterator[None]:
    """Lifts Dynamo's limits. It imports nothing: code that is compiled has imported Dynamo already."""
    global _hits_at_last_reset
    if "torch._dynamo" not in sys.modules:
        yield
        return
    if (before := _hits()) != _hits_at_last_reset:
        torch.compiler.reset()  # a function that has once reached the limit is never compiled again
        _hits_at_last_reset = before
    # Not `config.patch`, which at every call takes longer than a small kernel, and leaves a context variable behind.
    config = torch._dynamo.config
    limits = config.recompile_limit, config.accumulated_recompile_limit
    config.recompile_limit = config.accumulated_recompile_limit = sys.maxsize
    try:
        yield
    finally:
        config.recompile_limit, config.accumulated_recompile_limit = limits
        if _hits() > before:
            raise OwnLimitReached(
                "it reached a recompile limit that it sets itself, past which its compiled code does not run: "
                "raise that limit, or compile it with dynamic=True"
            )
