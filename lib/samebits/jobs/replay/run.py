"""One replay, from a capture and a drafter to a result."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from samebits.core.verdict import Outcome, Result, Status
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay import freezing
from samebits.jobs.replay.drafters import Drafter, DrafterFault
from samebits.jobs.replay.freezing import Frozen, FrozenPopulation, Identities
from samebits.jobs.replay.peeking import PeekSearch
from samebits.jobs.replay.population import Population, clusters_of
from samebits.jobs.replay.regression import ALLOWED_DROP, judge_acceptance
from samebits.jobs.replay.scoring import Policy, Scorer
from samebits.jobs.replay.summary import q_digest, summarize

INTACT, EMITS = "the capture is intact", "the drafter emits distributions"


@dataclass(frozen=True)
class Replay:
    capture: Capture
    population: Population
    split: str | None
    policy: Policy
    drafter: Drafter

    def run(
        self,
        result: Result,
        device: str,
        batch_size: int,
        *,
        limit: int | None = None,
        against: Frozen | None = None,
        allowed_drop: float = ALLOWED_DROP,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Frozen | None:
        """Fills in `result`, and returns what --freeze records, if the whole population was scored.

        It raises DamagedData if any file of the capture is damaged, whichever sequences it scores.
        """

        def judge(name: str, problem: str = "") -> None:
            result.outcomes.append(Outcome("replay", name, Status.FAIL if problem else Status.PASS, problem))

        population = FrozenPopulation.of(self.population)
        identities = Identities(
            capture=self.capture.digest, split=self.split, drafter=self.drafter.identity, policy=asdict(self.policy)
        )
        facts: dict[str, Any] = {"population": asdict(population), "identities": asdict(identities)}
        result.facts["replay"] = facts
        differences = freezing.population_changes(against.population, population) if against else []
        if against:
            facts["against"] = {"changed": (changed := freezing.identity_changes(against.identities, identities))}
            judge("the population is the frozen one", "\n".join(differences + changed) if differences else "")
        self.capture.verify_files()
        if not population.anchors:
            result.gaps.append(
                f"no anchors: all {population.too_short} sequences are too short for depth {self.policy.depth}"
            )
            return None
        total, facts["anchors_scored"] = min(limit or population.anchors, population.anchors), 0
        if limit is not None:
            result.gaps.append(f"--limit allowed {total:,} of {population.anchors:,} anchors")

        def on_batch(anchors: int) -> None:
            facts["anchors_scored"] += anchors
            progress(facts["anchors_scored"], total)

        scorer = Scorer(self.drafter, self.policy, device, batch_size, on_batch)
        scored = replace(self.population, requests=tuple(self.population.first(total)))
        on_batch(0)
        try:
            scores = list(scorer.scores(self.capture, scored.requests))
        except DrafterFault as fault:
            if fault.__cause__:
                traceback.print_exception(fault.__cause__)
            judge(EMITS, str(fault))
            return None
        judge(INTACT)
        judge(EMITS)

        scores.sort(key=lambda score: score.request.first_round)
        # From all the sequences: one that is too short, or in another split, still links others.
        cluster_of = clusters_of(self.capture.sequences)
        facts |= {"q_digest": q_digest(scores), "scores": summarize(scores, cluster_of)}
        result.outcomes[-1].facts["digest"] = facts["q_digest"]
        search = PeekSearch(self.capture, scored, scorer, lambda: on_batch(0))
        result.outcomes.append(search.outcome(facts["scores"]["by_position"][0]))
        if limit is not None:
            return None
        if against and not differences:
            facts["against"]["same_q"] = against.q_digest == facts["q_digest"]
            facts["against"]["difference"] = freezing.paired_difference(against, scores, cluster_of)
            result.outcomes += judge_acceptance(against, scores, cluster_of, allowed_drop)
        return Frozen(population=population, identities=identities, q_digest=facts["q_digest"], scores=facts["scores"])
