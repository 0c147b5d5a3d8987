"""Judges whether acceptance has fallen since a frozen run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from samebits.core.verdict import Outcome, Status
from samebits.jobs.replay.figures import ARMS
from samebits.jobs.replay.freezing import Frozen, paired_sums
from samebits.jobs.replay.scoring import RequestScore

ALLOWED_DROP = 5.0  # percent


def judge_acceptance(
    frozen: Frozen, scores: Sequence[RequestScore], cluster_of: dict[int, int], allowed_drop: float
) -> Iterator[Outcome]:
    """Yields an outcome for each arm: a pass if it is surely within the allowed drop, and a failure if surely not."""
    before, now, anchors, clusters = paired_sums(frozen, scores, cluster_of)
    least = 1 - allowed_drop / 100
    for arm, old, new in zip(ARMS, before.T, now.T, strict=True):
        outcome = Outcome("replay", f"{arm} acceptance has not fallen", Status.PASS)
        if old.any() and not np.array_equal(old, new):
            ratio, low, high = ratio_interval(new, old, clusters)
            interval = f"{low - 1:+.1%} to {high - 1:+.1%}" if high < math.inf else "one cluster gives no interval"
            means = f"{old.sum() / anchors.sum():.3f} to {new.sum() / anchors.sum():.3f}"
            outcome.message = f"it went from {means}, by {ratio - 1:+.1%} ({interval})"
            if high < least:
                outcome.status = Status.FAIL
                outcome.message += f", and --allow-drop is {allowed_drop:g}%"
            elif low < least:
                outcome.status = Status.NOT_RUN
                outcome.message += (
                    f", so a drop of more than {allowed_drop:g}% is neither shown nor ruled out:"
                    " that takes a smaller --stride, or prompts from more sources"
                )
        yield outcome


def ratio_interval(new: np.ndarray, old: np.ndarray, clusters: np.ndarray) -> tuple[float, float, float]:
    """Returns the ratio of the two sums, and the ends of its 95% interval.

    The interval is Student's, over whole clusters. A bootstrap of a few clusters would be far too sure of itself.
    """
    from scipy.special import stdtrit

    ratio, (names, member) = float(new.sum() / old.sum()), np.unique(clusters, return_inverse=True)
    if len(names) < 2:
        return ratio, 0.0, math.inf
    residuals = np.bincount(member, new - ratio * old)
    doubt = float(stdtrit(len(names) - 1, 0.975) * residuals.std(ddof=1) * math.sqrt(len(names)) / old.sum())
    return ratio, max(0.0, ratio - doubt), ratio + doubt
