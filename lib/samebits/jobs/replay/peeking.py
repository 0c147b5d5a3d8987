"""Finds a drafter that reads later tokens, by changing those and watching its q."""

from __future__ import annotations

import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from samebits.core.verdict import Outcome, Status
from samebits.inference.draft.reference import TOTAL
from samebits.jobs.capture.records import SequenceData
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay.drafters import DrafterFault
from samebits.jobs.replay.figures import ARMS
from samebits.jobs.replay.population import Population, Request
from samebits.jobs.replay.scoring import Scorer

_NAME = "the drafter reads no later token"
_MORE_DRAFTS = (64, 256)  # probed only while a change of q is unexplained
# In standard deviations. By Hoeffding's bound, chance gives 5 less than once in 250,000 times.
_SURE_GAIN, _DOUBTFUL_GAIN, _NO_GAIN = 5, 3, 1.5
_MORE_THAN_ROUNDING = 0.2  # of q's mass, on average
_BIAS_OF_ANCHORS = 0.1  # they lie only where a sequence did not end, which a drafter may rightly expect

_Q = dict[int, float]  # by token


@dataclass(frozen=True)
class _Probe:
    request: Request
    anchor: int  # its place among the request's anchors
    draft: int

    @property
    def predicted(self) -> int:
        """Returns the position of the first token that this draft may not read."""
        return self.request.anchors[self.anchor] + 2 + self.draft


@dataclass(frozen=True)
class PeekSearch:
    """It calls the drafter out of order and on changed tokens, so run it after the scoring."""

    capture: Capture
    population: Population
    scorer: Scorer
    on_call: Callable[[], None]

    def outcome(self, first_position: dict[str, Any]) -> Outcome:
        """`first_position` holds the scores of the first drafts."""
        try:
            status, message = self._search()
        except DrafterFault as fault:
            traceback.print_exception(fault.__cause__ or fault)
            status, message = (
                Status.NOT_RUN,
                f"when it was asked again about some anchors, with later tokens changed, {fault}",
            )
        if status is Status.PASS and (message := _too_good(first_position, self.population.anchors)):
            status = Status.NOT_RUN
        return Outcome("replay", _NAME, status, message)

    def _search(self) -> tuple[Status, str]:
        """A q that changes is no proof: a sound drafter may be random, or round differently beside other tokens."""
        for count in (self.scorer.drafter.drafts_to_probe(self.population.depth), *_MORE_DRAFTS):
            probes = self._spread(count)
            seen, hidden = self._ask(probes, hide=False), self._ask(probes, hide=True)
            if seen == hidden:
                return Status.PASS, ""
            gains = np.array(
                [q.get(true, 0) - other.get(true, 0) for (true, q), (_, other) in zip(seen, hidden, strict=True)]
            )
            sureness, moved = gains.sum() / (np.linalg.norm(gains) or 1), _moved(seen, hidden)
            evidence = (
                f"when later tokens and taps were changed for {len(probes)} drafts, {moved:.1%} of q moved,"
                f" and the true token lost {gains.mean():.3f} of probability on average"
            )
            if count not in _MORE_DRAFTS:
                continue
            if sureness > _SURE_GAIN or (
                moved > _MORE_THAN_ROUNDING and _moved(seen, self._ask(probes, hide=False)) < moved / 10
            ):
                return Status.FAIL, f"{evidence}: draft i may read tokens up to P + 1 + i, and taps up to P"
            if sureness < _NO_GAIN or len(probes) < count:
                break
        return (
            (Status.NOT_RUN, f"too few anchors to tell: {evidence}") if sureness > _DOUBTFUL_GAIN else (Status.PASS, "")
        )

    def _spread(self, count: int) -> list[_Probe]:
        """Returns up to `count` drafts, spread evenly over the anchors, with each position among them in turn."""
        requests, anchors, depth = self.population.requests, self.population.anchors, self.population.depth
        count, firsts = min(count, anchors * depth), [request.first_round for request in requests]
        rounds = [(2 * number + 1) * anchors // (2 * count) for number in range(count)]
        owners = [requests[place - 1] for place in np.searchsorted(firsts, rounds, side="right")]
        return [_Probe(owners[n], rounds[n] - owners[n].first_round, n % depth) for n in range(count)]

    def _ask(self, probes: list[_Probe], *, hide: bool) -> list[tuple[int, _Q]]:
        """Returns each draft's true token and its q, in an order that depends on the probes alone."""
        by_sequence, answers = defaultdict(list), []
        # The latest first, so that a drafter which caches a sequence never holds a changed token that a draft may read.
        for probe in sorted(probes, key=lambda probe: -probe.predicted):
            by_sequence[probe.request.info.id].append(probe)
        for info, data in self.capture.read(set(by_sequence)):
            for probe in by_sequence[info.id]:
                # With the next anchor, whose tokens and taps are there to be misread.
                size, shown = min(2, self.scorer.batch_size), _with_future_changed(data, probe) if hide else data
                selection = self.scorer.select(probe.request, shown, probe.anchor, size)
                ids, counts = (part[0, probe.draft].tolist() for part in (selection.ids, selection.counts))
                answers.append(
                    (int(data.tokens[probe.predicted]), {i: n / TOTAL for i, n in zip(ids, counts, strict=True)})
                )
                self.on_call()
        return answers


def _too_good(figures: dict[str, Any], anchors: int) -> str:
    """Returns a complaint if acceptance is surely above the overlap of p and q, which is its expected value.

    That shows knowledge of the answers which no probe reaches, as in a cache that is never refreshed.
    """
    for arm in ARMS:
        accepted, most = figures[arm]["mean"], figures[f"{arm}.overlap_high"]
        if accepted > most + _BIAS_OF_ANCHORS + _SURE_GAIN / (2 * anchors**0.5):
            return (
                f"{accepted:.1%} of its first {arm} drafts were accepted, and the bounds allow {most:.1%}:"
                " it knows the capture's tokens, perhaps from a cache or from its training"
            )
    return ""


def _with_future_changed(data: SequenceData, probe: _Probe) -> SequenceData:
    """Gives each later token a neighbouring id, and each later tap the value of the anchor's own."""
    earlier, later = data.tokens.tensor_split([probe.predicted])
    changed = replace(data, tokens=torch.cat([earlier, (later - 1).abs()]))
    if data.taps is None or data.tap_positions is None:
        return changed
    last = probe.request.anchors[probe.anchor] - int(data.tap_positions[0])
    return replace(changed, taps=data.taps[torch.arange(len(data.taps)).clamp(max=last)])


def _moved(answers: list[tuple[int, _Q]], others: list[tuple[int, _Q]]) -> float:
    """Returns the mean total variation distance between their q."""
    pairs = zip(answers, others, strict=True)
    return sum(1 - sum(min(q[token], other.get(token, 0)) for token in q) for (_, q), (_, other) in pairs) / len(
        answers
    )
