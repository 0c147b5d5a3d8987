"""A worker whose CUDA graphs copy every site into a buffer, since a graph replay runs no hook."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker as GpuWorker

from samebits.engine.extension import WorkerExtension
from samebits.engine.launch import GRAPH_TOKENS
from samebits.engine.probing import loops_of
from samebits.models.parity.taps import tapped


class SiteCopies:
    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._buffers: dict[str, torch.Tensor] = {}

    def visit(self, site: str, tensor: torch.Tensor, tokens: int) -> None:
        if site not in self._buffers:  # in a warm-up, which comes before any capture
            self._buffers[site] = tensor.new_full((self._most_tokens, tensor.numel() // tokens), torch.nan)
        if torch.cuda.is_current_stream_capturing():
            self._buffers[site][:tokens].view(tensor.shape).copy_(tensor)

    def take(self, tokens: int) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each site's values, and then fills them with NaN, so that a skipped site cannot look right."""
        for site, buffer in self._buffers.items():
            yield site, buffer[:tokens]
            buffer.fill_(torch.nan)


# vLLM adds the extension to the base of any earlier engine in this process, and then refuses to add it here as well.
class ProbedGraphWorker(GpuWorker, WorkerExtension):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        self.site_copies = SiteCopies(self.vllm_config.additional_config[GRAPH_TOKENS])
        self._taps = ExitStack()
        self._taps.enter_context(tapped(self.get_model(), self.site_copies.visit, loops_of(self)))
