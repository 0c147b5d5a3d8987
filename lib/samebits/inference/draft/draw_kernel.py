"""The keyed draw in one Triton kernel, on Triton's own Philox."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from samebits.inference.draft import reference
from samebits.inference.launcher import Launcher

_TOTAL = tl.constexpr(reference.TOTAL)


@triton.jit(
    do_not_specialize=["width", "seed"], do_not_specialize_on_alignment=["ids", "counts", "rounds", "positions"]
)
def _draw(
    ids: tl.tensor, counts: tl.tensor, rounds: tl.tensor, positions: tl.tensor, drawn: tl.tensor,
    width: tl.tensor, seed: tl.tensor, STREAM: tl.constexpr, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, KEPT)
    turn, place = tl.load(rounds + row), tl.load(positions + row)
    word, _, _, _ = tl.philox(
        seed, turn.to(tl.int32), (turn >> 32).to(tl.int32), place.to(tl.int32), (place >> 32).to(tl.int32) ^ STREAM
    )
    own = tl.load(counts + row * width + slot, slot < width, other=0)
    passed = tl.cumsum(own) <= word.to(tl.int64) % _TOTAL
    usable = (tl.min(own) >= 0) & (tl.max(own) <= _TOTAL) & (tl.sum(own) == _TOTAL)
    tl.store(drawn + row, tl.load(ids + row * width + tl.sum(passed.to(tl.int32)), usable, other=-1))


_launch = Launcher(_draw)


def draw(
    ids: torch.Tensor, counts: torch.Tensor, seed: int, rounds: torch.Tensor, positions: torch.Tensor, stream: int
) -> torch.Tensor:
    """Returns the drawn id [...] for int64 ids and counts [..., k], or -1 where the counts are bad."""
    drawn, width = ids.new_empty(ids.shape[:-1]), ids.shape[-1]
    kept = max(32, 1 << (width - 1).bit_length())
    tensors = (tensor.contiguous() for tensor in (ids, counts, rounds, positions))
    key = (kept, stream, seed.bit_length())  # Triton gives an int the narrowest type that holds it
    _launch(key, ids.get_device(), (drawn.numel(), 1, 1), *tensors, drawn, width, seed, stream, kept, num_warps=1)
    return drawn
