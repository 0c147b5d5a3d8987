"""Sums up the benchmarks: each topic beside each of its peers."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from samebits.core.verdict import Outcome, Status


def speed_summary(outcomes: Iterable[Outcome]) -> list[dict[str, Any]]:
    """Returns the speedups, each a peer's time over samebits' time in this run. Wrong results are left out."""
    speedups: dict[tuple[str, str], list[float]] = {}
    for outcome in outcomes:
        if outcome.status is Status.PASS and (speed := outcome.facts.get("speed")):
            for peer, seconds in speed["peer_seconds"].items():
                speedups.setdefault((speed["topic"], peer), []).append(seconds / speed["seconds"])
    return [
        {
            "topic": topic,
            "peer": peer,
            "cases": len(ratios),
            "speedup": round(geometric_mean(ratios), 3),
            "lowest": round(min(ratios), 3),
        }
        for (topic, peer), ratios in speedups.items()
    ]
