"""A small seeded drafter with a ring window and expert routing, and a worker that serves it from a CUDA graph."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from samebits.core.bits.seeded import Seeded
from samebits.harness.graphs.capture import CapturedStep
from samebits.harness.graphs.trace import current_trace

VOCABULARY, WIDTH, WINDOW, EXPERTS, EXPERTS_CHOSEN, DEPTH = 256, 64, 8, 6, 2, 3
FROM_TARGET, FROM_DRAFT = 0, 1


class ToyDrafter(nn.Module):
    """Each call takes the target's newest token, and drafts DEPTH more."""

    keys: torch.Tensor
    values: torch.Tensor
    origins: torch.Tensor  # per slot: the row's position, and FROM_TARGET or FROM_DRAFT
    position: torch.Tensor

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        with torch.device("meta"):
            self.embedding = nn.Embedding(VOCABULARY, WIDTH)
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
            self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
            self.experts = nn.Parameter(torch.empty(EXPERTS, WIDTH, WIDTH))
            self.head = nn.Linear(WIDTH, VOCABULARY)
        weights = {
            name: Seeded("drafter", seed, name).uniform(parameter.shape, torch.bfloat16, bound=0.4)
            for name, parameter in self.named_parameters()
        }
        self.load_state_dict(weights, assign=True)
        self.requires_grad_(False)
        self.register_buffer("keys", torch.zeros(WINDOW, WIDTH, dtype=torch.bfloat16))
        self.register_buffer("values", torch.zeros(WINDOW, WIDTH, dtype=torch.bfloat16))
        self.register_buffer("origins", torch.full((WINDOW, 2), -1))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, token: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns drafts [DEPTH] and their logits [DEPTH, VOCABULARY] for token [1]."""
        drafts, logits = [token], []
        for depth in range(DEPTH):
            hidden = self.embedding(drafts[-1])
            hidden = F.rms_norm(hidden + self._attend(hidden, FROM_DRAFT if depth else FROM_TARGET), (WIDTH,))
            logits.append(self.head(hidden + self._route(hidden)))
            drafts.append(logits[-1].argmax(dim=1))
        return {"drafts": torch.cat(drafts[1:]), "logits": torch.cat(logits)}

    def _attend(self, hidden: torch.Tensor, source: int) -> torch.Tensor:
        query, key, value = self.qkv(hidden).chunk(3, dim=1)
        slot = self.position % WINDOW
        self.keys.index_copy_(0, slot, key)
        self.values.index_copy_(0, slot, value)
        self.origins.index_copy_(0, slot, F.pad(self.position, (0, 1), value=source)[None])
        self.position += 1
        positions = self.position + torch.arange(-WINDOW, 0, device=hidden.device)
        slots, live = positions % WINDOW, positions >= 0
        if trace := current_trace():
            trace.ring("attention", slots[live], self.origins, keys=self.keys, values=self.values)
        return (query @ self.keys[slots].T).masked_fill(~live, -torch.inf).softmax(dim=1) @ self.values[slots]

    def _route(self, hidden: torch.Tensor) -> torch.Tensor:
        scores = self.router(hidden)
        best, chosen = scores.topk(EXPERTS_CHOSEN, dim=1)
        if trace := current_trace():
            trace.router("experts", scores, chosen)
        return best.softmax(dim=1) @ F.silu(self.experts[chosen[0]] @ hidden[0])


class DraftWorker:
    """Serves the drafter: `draft` replays a CUDA graph and replies in its buffers. On a CPU it runs eagerly."""

    def __init__(self, device: str, seed: int = 0) -> None:
        self.model, self.rounds_served = ToyDrafter(seed).to(device), 0
        self._token = torch.zeros(1, dtype=torch.int64, device=device)
        self._step = lambda: self.model(self._token)
        if device != "cpu":
            self._step = CapturedStep(self._step).replay
            self.model.position.zero_()  # warming up has advanced the ring
            self.model.origins.fill_(-1)

    def draft(self, token: torch.Tensor) -> dict[str, torch.Tensor]:
        self.rounds_served += 1
        self._token.copy_(token)
        return self._step()

    def draft_eagerly(self, token: torch.Tensor) -> dict[str, torch.Tensor]:
        self.rounds_served += 1
        return self.model(token)
