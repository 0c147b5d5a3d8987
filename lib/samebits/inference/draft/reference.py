"""The draft distribution in plain torch. It is the CPU path, and the oracle of the Triton kernels."""

from __future__ import annotations

import torch

from samebits.inference.draft.exponential import portable_exp

TOTAL = 1 << 24  # the counts of a row add up to this
WEIGHT_ONE = 1 << 38
_BLOCK = 64


def top_ids(logits: torch.Tensor, top_k: int) -> torch.Tensor:
    """Returns the ids [R, top_k] of the largest logits [R, V], ascending. Ties go to the lower id; NaN is highest."""
    return logits.float().sort(dim=1, descending=True, stable=True).indices[:, :top_k].sort(dim=1).values


def narrowed_top_ids(logits: torch.Tensor, top_k: int) -> torch.Tensor:
    """Returns what top_ids does, without sorting whole rows.

    The top k elements must lie in the k blocks with the largest maxima, so only those blocks are searched.
    """
    size, block = logits.shape[1], _BLOCK if logits.shape[1] > 64 * top_k * 8 else 8
    if size <= 2 * block * top_k:
        return top_ids(logits, top_k)
    whole = size // block * block
    maxima = logits[:, :whole].unflatten(1, (-1, block)).amax(dim=2)
    if whole < size:
        maxima = torch.cat([maxima, logits[:, whole:].amax(dim=1, keepdim=True)], dim=1)
    ids = (narrowed_top_ids(maxima, top_k)[:, :, None] * block + torch.arange(block, device=logits.device)).flatten(1)
    candidates = logits.gather(1, ids.clamp(max=size - 1)).masked_fill_(ids >= size, -torch.inf)
    return ids.gather(1, narrowed_top_ids(candidates, top_k) if block > 8 else top_ids(candidates, top_k))


def counts_of(values: torch.Tensor, temperature: float) -> torch.Tensor:
    """Returns the counts of the kept logits [R, k], which are in the order of their ids. A bad row gets -1."""
    values = values.double()
    top = values.argmax(dim=1, keepdim=True)  # the first of equals, which has the lowest id
    largest = values.gather(1, top)
    usable = largest.isfinite()
    # A tensor as divisor: CUDA turns division by a Python number into multiplication by its reciprocal.
    scaled = torch.where(usable, values - largest, 0) / values.new_full((1, 1), temperature)
    weights = (portable_exp(scaled) * WEIGHT_ONE).round().long()
    counts = weights * TOTAL // weights.sum(dim=1, keepdim=True)
    return counts.scatter_add(1, top, TOTAL - counts.sum(dim=1, keepdim=True)).masked_fill(~usable, -1)


def select(logits: torch.Tensor, top_k: int, temperature: float) -> tuple[torch.Tensor, ...]:
    """Returns ids and counts [R, top_k] and the argmax [R] of bfloat16 logits [R, V]."""
    ids = narrowed_top_ids(logits, top_k)
    values = logits.gather(1, ids)
    return ids, counts_of(values, temperature), top_ranked(ids, values)


def top_ranked(ids: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns the id with the largest value. Of equal values, the lowest id wins."""
    return ids.gather(-1, values.argmax(dim=-1, keepdim=True)).squeeze(-1)
