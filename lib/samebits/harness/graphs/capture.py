"""Capturing a step with eager breaks, and holding a stream back to bring out races."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from samebits.core.timing import capture_stream
from samebits.harness.interception import Interception

Output = TypeVar("Output")
_STALL_CYCLES = 40_000_000  # about 20 ms: far longer than the host needs to run ahead


class CapturedStep(Generic[Output]):
    """Captures `step`, which reads fixed buffers, in a CUDA graph.

    Functions wrapped in breakable_cuda_graphs.no_graph stay outside it, and run eagerly in every graph replay.
    """

    _graph: Any

    def __init__(self, step: Callable[[], Output], pool: Any = None) -> None:
        self.breaks, stream = 0, capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # a step may begin or end with a break
            step()  # libraries set themselves up for each stream, which they cannot do while it captures
            self._output = self._capture(step, pool)
        torch.cuda.current_stream().wait_stream(stream)

    def _capture(self, step: Callable[[], Output], pool: Any) -> Output:
        from breakable_cuda_graphs import BreakableCUDAGraph, breakable_graph

        self._graph = BreakableCUDAGraph(pool)
        with breakable_graph(self._graph, torch.cuda.current_stream(), barrier_fn=self._count_break):
            return step()

    def _count_break(self) -> None:
        self.breaks += 1

    def replay(self) -> Output:
        """Replays the graph. The output lies in the graph's own memory, which the next graph replay overwrites."""
        self._graph.replay()
        return self._output


def stall() -> None:
    """Keeps the current stream busy, so that the host runs ahead of it."""
    torch.cuda._sleep(_STALL_CYCLES)


class StalledCopies(Interception):
    """Stalls the stream before each asynchronous copy to or from the host, so that the copy is surely still queued."""

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.aten.copy_.default:
            queued = any(args[2:]) or kwargs.get("non_blocking")
            if queued and args[0].is_cuda != args[1].is_cuda:
                stall()
        elif func is torch.ops.aten._to_copy.default and kwargs.get("non_blocking"):
            stall()
        return func(*args, **kwargs)
