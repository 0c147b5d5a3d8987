"""What an engine would see: rounds that follow one another, each starting where the last was rejected."""

from __future__ import annotations

import numpy as np


def free_running(survival: np.ndarray) -> tuple[float, float]:
    """Returns the expected accepted drafts and rounds of one sequence, from its survival [anchors, depth] at stride 1.

    A round at anchor P that accepts a drafts emits a + 1 tokens, so the next is at P + a + 1.
    """
    anchors, depth = survival.shape
    stops = -np.diff(survival, axis=1, prepend=1.0, append=0.0)  # the chance of accepting exactly 0..depth drafts
    visits, accepted, rounds = [1.0] + [0.0] * (anchors + depth), 0.0, 0.0
    for anchor, chances in enumerate(stops.tolist()):
        rounds += visits[anchor]
        for count, chance in enumerate(chances):
            visits[anchor + count + 1] += visits[anchor] * chance
            accepted += visits[anchor] * chance * count
    return accepted, rounds
