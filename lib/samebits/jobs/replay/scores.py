"""The figures of each anchor. Sums are of integers, so neither the device nor the batch changes a bit."""

from __future__ import annotations

import torch

from samebits.inference.draft.reference import TOTAL
from samebits.jobs.replay.figures import FINE, ONE, WIDENING, Selection, TargetRows

_MOST_PAIRS = 1 << 13  # of a kept id and a stored one, for the kernel


def score(selection: Selection, target: TargetRows, rows: torch.Tensor) -> torch.Tensor:
    """rows [B, depth], the generated tokens that the drafts predict -> [B, depth, METRICS] in units of 1 / ONE."""
    if rows.is_cuda and max(32, selection.ids.shape[2]) * max(32, target.top_ids.shape[1]) <= _MOST_PAIRS:
        from samebits.jobs.replay import score_kernel

        return score_kernel.score(selection, target, rows)
    return reference_score(selection, target, rows)


def reference_score(selection: Selection, target: TargetRows, rows: torch.Tensor) -> torch.Tensor:
    """In plain torch: the CPU path, and the oracle of the Triton kernel."""
    top_ids, masses, residual, token = (
        target.top_ids[rows],
        target.top_masses[rows],
        target.residuals[rows],
        target.tokens[rows],
    )
    places = torch.searchsorted(selection.ids, top_ids).clamp_(max=selection.ids.shape[-1] - 1)
    q_inside = selection.counts.gather(-1, places) * (selection.ids.gather(-1, places) == top_ids) * (FINE // TOTAL)
    overlap = q_inside.minimum(masses).sum(dim=-1)
    is_argmax = top_ids == selection.argmax[..., None]
    of_argmax, unknown = (masses * is_argmax).sum(dim=-1), residual * ~is_argmax.any(dim=-1)
    at_most = [overlap + residual.minimum(FINE - q_inside.sum(dim=-1)), of_argmax + unknown]
    at_most.append(of_argmax + unknown.minimum(masses.amin(dim=-1)))
    lows, highs = (
        torch.stack([overlap, of_argmax, of_argmax], dim=-1) - WIDENING,
        torch.stack(at_most, dim=-1) + WIDENING,
    )
    bounds = torch.stack([lows, highs], dim=-1).flatten(-2).clamp_(0, FINE) // (FINE // ONE)

    q_of_token = (selection.counts * (selection.ids == token[..., None])).sum(dim=-1).double() * (1 / TOTAL)
    survival = torch.stack([(q_of_token / target.probabilities[rows]).clamp_(max=1), selection.argmax == token], dim=-1)
    for position in range(1, rows.shape[1]):  # not cumprod, whose order of multiplication is the device's choice
        survival[:, position] *= survival[:, position - 1]
    return torch.cat([(survival * ONE).round_().long(), bounds], dim=-1)
