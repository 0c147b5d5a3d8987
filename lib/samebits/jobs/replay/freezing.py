"""A frozen replay, and how a later one is held against it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from samebits.core.errors import InputError
from samebits.core.files.documents import Count, Digest, Number, parse, read_document, validated
from samebits.jobs.replay.figures import ARMS
from samebits.jobs.replay.intervals import estimates
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.scoring import RequestScore

_Accepted = Annotated[Number, Field(ge=0, le=64)]  # drafts per anchor, so no more than the greatest --depth


@dataclass(frozen=True, kw_only=True)
class FrozenPopulation:
    digest: Digest
    anchors: Count
    sequences: Count
    too_short: Count
    rounds_per_group: dict[str, Count]

    @classmethod
    def of(cls, population: Population) -> FrozenPopulation:
        return cls(
            digest=population.digest, anchors=population.anchors, sequences=len(population.requests),
            too_short=population.too_short, rounds_per_group=population.rounds_per_group,
        )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Identities:
    capture: Digest
    split: str | None
    drafter: dict[str, str]
    policy: dict[str, Count | Number]


@dataclass(frozen=True, kw_only=True)
class FrozenRequest:
    sequence: Count
    anchors: Count
    sampled: _Accepted
    greedy: _Accepted


@dataclass(frozen=True, kw_only=True)
class Frozen:
    schema: Literal["samebits.replay/1"] = "samebits.replay/1"
    population: FrozenPopulation
    identities: Identities
    q_digest: Digest
    scores: dict[str, Any]

    @property
    def requests(self) -> tuple[FrozenRequest, ...]:
        return validated(tuple[FrozenRequest, ...], self.scores.get("by_request"), "the frozen run's by_request")


def read_frozen(path: Path) -> Frozen:
    frozen = parse(Frozen, read_document(path), path)
    requests, population = frozen.requests, frozen.population
    if (len(requests), sum(request.anchors for request in requests)) != (population.sequences, population.anchors):
        raise InputError(f"{path} contradicts itself: its requests do not add up to its population")
    return frozen


def population_changes(frozen: FrozenPopulation, now: FrozenPopulation) -> list[str]:
    def sizes(population: FrozenPopulation) -> dict[str, int]:
        rounds = {f"rounds in {group}": count for group, count in population.rounds_per_group.items()}
        return {"anchors": population.anchors, "sequences": population.sequences} | rounds

    changes = list(_changes(sizes(frozen), sizes(now), 0))
    if not changes and frozen.digest != now.digest:
        changes = ["there are as many anchors, but their tokens, positions, depth or order differ"]
    return changes


def identity_changes(frozen: Identities, now: Identities) -> list[str]:
    def flat(identities: Identities) -> dict[str, Any]:
        drafter = {f"drafter's {key}": value for key, value in identities.drafter.items()}
        return {"capture": identities.capture, "split": identities.split or "all"} | drafter | identities.policy

    return list(_changes(flat(frozen), flat(now), "none"))


def _changes(before: dict[str, Any], after: dict[str, Any], absent: object) -> Iterator[str]:
    def short(value: object) -> object:
        return value[:12] if isinstance(value, str) and len(value) == 64 else value

    for key in before | after:
        if (old := before.get(key, absent)) != (new := after.get(key, absent)):
            yield f"{key}: {short(old)} -> {short(new)}"


def paired_sums(frozen: Frozen, scores: Sequence[RequestScore], cluster_of: dict[int, int]) -> tuple[np.ndarray, ...]:
    """Returns each request's accepted drafts [n, ARMS] when frozen and now, then its anchors and its cluster."""
    anchors = np.array([[len(score.request.anchors)] for score in scores])
    before = np.array([[getattr(request, arm) for arm in ARMS] for request in frozen.requests])
    now = np.array([score.accepted for score in scores]) / anchors  # rounded as the frozen means were
    clusters = np.array([cluster_of[score.request.info.id] for score in scores])
    return before * anchors, now * anchors, anchors[:, 0], clusters


def paired_difference(frozen: Frozen, scores: Sequence[RequestScore], cluster_of: dict[int, int]) -> dict[str, Any]:
    """Returns, for each arm, how many more drafts per anchor are accepted now. The populations must be the same."""
    before, now, anchors, clusters = paired_sums(frozen, scores, cluster_of)
    return dict(zip(ARMS, estimates(now - before, anchors, clusters), strict=True))
