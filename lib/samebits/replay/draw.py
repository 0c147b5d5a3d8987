"""The keyed draw: which token a round drafts at a position depends on the seed and on nothing else."""

from __future__ import annotations

import torch

from samebits.errors import InputError
from samebits.replay.reference import TOTAL

_WORD = 0xFFFFFFFF
_DRAFT_STREAM = 0x50503301
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def draft_draw(
    ids: torch.Tensor, counts: torch.Tensor, seed: int, rounds: torch.Tensor | int, positions: torch.Tensor | int
) -> torch.Tensor:
    """ids and counts [..., k] -> the drawn id [...]. `rounds` and `positions` broadcast to that shape."""
    running = counts.cumsum(dim=-1)
    if ids.shape != counts.shape or (counts < 0).any() | (running[..., -1] != TOTAL).any():
        raise InputError("counts must have the shape of ids, none negative, and add up to 2^24 in every row")
    ticket = tickets(seed, *(torch.as_tensor(key, device=ids.device) for key in (rounds, positions)))
    passed = running <= ticket.expand(ids.shape[:-1])[..., None]
    return ids.gather(-1, passed.sum(dim=-1, keepdim=True)).squeeze(-1)


def tickets(seed: int, rounds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The low 24 bits of the first word of Philox4x32-10."""
    if type(seed) is not int or not 0 <= seed < 1 << 64:
        raise InputError(f"the seed must be an int from 0 to 2^64 - 1, not {seed!r}")
    rounds, positions = torch.broadcast_tensors(rounds.long(), positions.long())
    a, b, c, d = rounds & _WORD, _high(rounds), positions & _WORD, _high(positions) ^ _DRAFT_STREAM
    for turn in range(10):
        low_key, high_key = (
            (half + turn * step) & _WORD for half, step in zip((seed, seed >> 32), _KEY_STEPS, strict=True)
        )
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]  # these wrap, and so keep all 64 bits
        a, b, c, d = _high(second) ^ b ^ low_key, second & _WORD, _high(first) ^ d ^ high_key, first & _WORD
    return a & (TOTAL - 1)


def _high(words: torch.Tensor) -> torch.Tensor:
    return words >> 32 & _WORD
