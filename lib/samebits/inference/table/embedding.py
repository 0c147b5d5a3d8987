"""The layer that joins hash, lookup and dequantizing.

The host must read the rows, which a CUDA graph cannot do. So that step is an *eager break*: plain Python that runs
between two captured segments.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from samebits.core.errors import InputError
from samebits.inference.launcher import raw_stream
from samebits.inference.table.config import NGramConfig
from samebits.inference.table.fp8 import Fp8Table, IdOutOfRange, Locate, Staging
from samebits.inference.table.hashing import explain_bad_values, require_batch, unchecked_ids

EagerBreak = Callable[[Callable[..., None]], Callable[..., Any]]

_layers: weakref.WeakValueDictionary[int, NGramEmbedding] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class NGramEmbedding(nn.Module):
    """Embeds (tokens, starts, context) as [tokens, heads * width] in `dtype`. Tokens from starts[-1] on are padding.

    `eager_break` wraps a function so that capture leaves it out of the graph and every graph replay calls it. The
    default is breakable_cuda_graphs.no_graph.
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
        # For the last kind of batch. A call takes it out while it works, so that no other thread has its buffers.
        self._prepared: dict[object, tuple[Callable[..., None], Staging, torch.device]] = {}
        self._number = next(_numbers)
        _layers[self._number] = self

    def forward(self, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return _embed(tokens, starts, context, self._number, self.config.heads * self.table.width, self.dtype)
        return self.table.dequantize(self.rows(tokens, starts, context), self.dtype).flatten(1)

    def rows(self, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        """Returns the stored rows [tokens, heads, width], without dequantizing them."""
        try:
            # Decoding repeats one kind of batch, and for a few tokens Python's share is most of the time.
            kind = _kind_of(tokens, starts, context)
            if prepared := self._prepared.pop(kind, None):
                hash_batch, staging, gpu = prepared
                hash_batch(tokens, starts, context)
                rows = self.table.rows_through(staging, gpu)
                self._prepared[kind] = prepared
                return rows
            require_batch(self.config, tokens, starts, context)
            if not tokens.is_cuda or not tokens.numel():
                return self.table(unchecked_ids(self.config, tokens, starts, context))
            from samebits.inference.table.hash_kernel import hash_again, hash_into

            locate, gpu = partial(hash_into, self.config, tokens, starts, context), tokens.device
            shape = (tokens.shape[0], self.config.heads)
            if torch.cuda.is_current_stream_capturing():
                return self._captured_lookup(locate, shape, gpu)
            self._reserve(math.prod(shape), gpu)
            if kind is None:
                return self.table.rows_on_gpu(locate, shape, gpu)
            staging, placement = Staging.of(shape, self.table.width, self.table.dtype, gpu), self.table.placement(gpu)
            locate(placement, staging.offsets)
            rows = self.table.rows_through(staging, gpu)
            self._prepared.clear()
            hash_batch = hash_again(self.config, tokens, starts, context, placement, staging.offsets)
            self._prepared[kind] = hash_batch, staging, gpu
            return rows
        except IdOutOfRange:
            raise InputError(explain_bad_values(self.config, tokens, starts, context)) from None

    def _reserve(self, count: int, device: torch.device) -> None:
        """Allocates pinned buffers for `count` rows. Capture cannot do that, so the eager warm-up call does."""
        if self._staging is None or self._staging[0].numel() < count:
            from samebits.inference.table.transfer_kernels import upload

            room = 1 << (count - 1).bit_length()
            offsets = torch.zeros(room, dtype=torch.int64, device="cpu", pin_memory=True)
            rows = torch.empty((room, self.table.row_bytes), dtype=torch.uint8, device="cpu", pin_memory=True)
            self._staging = offsets, rows
            upload(rows[:count], device)  # loads the kernel

    def _captured_lookup(self, locate: Locate, shape: tuple[int, int], gpu: torch.device) -> torch.Tensor:
        """Captures a lookup. Both transfers are in the graph, so the break only waits and gathers."""
        from samebits.inference.table.transfer_kernels import upload

        if self._staging is None or len(self._staging[0]) < math.prod(shape):
            raise RuntimeError(f"call the layer eagerly with {shape[0]} tokens or more before capturing it")
        offsets, rows = (buffer[: math.prod(shape)] for buffer in self._staging)
        locate(self.table.placement(gpu), offsets)
        step = _HostStep(self.table, offsets, rows, gpu)
        self._in_a_break(step)
        step.captured = True
        return upload(rows, gpu).view(self.table.dtype).view(*shape, self.table.width)


def _kind_of(tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> tuple[object, ...] | None:
    """Returns all that an eager lookup of this batch depends on, but for its values.

    It is None unless the batch lies contiguous on the current GPU, and no graph is being captured.
    """
    if not (type(tokens) is type(starts) is type(context) is torch.Tensor and tokens.is_cuda):
        return None
    gpu = torch.cuda.current_device()
    is_here = gpu == tokens.get_device() == starts.get_device() == context.get_device()
    is_contiguous = tokens.is_contiguous() and starts.is_contiguous() and context.is_contiguous()
    if not is_here or not is_contiguous or torch.cuda.is_current_stream_capturing():
        return None
    return gpu, raw_stream(gpu), tokens.shape, starts.shape, context.shape, tokens.dtype, starts.dtype, context.dtype


class _HostStep:
    """The eager break of one captured call. The graph holds it, and it keeps the graph's pinned buffers alive."""

    def __init__(self, table: Fp8Table, offsets: torch.Tensor, rows: torch.Tensor, gpu: torch.device) -> None:
        self._gather = partial(table.gather, offsets.numpy(), rows.numpy())
        self._gpu = gpu.index
        self.captured = False

    def run(self) -> None:
        if self.captured:
            # The gather waits for the stream, so the last graph replay has also finished reading the rows.
            self._gather(torch.accelerator.current_stream(self._gpu))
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
