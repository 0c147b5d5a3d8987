"""The keyed draw: a draft token depends on the distribution, seed, round and position, and on no generator state."""

from __future__ import annotations

import torch

from samebits.core.errors import InputError
from samebits.inference.draft.reference import TOTAL

_WORD = 0xFFFFFFFF
DRAFT_STREAM = 0x50503301
_MOST_KEPT_BY_THE_KERNEL = 1024
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def draft_draw(
    ids: torch.Tensor, counts: torch.Tensor, seed: int, rounds: torch.Tensor | int, positions: torch.Tensor | int
) -> torch.Tensor:
    """Returns the drawn id [...] for ids and counts [..., k]. `rounds` and `positions` broadcast to that shape.

    A CUDA graph cannot raise, so while one is captured, a row that would be refused draws -1.
    """
    if type(seed) is not int or not 0 <= seed < 1 << 64:
        raise InputError(f"the seed must be an int from 0 to 2^64 - 1, not {seed!r}")
    if ids.shape != counts.shape or ids.device != counts.device or not ids.dim() or not ids.shape[-1]:
        raise InputError("ids and counts must be [..., k] alike, and on one device")
    rounds, positions = (_for_each_row(key, ids) for key in (rounds, positions))
    fits = ids.dtype == counts.dtype == torch.int64 and ids.shape[-1] <= _MOST_KEPT_BY_THE_KERNEL
    if ids.is_cuda and ids.numel() and fits:
        from samebits.inference.draft import draw_kernel

        drawn = draw_kernel.draw(ids, counts, seed, rounds, positions, DRAFT_STREAM)
        if torch.cuda.is_current_stream_capturing() or int(drawn.min()) >= 0:
            return drawn
    return reference_draw(ids, counts, seed, rounds, positions)


def _for_each_row(key: torch.Tensor | int, ids: torch.Tensor) -> torch.Tensor:
    if isinstance(key, int):
        return ids.new_full(ids.shape[:-1], key, dtype=torch.int64)  # a graph can hold this, but not an upload
    return torch.as_tensor(key, device=ids.device).long().expand(ids.shape[:-1])


def reference_draw(
    ids: torch.Tensor, counts: torch.Tensor, seed: int, rounds: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Draws in plain torch. It is the CPU path, and the oracle of the Triton kernel."""
    running = counts.cumsum(dim=-1)
    if ((counts < 0) | (counts > TOTAL)).any() | (running[..., -1] != TOTAL).any():
        raise InputError("counts must not be negative, and must add up to 2^24 in every row")
    passed = running <= tickets(seed, rounds, positions)[..., None]
    return ids.gather(-1, passed.sum(dim=-1, keepdim=True)).squeeze(-1)


def tickets(seed: int, rounds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Returns the number below 2^24 that decides each draw: the low bits of the first word of Philox4x32-10."""
    rounds, positions = torch.broadcast_tensors(rounds.long(), positions.long())
    a, b, c, d = rounds & _WORD, _high(rounds), positions & _WORD, _high(positions) ^ DRAFT_STREAM
    for turn in range(10):
        low_key, high_key = (
            (half + turn * step) & _WORD for half, step in zip((seed, seed >> 32), _KEY_STEPS, strict=True)
        )
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]  # these wrap, and so keep all 64 bits
        a, b, c, d = _high(second) ^ b ^ low_key, second & _WORD, _high(first) ^ d ^ high_key, first & _WORD
    return a & (TOTAL - 1)


def _high(words: torch.Tensor) -> torch.Tensor:
    return words >> 32 & _WORD
