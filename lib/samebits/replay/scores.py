"""The figures of each anchor. Sums are of integers, so neither the device nor the batch changes a bit."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from samebits.replay.exponential import portable_exp
from samebits.replay.records import SequenceData
from samebits.replay.reference import TOTAL

ARMS = ("sampled", "greedy")
METRICS = (
    "sampled.survival", "greedy.survival", "sampled.overlap_low", "sampled.overlap_high",
    "greedy.overlap_low", "greedy.overlap_high", "argmax_probability_low", "argmax_probability_high",
)  # fmt: skip
ONE = 1 << 36  # a figure is a multiple of 1 / ONE
FINE = 1 << 56  # and the target's probabilities of 1 / FINE
# Storing log p as float32 moves a sum of p by at most its entropy times 2^-24, and the entropy of 1,024 ids is below 7.
WIDENING = FINE >> 20


@dataclass(frozen=True)
class Selection:
    """A drafter's q at [anchors, depth]."""

    ids: torch.Tensor  # int64 [B, depth, k], ascending
    counts: torch.Tensor  # int64 [B, depth, k]
    argmax: torch.Tensor  # int64 [B, depth]


@dataclass(frozen=True)
class TargetRows:
    """The target's side of some generated tokens, on the device that scores."""

    tokens: torch.Tensor  # int64 [G]
    probabilities: torch.Tensor  # float64 [G], of those tokens
    top_ids: torch.Tensor  # int64 [G, K]
    top_masses: torch.Tensor  # int64 [G, K], in units of 1 / FINE
    residuals: torch.Tensor  # int64 [G], likewise

    @classmethod
    def of(cls, data: SequenceData, device: torch.device | str) -> TargetRows:
        top_masses = (portable_exp(data.top_logprobs.to(device).double()) * FINE).long()
        tokens = data.tokens[len(data.tokens) - len(data.logprobs) :].to(device).long()
        residuals = (data.residuals.to(device).double() * FINE).long()
        return cls(
            tokens,
            portable_exp(data.logprobs.to(device).double()),
            data.top_ids.to(device).long(),
            top_masses,
            residuals,
        )


def score(selection: Selection, target: TargetRows, rows: torch.Tensor) -> torch.Tensor:
    """rows [B, depth], the generated tokens that the drafts predict -> [B, depth, METRICS] in units of 1 / ONE."""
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
