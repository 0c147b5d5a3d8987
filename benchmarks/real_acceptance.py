"""Predicted acceptance on the frozen capture, beside real rejection sampling restarted at the same anchors.

The real side drafts and verifies with both models, and shares only the definition of q with the prediction.
"""

import argparse
import json

import numpy as np
import torch

from samebits import draft_distribution, draft_draw
from samebits.core import paths
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay.drafters import ModelDrafter
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.scoring import Policy, Scorer
from samebits.models.pretrained import Pretrained, load_pretrained

DEPTH, TOP_K = 5, 32


class Branches:
    """One model on one sequence, with a branch of drafts after each anchor that sees its own prefix and itself."""

    def __init__(self, model: Pretrained, tokens: torch.Tensor, anchors: torch.Tensor) -> None:
        self._model, self._places = model, anchors + 1
        seen = tokens[None, : int(self._places[-1]) + 1].long()
        output, self._cache = model.read(seen, None, self._places)
        self.logits, self._visible = output.logits[0], torch.arange(seen.shape[1]) <= self._places[:, None]

    def extend(self, drafts: torch.Tensor) -> None:
        self._places = self._places + 1
        self._visible = torch.cat([self._visible, torch.eye(len(drafts), dtype=torch.bool)], dim=1)
        mask = torch.where(self._visible, 0, -torch.inf)[None, None]
        options = {"attention_mask": mask, "position_ids": self._places[None]}
        output, self._cache = self._model.read(drafts[None], self._cache, 0, **options)
        self.logits = output.logits[0]


def really_accepted(target: Branches, drafter: Branches, rounds: torch.Tensor, temperature: float) -> int:
    generator, alive, accepted = torch.Generator().manual_seed(int(rounds[0])), torch.ones(len(rounds), dtype=bool), 0
    for position in range(DEPTH):
        ids, counts = draft_distribution(drafter.logits, TOP_K, temperature)
        drafts = draft_draw(ids, counts, 1, rounds, position)
        q = (counts * (ids == drafts[:, None])).sum(dim=1) / 2**24
        p = (target.logits.double() / temperature).softmax(dim=1).gather(1, drafts[:, None])[:, 0]
        alive &= torch.rand(len(rounds), generator=generator) * q < p
        accepted += int(alive.sum())
        for model in (target, drafter) if position + 1 < DEPTH else ():
            model.extend(drafts)
    return accepted


def compare(stride: int, every: int) -> dict[str, float]:
    capture = Capture(paths.FIXTURES / "replay/capture")
    target = load_pretrained(capture.manifest.target.name, "cpu", "float32")
    drafter = load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu", "float32")
    policy = Policy(stride, DEPTH, TOP_K, capture.manifest.temperature)
    requests = {
        request.info.id: request for request in Population.of(capture.sequences[::every], None, stride, DEPTH).requests
    }
    scorer = Scorer(ModelDrafter(drafter, capture.manifest.target), policy, "cpu", 128)
    predicted = {score.request.info.id: score.accepted[0] for score in scorer.scores(capture, list(requests.values()))}

    rows = []
    for info, data in capture.read(set(requests)):
        anchors = torch.tensor(requests[info.id].anchors)
        branches = (Branches(model, data.tokens, anchors) for model in (target, drafter))
        rounds = requests[info.id].first_round + torch.arange(len(anchors))
        rows.append((len(anchors), predicted[info.id], really_accepted(*branches, rounds, policy.temperature)))
    anchors, prediction, real = np.array(rows).T
    difference = (prediction - real).sum() / anchors.sum()
    # Whole sequences are the independent units.
    error = np.sqrt(len(rows) * np.var(prediction - real - difference * anchors, ddof=1)) / anchors.sum()
    means = {"predicted": prediction.sum() / anchors.sum(), "real": real.sum() / anchors.sum()}
    return {"anchors": int(anchors.sum()), **means, "difference": difference, "standard_error": error}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=4)
    parser.add_argument("--every", type=int, default=1, help="take only every n-th sequence")
    print(json.dumps(compare(**vars(parser.parse_args()))))
