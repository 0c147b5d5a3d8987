"""Clocks for the benchmarks. Each measurement is a function that runs one round and returns seconds per call."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import torch

Measurement = Callable[[], float]


def on_the_wall(work: Callable[[], object], device: str, calls: int = 1) -> Measurement:
    """What a caller waits for, the host's share included."""
    wait = torch.cuda.current_stream().synchronize if device == "cuda" else lambda: None

    def measure() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
            wait()
        return (time.perf_counter() - start) / calls

    return measure


class InAGraph:
    """The card's time alone, from events around a CUDA graph of all the calls."""

    def __init__(self, calls: Sequence[Callable[[], torch.Tensor]]) -> None:
        self._calls, self._graph = calls, torch.cuda.CUDAGraph()
        calls[0]()
        with torch.cuda.graph(self._graph):
            for call in calls:
                self.last_output = call()

    def __call__(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # keeps the card busy while the timed launch is queued
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / len(self._calls)


def copies_to_outgrow_the_cache(nbytes: int) -> int:
    """How many copies of a buffer to rotate through, so that none is served from the card's L2 cache."""
    return max(2, -(-2 * torch.cuda.get_device_properties().L2_cache_size // nbytes))
