"""The aggregates of a replay. None of them holds a token or any text of the capture."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.jobs.replay.figures import ARMS, METRICS, ONE
from samebits.jobs.replay.intervals import estimates
from samebits.jobs.replay.population import CONTEXTS
from samebits.jobs.replay.scoring import RequestScore


def q_digest(scores: Sequence[RequestScore]) -> str:
    return hashlib.sha256(b"".join(score.q_digest for score in scores)).hexdigest()


def summarize(scores: Sequence[RequestScore], cluster_of: dict[int, int]) -> dict[str, Any]:
    """Returns the receipt's `scores`. There must be at least one score, and they must be in the frozen order."""
    cells = [(score.request, context, sums) for score in scores for context, sums in score.sums.items()]
    sums = np.stack([cell for _, _, cell in cells]) / ONE
    anchors = np.array([np.count_nonzero(request.contexts == context) for request, context, _ in cells])
    clusters = np.array([cluster_of[request.info.id] for request, _, _ in cells])
    survival = sums[:, :, : len(ARMS)]

    def group(chosen: np.ndarray) -> dict[str, Any]:
        accepted = estimates(survival[chosen].sum(axis=1), anchors[chosen], clusters[chosen])
        sizes = {"anchors": int(anchors[chosen].sum()), "clusters": len(np.unique(clusters[chosen]))}
        return sizes | dict(zip(ARMS, accepted, strict=True))

    def groups(labels: list[Any], name: Callable[[Any], str]) -> dict[str, Any]:
        return {name(label): group(np.array(labels) == label) for label in sorted(set(labels))}

    def at(position: int) -> dict[str, Any]:
        bounds = (sums[:, position, len(ARMS) :].sum(axis=0) / anchors.sum()).tolist()
        accepted = estimates(survival[:, position], anchors, clusters)
        return dict(zip(ARMS + METRICS[len(ARMS) :], accepted + bounds, strict=True))

    return {
        "overall": group(np.ones(len(cells), bool)),
        "free_running": _free_running(scores, cluster_of),
        "by_position": [at(position) for position in range(sums.shape[1])],
        "by_family": groups([request.info.family for request, _, _ in cells], str),
        "by_context": groups([context for _, context, _ in cells], CONTEXTS.__getitem__),
        "by_request": [
            {"sequence": score.request.info.id, "anchors": len(score.request.anchors)}
            | {arm: total / len(score.request.anchors) for arm, total in zip(ARMS, score.accepted, strict=True)}
            for score in scores
        ],
    }


def _free_running(scores: Sequence[RequestScore], cluster_of: dict[int, int]) -> dict[str, Any] | None:
    if not scores[0].chained:
        return None
    chained = np.array([score.chained for score in scores])
    clusters = np.array([cluster_of[score.request.info.id] for score in scores])
    return {arm: estimates(chained[:, at, :1], chained[:, at, 1], clusters)[0] for at, arm in enumerate(ARMS)}
