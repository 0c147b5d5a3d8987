"""What makes a router's choice and its weights right, and how the receipt describes them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from samebits.contracts._rounding import TINY
from samebits.core.bits.elements import dtype_name
from samebits.harness.answers import Answer
from samebits.harness.answers.base import Objections, specified
from samebits.harness.answers.exact import rounded_once
from samebits.harness.findings import Findings
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case
from samebits.harness.values import Snapshot

Tensor = torch.Tensor
_EPSILON = 1e-20  # DeepSeek's models add it to the sum of the scores


@dataclass(frozen=True)
class Routed(Answer):
    """Each token has top_k of the best experts, all different, and weighted by their share of the scores."""

    groups: tuple[int, int] | None

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        (logits, bias, top_k), outputs = case.inputs, [one.cpu() for one in specified(actual, case, rig).values()]
        if (
            [one.shape for one in outputs] != [(len(logits), top_k)] * 2
            or outputs[0].dtype not in (torch.int32, torch.int64)
            or outputs[1].dtype not in (torch.float32, logits.dtype)
        ):
            given = ", ".join(f"{dtype_name(one.dtype)} {list(one.shape)}" for one in outputs)
            wanted = f"int32 or int64 ids, then weights in float32 or the logits' dtype, each {[len(logits), top_k]}"
            return [f"it should give {wanted}, and gives {given}"]
        choice = _Choice(logits, bias, self.groups, outputs[0].long(), outputs[1])
        for token, complaint in choice.complaints():
            return [f"token {token} {complaint}", f"its experts are {choice.ids[token].tolist()}"]
        choice.describe(rig.findings)
        return []


class _Choice:
    """A batch's ids and weights, beside the float64 scores and how far float32's may be from them."""

    def __init__(
        self, logits: Tensor, bias: Tensor | None, groups: tuple[int, int] | None, ids: Tensor, weights: Tensor
    ) -> None:
        self.logits, self.bias, self.groups, self.ids, self.weights = logits.double(), bias, groups, ids, weights
        self.scores = self.logits.softmax(dim=1) if bias is None else self.logits.sigmoid()
        # A fast exponential's error grows with its argument.
        size = self.logits.abs() + (self.logits.amax(dim=1, keepdim=True).abs() if bias is None else 0)
        self.hair = 2.0**-22 * (16 + size.clamp(max=1008))
        self.merit = self.scores if bias is None else self.scores + bias
        error = self.scores * self.hair + self.merit.abs() * 2.0**-23 + TINY
        self.low, self.high = self.merit - error, self.merit + error

    def complaints(self) -> Iterator[tuple[int, str]]:
        """Yields a token and what is wrong with it. Only the first counts: each step relies on those before it."""
        ids, experts = self.ids, self.logits.shape[1]
        for token, slot in _first((ids < 0) | (ids >= experts)):
            yield token, f"has expert {int(ids[token, slot])} in slot {slot}, and there are {experts} experts"
        times = torch.zeros_like(self.logits).scatter_add_(1, ids, torch.ones(ids.shape, dtype=torch.float64))
        for token, expert in _first(times > 1):
            yield token, f"has expert {expert} in more than one slot"
        self.taken = self.eligible = times > 0
        weakest, slots = self.high.gather(1, ids).min(dim=1, keepdim=True)
        better = ~self.taken & (self.low > weakest)
        if self.groups:
            yield from self._complaints_about_groups(better, *self.groups)
        else:
            self.eligible = torch.ones_like(better)
        for token, expert in _first(better & self.eligible):
            worse = self._about(token, int(ids[token, slots[token, 0]]))
            yield token, f"took {worse} in slot {int(slots[token])}, and passed over {self._about(token, expert)}"
        yield from self._complaints_about_weights()

    def _complaints_about_groups(self, better: Tensor, count: int, kept: int) -> Iterator[tuple[int, str]]:
        """Besides the groups that it took from, a token may have kept any that holds no better expert."""
        used, spoiled = (mask.unflatten(1, (count, -1)).any(dim=2) for mask in (self.taken, better))
        self.eligible = used.repeat_interleave(better.shape[1] // count, dim=1)
        for (token,) in _first(used.sum(dim=1) > kept):
            yield token, f"took experts from {int(used[token].sum())} groups, and may keep {kept}"
        low, high = (
            end.unflatten(1, (count, -1)).topk(1 if self.bias is None else 2).values.sum(dim=2)
            for end in (self.low, self.high)
        )
        surely_kept = used | (low > high.masked_fill(~used, torch.inf).amin(dim=1, keepdim=True)) & ~spoiled
        claim = high.masked_fill(spoiled, -torch.inf).masked_fill(surely_kept, torch.inf)
        is_kept = torch.zeros_like(used).scatter_(1, claim.topk(kept).indices, True)
        weakest = high.masked_fill(~is_kept, torch.inf).amin(dim=1, keepdim=True)
        for token, group in _first((~is_kept & (low > weakest)) | (is_kept & spoiled & ~used)):
            theirs = f"group {group}, whose score is {float(low[token, group]):.8g}"
            yield token, f"took nothing from {theirs}, so its groups or its experts are not the best"

    def _complaints_about_weights(self) -> Iterator[tuple[int, str]]:
        scores, hair = self.scores.gather(1, self.ids), self.hair.gather(1, self.ids)
        self.total = scores.sum(dim=1, keepdim=True)
        self.shares = scores / self.total
        # The sum has the scores' errors too.
        error = self.shares * (hair + (hair * self.shares).sum(dim=1, keepdim=True)) + TINY / self.total
        least = self.shares * self.total / (self.total + _EPSILON).clamp(min=_EPSILON)
        low, high = (rounded_once(end, self.weights.dtype) for end in (least - error, self.shares + error))
        is_right = (self.weights >= low) & (self.weights <= high) & (self.weights >= 0)
        for token, slot in _first(~is_right & (self.total >= TINY)):
            given, right = float(self.weights[token, slot]), float(self.shares[token, slot])
            expert, total = self._about(token, int(self.ids[token, slot])), float(self.weights[token].double().sum())
            yield token, f"gives {expert} a weight of {given:.8g}, not {right:.8g}; its weights add up to {total:.8g}"

    def _about(self, token: int, expert: int) -> str:
        bias = "" if self.bias is None else f", bias {float(self.bias[expert]):.8g}"
        logit, merit = float(self.logits[token, expert]), float(self.merit[token, expert])
        return f"expert {expert} (logit {logit:.8g}{bias}, score {merit:.8g})"

    def describe(self, findings: Findings) -> None:
        """Records what a right answer shows of the kernel's arithmetic."""
        findings.observed("weights", [dtype_name(self.weights.dtype)], "in the logits' dtype")
        self._describe_ties(findings)
        if self.ids.shape[1] > 1:
            is_falling = self.high.gather(1, self.ids)[:, :-1] >= self.low.gather(1, self.ids)[:, 1:]
            _observe(findings, "slots", "in no fixed order", {"best first": is_falling, "by id": self.ids.diff() > 0})
        weights, total = self.weights.double(), self.total[:, 0]
        sums = weights.sum(dim=1)
        tiny, gone = sums[(total > 1e-30) & (total < 1e-22)], sums[total < 2.0**-150]
        whole = "weights that add up to 1"
        _observe(findings, "scores below 1e-20", "mixed", {whole: tiny > 0.5, "weights that shrink": tiny <= 0.5})
        outcomes = {whole: (gone - 1).abs() < 0.01, "weights of zero": gone == 0, "NaN": gone.isnan()}
        _observe(findings, "scores that underflow", "other weights", outcomes)
        if self.bias is None and self.weights.dtype is not torch.float16:
            subnormal = weights[(self.shares > 2.0**-133) & (self.shares < TINY / 2) & (self.total > 0.5)]
            _observe(findings, "subnormal weights", "mixed", {"kept": subnormal > 0, "flushed": subnormal == 0})

    def _describe_ties(self, findings: Findings) -> None:
        last = self.ids.gather(1, self.merit.gather(1, self.ids).argmin(dim=1, keepdim=True))
        tied = self.eligible & (self.logits == self.logits.gather(1, last))
        tied &= self.bias is None or self.bias == self.bias[last]
        rows = (tied & ~self.taken).any(dim=1)
        tied, taken = tied[rows], self.taken[rows]
        lost_before = (tied & ~taken).cumsum(dim=1)
        rules = {"to the lowest id": lost_before == 0, "to the highest id": lost_before == lost_before[:, -1:]}
        _observe(findings, "ties", "by no fixed rule", {name: holds[tied & taken] for name, holds in rules.items()})


def _observe(findings: Findings, question: str, otherwise: str, evidence: dict[str, Tensor]) -> None:
    """Records the conventions that hold for every element, if there is any element to tell by."""
    if all(holds.numel() for holds in evidence.values()):
        findings.observed(question, [name for name, holds in evidence.items() if holds.all()], otherwise)


def _first(mask: Tensor) -> list[list[int]]:
    return mask.nonzero()[:1].tolist()
