"""The draft distribution: the top k logits as integer counts, which are the same on every device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real

import torch

from samebits.core.errors import InputError
from samebits.inference.draft import reference

MOST_KEPT = 1 << 16
Candidates = tuple[torch.Tensor, torch.Tensor]  # ids in the whole vocabulary, and their bfloat16 logits


def draft_distribution(
    logits: torch.Tensor, top_k: int = 32, temperature: float = 0.7, *, bias: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the top k ids of logits [..., V] in ascending order, and their counts, which add up to 2^24.

    Both are int64 [..., min(top_k, V)]. `bias` is added in float32 first. A CUDA graph cannot raise, so while one is
    captured, a row that would be refused gets counts of -1.
    """
    require_policy(top_k, temperature)
    ids, counts, _ = unchecked_distribution(rounded_logits(logits, bias), top_k, temperature)
    if not (counts.is_cuda and torch.cuda.is_current_stream_capturing()):
        require_usable(counts)
    return ids, counts


def shard_candidates(
    logits: torch.Tensor, first_id: int, top_k: int = 32, *, bias: torch.Tensor | None = None
) -> Candidates:
    """Returns one rank's top k ids and logits, from its slice of the vocabulary, which starts at `first_id`."""
    require_policy(top_k, 1.0)
    rounded = rounded_logits(logits, bias)
    ids, *_ = unchecked_distribution(rounded, top_k, 1.0)
    return ids + first_id, rounded.gather(-1, ids)


def merge_candidates(
    candidates: Sequence[Candidates], top_k: int = 32, temperature: float = 0.7
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the whole vocabulary's draft distribution, from every rank's candidates in any order."""
    ids, order = torch.cat([ids for ids, _ in candidates], dim=-1).sort(dim=-1)
    if (ids[..., 1:] == ids[..., :-1]).any():
        raise InputError("two ranks offer the same id: their slices of the vocabulary overlap")
    logits = torch.cat([logits for _, logits in candidates], dim=-1).gather(-1, order)
    places, counts = draft_distribution(logits, top_k, temperature)
    return ids.gather(-1, places), counts


def require_policy(top_k: int, temperature: float) -> None:
    if type(top_k) is not int or not 1 <= top_k <= MOST_KEPT:
        raise InputError(f"top_k must be an int from 1 to {MOST_KEPT:,}, not {top_k!r}")
    if not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
        raise InputError(f"the temperature must be positive and finite, not {temperature!r}")


def require_usable(counts: torch.Tensor) -> None:
    if (refused := counts[..., 0] < 0).any():
        raise InputError(f"row {refused.nonzero()[0].tolist()} of the logits holds NaN or +inf, or only -inf")


def rounded_logits(logits: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if (
        not isinstance(logits, torch.Tensor)
        or not logits.is_floating_point()
        or not logits.dim()
        or not logits.shape[-1]
    ):
        raise InputError("logits must be a floating tensor [..., V] with at least one token")
    return (logits if bias is None else logits.float() + bias.float()).detach().bfloat16()


def unchecked_distribution(rounded: torch.Tensor, top_k: int, temperature: float) -> tuple[torch.Tensor, ...]:
    """Returns ids, counts and argmax without waiting for the GPU. A bad row gets counts of -1."""
    size, select = rounded.shape[-1], reference.select
    top_k = min(top_k, size)
    if rounded.is_cuda and rounded.numel():
        from samebits.inference.draft import kernels

        if top_k <= kernels.MOST_KEPT and size <= kernels.MOST_TOKENS:
            select = kernels.select
    parts = select(rounded.reshape(-1, size), top_k, float(temperature))
    return tuple(part.view((*rounded.shape[:-1], *part.shape[1:])) for part in parts)
