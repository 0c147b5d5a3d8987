"""Takes a drafter through a population, one sequence at a time, and keeps only sums."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from samebits.jobs.capture.records import SequenceData
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay.chaining import free_running
from samebits.jobs.replay.drafters import Anchors, Drafter, DrafterFault
from samebits.jobs.replay.figures import ARMS, ONE, Selection, TargetRows
from samebits.jobs.replay.population import Request
from samebits.jobs.replay.scores import score


@dataclass(frozen=True)
class Policy:
    stride: int
    depth: int
    top_k: int
    temperature: float


@dataclass(frozen=True)
class RequestScore:
    request: Request
    sums: dict[int, np.ndarray]  # by context: int64 [depth, METRICS], in units of 1 / ONE
    q_digest: bytes
    chained: list[tuple[float, float]]  # at stride 1, each arm's expected accepted drafts and rounds

    @property
    def accepted(self) -> list[float]:
        """Returns the accepted drafts of each arm, summed over the anchors."""
        return (sum(self.sums.values())[:, : len(ARMS)].sum(axis=0) / ONE).tolist()  # type: ignore[index]


@dataclass(frozen=True)
class Scorer:
    drafter: Drafter
    policy: Policy
    device: str
    batch_size: int
    on_batch: Callable[[int], None] = lambda anchors: None

    def scores(self, capture: Capture, requests: Sequence[Request]) -> Iterator[RequestScore]:
        """Yields the requests' scores in the order of the shards, which need not be the frozen one."""
        by_id = {request.info.id: request for request in requests}
        for info, data in capture.read(set(by_id)):
            try:
                yield self._score(by_id[info.id], data)
            except DrafterFault as fault:
                raise DrafterFault(f"in sequence {info.id}, {fault}") from fault.__cause__

    @torch.no_grad()
    def select(self, request: Request, data: SequenceData, start: int, size: int) -> Selection:
        """Returns the drafter's q for up to `size` of the request's anchors, from number `start` on."""
        positions = torch.tensor(request.anchors[start : start + size], device=self.device)
        rounds = request.first_round + start + torch.arange(len(positions), device=self.device)
        policy = self.policy.depth, self.policy.top_k, self.policy.temperature
        return self.drafter.select(Anchors(request.info.id, positions, rounds, *policy, request.info, data))

    def _score(self, request: Request, data: SequenceData) -> RequestScore:
        policy, target, digest, batches = self.policy, TargetRows.of(data, self.device), hashlib.sha256(), []
        predicted = torch.arange(policy.depth, device=self.device) + 2 - request.info.gen_start
        all_rows = torch.tensor(request.anchors, device=self.device)[:, None] + predicted
        for number, rows in enumerate(all_rows.split(self.batch_size)):
            selection = self.select(request, data, number * self.batch_size, self.batch_size)
            figures = score(selection, target, rows)
            emitted = torch.cat([selection.ids, selection.counts], dim=-1).int().cpu().numpy()
            if (emitted[..., -1] < 0).any():
                raise DrafterFault("the drafter's logits hold NaN or +inf, or only -inf")
            digest.update(emitted.data)
            batches.append(figures.cpu().numpy())
            self.on_batch(len(rows))

        figures_of, contexts = np.concatenate(batches), request.contexts
        sums = {int(context): figures_of[contexts == context].sum(axis=0) for context in np.unique(contexts)}
        chained = [free_running(figures_of[:, :, arm] / ONE) for arm in range(len(ARMS)) if policy.stride == 1]
        return RequestScore(request, sums, digest.digest(), chained)
