"""The anchors that a replay scores. Which ones they are never depends on tokens or scores."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.core.errors import InputError
from samebits.jobs.capture.records import SequenceInfo

CONTEXT_LIMITS = (8_000, 16_000, 32_000)
CONTEXTS = (*(f"below {limit:,}" for limit in CONTEXT_LIMITS), f"{CONTEXT_LIMITS[-1]:,} and beyond")


@dataclass(frozen=True)
class Request:
    """One sequence's share of the population."""

    info: SequenceInfo
    anchors: Sequence[int]  # their positions, rising
    first_round: int

    @property
    def contexts(self) -> np.ndarray:
        """Returns each anchor's place in CONTEXTS, by the P + 2 tokens that the drafter has seen."""
        return np.searchsorted(CONTEXT_LIMITS, np.asarray(self.anchors) + 2, side="right")


@dataclass(frozen=True)
class Population:
    requests: tuple[Request, ...]  # in the frozen order
    depth: int
    too_short: int  # sequences with no room for an anchor

    @classmethod
    def of(cls, sequences: Sequence[SequenceInfo], split: str | None, stride: int, depth: int) -> Population:
        chosen = [info for info in sequences if split in (None, info.split)]
        if sequences and not chosen:
            known = ", ".join(sorted({info.split for info in sequences}))
            raise InputError(f"the capture has no split {split!r}; it has {known}")
        requests, rounds = [], 0
        for info in chosen:
            if anchors := range(info.gen_start - 1, info.length - depth - 1, stride):
                requests.append(Request(info, anchors, rounds))
                rounds += len(anchors)
        return cls(tuple(requests), depth, len(chosen) - len(requests))

    @property
    def anchors(self) -> int:
        return sum(len(request.anchors) for request in self.requests)

    def first(self, limit: int) -> Iterator[Request]:
        for request in self.requests:
            if request.first_round < limit:
                yield Request(request.info, request.anchors[: limit - request.first_round], request.first_round)

    @property
    def digest(self) -> str:
        """Returns a digest of the anchors in order: of each one's tokens, its position and the depth."""
        digest = hashlib.sha256()
        for one in self.requests:
            digest.update("".join(f"{one.info.tokens_sha256} {at} {self.depth}\n" for at in one.anchors).encode())
        return digest.hexdigest()

    @property
    def rounds_per_group(self) -> dict[str, int]:
        rounds: Counter[str] = Counter()
        for request in self.requests:
            rounds[f"family {request.info.family}"] += len(request.anchors)
            for context, count in zip(*np.unique(request.contexts, return_counts=True), strict=True):
                rounds[f"context {CONTEXTS[context]}"] += int(count)
        return dict(sorted(rounds.items()))


def clusters_of(infos: Sequence[SequenceInfo]) -> dict[int, int]:
    """Returns each sequence's cluster, by id. Sequences that share a source, even through others, are in one."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first_with: dict[str, int] = {}
    links = [
        (number, first_with.setdefault(source, number)) for number, info in enumerate(infos) for source in info.sources
    ]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(infos), len(infos)))
    return dict(zip((info.id for info in infos), connected_components(graph, directed=False)[1].tolist(), strict=True))
