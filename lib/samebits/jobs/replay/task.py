"""What the command asks of its child process."""

from __future__ import annotations

from dataclasses import dataclass

from samebits.jobs.replay.freezing import Frozen


@dataclass(frozen=True, kw_only=True)
class Task:
    """The options of `samebits replay`."""

    capture: str
    drafter: str
    device: str = "cpu"
    dtype: str
    split: str | None
    stride: int
    depth: int
    top_k: int
    temperature: float | None
    batch_size: int
    limit: int | None
    allowed_drop: float
    against: Frozen | None = None
