"""The layer that joins hash, lookup and dequantizing, with the host's work in an eager break."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from samebits.errors import InputError
from samebits.table.config import NGramConfig
from samebits.table.fp8 import Fp8Table, IdOutOfRange
from samebits.table.hashing import explain_bad_values, unchecked_ids

EagerBreak = Callable[[Callable[..., None]], Callable[..., Any]]

_layers: weakref.WeakValueDictionary[int, NGramEmbedding] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class NGramEmbedding(nn.Module):
    """forward(tokens, starts, context) -> [tokens, heads * width] in `dtype`. Tokens from starts[-1] on are padding.

    `eager_break` wraps a function so that capture leaves it out of the graph and every replay calls it.
    The default is breakable_cuda_graphs.no_graph.
    """

    def __init__(
        self,
        config: NGramConfig,
        table: Fp8Table,
        dtype: torch.dtype = torch.bfloat16,
        eager_break: EagerBreak | None = None,
    ) -> None:
        super().__init__()
        if table.rows != config.rows:
            raise InputError(f"the config needs a table of {config.rows:,} rows, and this one has {table.rows:,}")
        if eager_break is None:
            from breakable_cuda_graphs import no_graph

            eager_break = no_graph
        self.config, self.table, self.dtype = config, table, dtype
        self._in_a_break = eager_break(_HostStep.run)
        self._staging: tuple[torch.Tensor, torch.Tensor] | None = None
        self._number = next(_numbers)
        _layers[self._number] = self

    def forward(self, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return _embed(tokens, starts, context, self._number, self.config.heads * self.table.width, self.dtype)
        return self.table.dequantize(self.rows(tokens, starts, context), self.dtype).flatten(1)

    def rows(self, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        """Hash and lookup alone: the stored rows, [tokens, heads, width]."""
        ids = unchecked_ids(self.config, tokens, starts, context)
        if ids.is_cuda and ids.numel():
            if torch.cuda.is_current_stream_capturing():
                return self._captured_lookup(ids)
            self._reserve(ids.numel(), ids.device)
        try:
            return self.table(ids)
        except IdOutOfRange:
            raise InputError(explain_bad_values(self.config, tokens, starts, context)) from None

    def _reserve(self, count: int, device: torch.device) -> None:
        """Pinned memory cannot be allocated during capture, so the eager call that warms up does it."""
        if self._staging is None or len(self._staging[0]) < count:
            from samebits.table.transfer_kernels import upload

            room = 1 << (count - 1).bit_length()
            offsets = torch.zeros(room, dtype=torch.int64, device="cpu", pin_memory=True)
            rows = torch.empty((room, self.table.row_bytes), dtype=torch.uint8, device="cpu", pin_memory=True)
            self._staging = offsets, rows
            upload(rows[:count], device)  # loads the kernel

    def _captured_lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """Both transfers are in the graph, which leaves the break nothing to do but wait and gather."""
        from samebits.table.transfer_kernels import upload

        if self._staging is None or len(self._staging[0]) < ids.numel():
            raise RuntimeError(f"call the layer eagerly with {len(ids)} tokens or more before capturing it")
        offsets, rows = (buffer[: ids.numel()] for buffer in self._staging)
        self.table.locate_on_card(ids, offsets)
        step = _HostStep(self.table, offsets, rows, ids.device)
        self._in_a_break(step)
        step.captured = True
        return upload(rows, ids.device).view(self.table.dtype).view(*ids.shape, self.table.width)


class _HostStep:
    """One captured call's break. The graph holds it, and it holds the buffers that the graph uses."""

    def __init__(self, table: Fp8Table, offsets: torch.Tensor, rows: torch.Tensor, card: torch.device) -> None:
        self._gather = partial(table.gather, offsets.numpy(), rows.numpy(), card)
        self.captured = False

    def run(self) -> None:
        if self.captured:
            self._gather()  # its wait also shows that the last replay has finished reading the rows
        elif torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the lookup needs an eager break: capture it with the engine that `eager_break` is from")
        # Otherwise this is the capture's own pass. The segment before has not run, so there are no offsets yet.


@torch.library.custom_op("samebits::ngram_embedding", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _embed(
    tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor, layer: int, width: int, dtype: torch.dtype
) -> torch.Tensor:
    return _layers[layer].forward(tokens, starts, context)


_embed.register_fake(
    lambda tokens, starts, context, layer, width, dtype: tokens.new_empty(tokens.shape[0], width, dtype=dtype)
)
