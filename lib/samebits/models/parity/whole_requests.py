"""The reference's logits for whole requests, in the model's own precision and in a higher one.

Nothing is fed from one side to the other here, so errors pile up through the layers, on both sides alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from samebits.core.bits.seeded import Seeded
from samebits.inference.checkpoints.grids import Grid
from samebits.models.looped import LoopedModel
from samebits.models.parity.following import Choice, following
from samebits.models.parity.quantizing import quantizers_of, quantizing
from samebits.models.parity.reference import load_reference, widened

_MOST_COLUMNS, _COLUMNS_AT_EACH_END = 2048, 64


@dataclass(frozen=True)
class Attempt:
    """What an engine computed for a request, from its admission to its end or its preemption."""

    request: int
    positions: torch.Tensor  # [n]; those before the first came from the prefix cache
    logits: torch.Tensor  # [n, columns]
    routes: torch.Tensor | None = None  # [n, layers, experts a token]


@dataclass(frozen=True)
class Computed:
    logits: torch.Tensor  # [tokens, columns]
    choices: list[Choice]


@dataclass(frozen=True)
class Expected:
    rounded: Computed  # with every rounding that the engine is asked to make
    precise: Computed


def columns_of(vocabulary: int) -> torch.Tensor:
    """Returns the entries of the vocabulary whose logits are compared: both its ends, and a seeded sample."""
    order = Seeded("columns").permutation(vocabulary)
    inner = (order >= _COLUMNS_AT_EACH_END) & (order < vocabulary - _COLUMNS_AT_EACH_END)
    return torch.cat([order[~inner], order[inner]])[:_MOST_COLUMNS].sort().values


class RequestReference:
    """`fp8_cache` is the grid of the engine's key-value cache, if it has an FP8 one."""

    def __init__(self, folder: Path, device: str, dtype: torch.dtype, fp8_cache: Grid | None = None) -> None:
        self._model, self._dtype, self._device = load_reference(folder, "cpu", dtype), dtype, device
        try:
            self._model.to(device)
        except torch.OutOfMemoryError:  # the engine holds the model there already
            self._device = "cpu"
            self._model.cpu()
            torch.cuda.empty_cache()
        self._is_looped = isinstance(self._model, LoopedModel)
        head = self._model.lm_head if self._is_looped else self._model.get_output_embeddings()
        self.columns = columns_of(len(head.weight))
        for name, parameter in list(head.named_parameters()):
            setattr(head, name, nn.Parameter(parameter[self.columns], requires_grad=False))
        self._quantizers = quantizers_of(self._model, folder, fp8_cache)
        self.quantizes = bool(self._quantizers)
        self._known: dict[tuple[tuple[int, ...], bytes | None, int], Expected] = {}

    def expected(self, tokens: Sequence[int], routes: torch.Tensor | None, draw: int = 0) -> Expected:
        """Returns both runs of a request. If `routes` are given, both take those experts.

        In each `draw` after the first, the norms round some of their outputs the other way.
        """
        key = (tuple(tokens), None if routes is None else routes.numpy().tobytes(), draw)
        if key not in self._known:
            with quantizing(self._quantizers) if self.quantizes else nullcontext(), ExitStack() as hooks:
                dither = partial(_dithered, Seeded("dither", draw))
                for module in self._model.modules():
                    if draw and "Norm" in type(module).__name__:
                        hooks.enter_context(module.register_forward_hook(dither))
                rounded = self._run(tokens, routes)
            self._known[key] = Expected(
                rounded, self.expected(tokens, routes).precise if draw else self._run_precisely(tokens, routes)
            )
        return self._known[key]

    def _run_precisely(self, tokens: Sequence[int], routes: torch.Tensor | None) -> Computed:
        with widened(self._model, torch.float64 if self._dtype is torch.float32 else torch.float32):
            return self._run(tokens, routes)

    @torch.no_grad()
    def _run(self, tokens: Sequence[int], routes: torch.Tensor | None) -> Computed:
        model, ids = self._model, torch.tensor([tokens], device=self._device)
        with following(model, None if routes is None else routes.to(self._device)) as choices:
            logits = model(ids)[-1] if self._is_looped else model(ids, use_cache=False).logits
        return Computed(logits[0].cpu(), choices)


def _dithered(bits: Seeded, module: nn.Module, given: object, output: object) -> object:
    if not isinstance(output, torch.Tensor):
        return output
    noise = bits.uniform(output.shape, torch.float32, bound=torch.finfo(output.dtype).eps / 2, device=output.device)
    return (output.double() * (1 + noise.double())).to(output.dtype)
