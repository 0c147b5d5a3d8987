"""The n-gram hash in one Triton kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache

import torch
import triton
import triton.language as tl

from samebits.inference.launcher import Launcher
from samebits.inference.table.config import NGramConfig
from samebits.inference.table.transfer_kernels import offset_of

_IDS_PER_PROGRAM = 256


@triton.jit(
    do_not_specialize=["count", "requests"], do_not_specialize_on_alignment=["tokens", "starts", "context", "out"]
)
def _hash(
    tokens: tl.tensor, starts: tl.tensor, context: tl.tensor, constants: tl.tensor, placement: tl.tensor,
    out: tl.tensor, count: tl.tensor, requests: tl.tensor,
    ORDER: tl.constexpr, HEADS_PER_ORDER: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the tokens' ids. `constants` is the vocabulary size, EOS, multipliers, head sizes and head offsets."""
    heads: tl.constexpr = (ORDER - 1) * HEADS_PER_ORDER
    vocabulary, eos, multipliers = tl.load(constants), tl.load(constants + 1), constants + 2
    place = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    end = tl.load(starts + requests)
    live = (place < end) & (place < count)

    # The programs share out the boundaries, and one that finds them out of order gives its own tokens id -1.
    malformed = (tl.load(starts) != 0) | (end > count)
    first = tl.program_id(0) * TOKENS
    while first < requests:
        some = first + tl.arange(0, TOKENS)
        falls = tl.load(starts + some + 1, some < requests, other=0) < tl.load(starts + some, some < requests, other=0)
        malformed |= tl.max(falls.to(tl.int32)) > 0
        first += tl.num_programs(0) * TOKENS

    request, left = tl.zeros((TOKENS,), tl.int64), requests
    while left > 1:
        middle = request + left // 2
        request = tl.where(tl.load(starts + middle) <= place, middle, request)
        left -= left // 2
    depth = tl.minimum(tl.maximum(place - tl.load(starts + request), 0), place)

    head = tl.arange(0, COLUMNS)[None, :]
    token = tl.load(tokens + place, live, other=0).to(tl.int64)
    bad, ended = (token < 0) | (token >= vocabulary), tl.zeros((TOKENS,), tl.int1)
    mixed = tl.broadcast_to((token * tl.load(multipliers))[:, None], (TOKENS, COLUMNS))
    for back in tl.static_range(1, ORDER):
        recent = tl.load(tokens + place - back, live & (depth >= back), other=0).to(tl.int64)
        remembered = tl.load(context + (request + 1) * (ORDER - 1) + depth - back, live & (depth < back), other=0)
        token = tl.where(ended, eos, recent + remembered)
        ended, bad = token == eos, bad | (token < 0) | (token >= vocabulary)
        mixed ^= tl.where(head // HEADS_PER_ORDER + 1 >= back, (token * tl.load(multipliers + back))[:, None], 0)

    size = tl.load(multipliers + ORDER + head, head < heads, other=1)
    row = tl.where(live[:, None], mixed % size, 0) + tl.load(multipliers + ORDER + heads + head, head < heads)
    row = tl.where((bad & live | malformed)[:, None], -1, row)
    if placement is not None:
        row = offset_of(row, placement)
    tl.store(out + place[:, None] * heads + head, row, (place < count)[:, None] & (head < heads))


_launch = Launcher(_hash)


@cache  # never dropped: captured graphs keep reading it
def _constants(config: NGramConfig, device: torch.device) -> torch.Tensor:
    values = (config.vocab_size, config.eos_token_id, *config.multipliers, *config.head_sizes, *config.head_offsets)
    return torch.tensor(values, device=device)


def ngram_ids(config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
    ids = tokens.new_empty((tokens.shape[0], config.heads), dtype=torch.int64)
    hash_into(config, tokens, starts, context, None, ids)
    return ids


def hash_into(
    config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor,
    placement: torch.Tensor | None, out: torch.Tensor,
) -> None:  # fmt: skip
    """Writes the ids to `out`. Given a table's `placement`, it writes their byte offsets, which saves a launch."""
    where, sizes = _plan(config, tokens, starts, context, placement)
    batch = tokens.contiguous(), starts.contiguous(), context.contiguous()
    _launch(*where, *batch, _constants(config, tokens.device), placement, out, *sizes)


def hash_again(
    config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor,
    placement: torch.Tensor, out: torch.Tensor,
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]:  # fmt: skip
    """Returns a quicker `hash_into`, after one such call. It takes contiguous batches of the same shapes and dtypes."""
    where, sizes = _plan(config, tokens, starts, context, placement)
    launch = _launch.bound(*where)
    rest = *(tensor.data_ptr() for tensor in (_constants(config, tokens.device), placement, out)), *sizes
    return lambda tokens, starts, context: launch(tokens.data_ptr(), starts.data_ptr(), context.data_ptr(), *rest)


def _plan(
    config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor,
    placement: torch.Tensor | None,
) -> tuple[tuple[Hashable, int, tuple[int, int, int]], tuple[int, ...]]:  # fmt: skip
    """Returns the launch's key, GPU and grid, and the kernel's arguments from `count` on."""
    count, columns = tokens.shape[0], 1 << (config.heads - 1).bit_length()
    per_program = max(2, _IDS_PER_PROGRAM // columns)
    shape = (config.ngram_size, config.heads_per_ngram, per_program, columns)
    key = (tokens.dtype, starts.dtype, context.dtype, shape, placement is None, count >> 31)
    return (key, tokens.get_device(), (-(-count // per_program), 1, 1)), (count, context.shape[0], *shape)
