"""vLLM's breakable capture, in the form that the `graph` check takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits.harness.graphs.capture import CapturedStep, Output


class VllmCapture(CapturedStep[Output]):
    """Captures a step with vLLM. Functions wrapped in `eager_break_during_capture` run in every graph replay."""

    def _capture(self, step: Callable[[], Output], pool: Any) -> Output:
        from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture

        with BreakableCUDAGraphCapture(pool) as self._graph:
            output = step()
        self.breaks = self._graph.num_eager_breaks
        return output
