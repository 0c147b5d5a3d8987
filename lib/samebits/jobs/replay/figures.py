"""What goes into scoring, and the figures that come out."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from samebits.inference.draft.exponential import portable_exp
from samebits.jobs.capture.records import SequenceData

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
        tokens = data.tokens[len(data.tokens) - len(data.logprobs) :].to(device).long()
        of_tokens, of_top = (portable_exp(part.to(device).double()) for part in (data.logprobs, data.top_logprobs))
        residuals = (data.residuals.to(device).double() * FINE).long()
        return cls(tokens, of_tokens, data.top_ids.to(device).long(), (of_top * FINE).long(), residuals)
