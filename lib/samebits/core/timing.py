"""Clocks for the benchmarks. Each measurement is a function that runs one round and returns seconds per call."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

Measurement = Callable[[], float]


def on_the_wall(work: Callable[[], object], device: str, calls: int = 1) -> Measurement:
    """Returns a measurement of wall-clock time, which includes the CPU's share of a launch."""
    wait = torch.cuda.current_stream().synchronize if device == "cuda" else lambda: None

    def measure() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
            wait()
        return (time.perf_counter() - start) / calls

    return measure


class GraphTimer:
    """Measures GPU time, with events around a CUDA graph of all the calls. If `cold`, it empties the L2 cache first."""

    def __init__(self, calls: Sequence[Callable[[], Any]], cold: bool = False) -> None:
        self._calls, self._graph = calls, torch.cuda.CUDAGraph()
        self._prelude = _empty_the_cache if cold else self._graph.replay
        stream = capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # torch.cuda.graph would collect garbage, which takes longer than the timing
            for call in calls:
                call()
            stream.synchronize()
            self._graph.capture_begin()
            try:
                for call in calls:
                    self.last_output = call()
            finally:
                self._graph.capture_end()

    def __call__(self) -> float:
        return _between_events(self._prelude, self._graph.replay) / len(self._calls)


class EagerTimer:
    """Measures calls that no graph can hold, one after another: with a cold L2 cache, or on the CPU by the clock."""

    def __init__(self, calls: Sequence[Callable[[], Any]], device: str) -> None:
        self._calls, self._on_gpu = calls, device == "cuda"

    def _run(self) -> None:
        for call in self._calls:
            self.last_output = call()

    def __call__(self) -> float:
        if self._on_gpu:
            return _between_events(_empty_the_cache, self._run) / len(self._calls)
        return on_the_wall(self._run, "cpu")() / len(self._calls)


def _between_events(prelude: Callable[[], object], work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    prelude()  # keeps the GPU busy while the timed launch is queued
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _empty_the_cache() -> None:
    _larger_than_the_cache().sum()  # reading leaves nothing to be written back


@cache
def _larger_than_the_cache() -> torch.Tensor:
    return torch.zeros(2 * torch.cuda.get_device_properties().L2_cache_size, device="cuda")


@cache
def capture_stream(device: int) -> torch.cuda.Stream:
    """Returns the one stream for all captures: graphs share a pool's memory only if they share their stream."""
    return torch.cuda.Stream(device)


def copies_to_outgrow_the_cache(nbytes: int) -> int:
    """Returns how many copies of a buffer to rotate through, so that none is served from the GPU's L2 cache."""
    return max(2, -(-2 * torch.cuda.get_device_properties().L2_cache_size // nbytes))
