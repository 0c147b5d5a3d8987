"""Makes transformers' routers take the experts that an engine took, and notes how far that is from their own choice."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Choice:
    """One choice of a router, among experts or among groups of them."""

    layer: int
    scores: torch.Tensor  # [tokens, candidates]
    shortfall: torch.Tensor  # [tokens]: how far the worst that was taken lies under the router's own last choice


@contextmanager
def following(model: nn.Module, routes: torch.Tensor | None) -> Iterator[list[Choice]]:
    """Yields the choices made in the block. `routes` is [tokens, layers, experts a token], for a batch of one."""
    if routes is None:
        yield []
        return
    with _Following(routes) as mode, ExitStack() as hooks:
        for name, block in model.named_modules():
            if hasattr(block, "experts") and (found := re.search(r"\.(\d+)(\.|$)", name)):
                count = len(next(weight for weight in block.experts.parameters() if weight.ndim == 3))
                hooks.enter_context(block.register_forward_pre_hook(partial(mode.enter, int(found[1]), count)))
                hooks.enter_context(block.register_forward_hook(mode.leave))
        yield mode.choices


class _Following(TorchFunctionMode):
    """Whatever a router does to its scores, it chooses with `topk`. A group is a run of neighbouring experts."""

    def __init__(self, routes: torch.Tensor) -> None:
        super().__init__()
        self._routes = routes
        self._block: tuple[int, int] | None = None  # its layer, and its number of experts
        self.choices: list[Choice] = []

    def enter(self, layer: int, experts: int, *_: object) -> None:
        self._block = (layer, experts)

    def leave(self, *_: object) -> None:
        self._block = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._block is None or func not in (torch.topk, torch.Tensor.topk):
            return result
        (layer, experts), scores = self._block, args[0]
        tokens, candidates = len(self._routes), scores.shape[-1]
        if scores.numel() != tokens * candidates or experts % candidates:  # the best within each group
            return result
        scores, own = scores.reshape(tokens, candidates), result.values.reshape(tokens, -1)
        taken = self._routes[:, layer].clamp(0, experts - 1) // (experts // candidates)
        shortfall = (own.amin(1) - scores.gather(1, taken).amin(1)).clamp(min=0)
        self.choices.append(Choice(layer, scores.cpu(), shortfall.cpu()))
        indices = scores.scatter(1, taken, torch.inf).topk(own.shape[1]).indices
        return type(result)([part.view(result.indices.shape) for part in (scores.gather(1, indices), indices)])
