"""The figures of each anchor. Sums are of integers, so neither the device nor the batch changes a bit."""

from __future__ import annotations

import torch

from samebits.inference.draft.reference import TOTAL
from samebits.jobs.replay.figures import FINE, ONE, WIDENING, Selection, TargetRows

_MOST_PAIRS = 1 << 13  # of a kept id and a stored one, for the kernel


def score(selection: Selection, target: TargetRows, rows: torch.Tensor) -> torch.Tensor:
    """Returns [B, depth, METRICS] in units of 1 / ONE. `rows` [B, depth] are the target's rows for the drafts."""
    if rows.is_cuda and max(32, selection.ids.shape[2]) * max(32, target.top_ids.shape[1]) <= _MOST_PAIRS:
        from samebits.jobs.replay import score_kernel

        return score_kernel.score(selection, target, rows)
    return reference_score(selection, target, rows)


def reference_score(selection: Selection, target: TargetRows, rows: torch.Tensor) -> torch.Tensor:
    """Does what `score` does, in plain torch. It is the CPU's path, and the Triton kernel's reference."""
    token, probability, top_ids, masses, residual = (part[rows] for part in vars(target).values())
    places = torch.searchsorted(selection.ids, top_ids).clamp_(max=selection.ids.shape[-1] - 1)
    q_inside = selection.counts.gather(-1, places) * (selection.ids.gather(-1, places) == top_ids) * (FINE // TOTAL)
    overlap = q_inside.minimum(masses).sum(dim=-1)
    is_argmax = top_ids == selection.argmax[..., None]
    of_argmax, unknown = (masses * is_argmax).sum(dim=-1), residual * ~is_argmax.any(dim=-1)
    at_most = [overlap + residual.minimum(FINE - q_inside.sum(dim=-1)), of_argmax + unknown]
    at_most.append(of_argmax + unknown.minimum(masses.amin(dim=-1)))
    lows = torch.stack([overlap, of_argmax, of_argmax], dim=-1) - WIDENING
    highs = torch.stack(at_most, dim=-1) + WIDENING
    bounds = torch.stack([lows, highs], dim=-1).flatten(-2).clamp_(0, FINE) // (FINE // ONE)

    q_of_token = (selection.counts * (selection.ids == token[..., None])).sum(dim=-1).double() * (1 / TOTAL)
    survival = torch.stack([(q_of_token / probability).clamp_(max=1), selection.argmax == token], dim=-1)
    for position in range(1, rows.shape[1]):  # not cumprod, whose order of multiplication is the device's choice
        survival[:, position] *= survival[:, position - 1]
    return torch.cat([(survival * ONE).round_().long(), bounds], dim=-1)
