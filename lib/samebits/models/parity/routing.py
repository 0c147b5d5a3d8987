"""The sites of a mixture of experts, and the logits that make both sides choose the same experts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samebits.models.parity.structure import Mixture
from samebits.models.parity.trace import Rows, Trace

ROUTER = "mlp.router"  # its logits
ROUTING = "mlp.routing"  # 1 for each expert that a token goes to, and 0 for the others
OWN_ROUTING = "mlp.own_routing"  # the same, as it would have been had the logits not been overwritten
EXPERTS = "mlp.experts"  # the sum of the routed experts and of any shared one
_DECISIVE_LOGIT = 5.0
At = Callable[[str, torch.Tensor], None]


@contextmanager
def tapped_mixture(mixture: Mixture, at: At) -> Iterator[None]:
    taps, router, experts = _RouterTaps(at), mixture.router, mixture.experts

    def first_of(hook: Callable[[torch.Tensor], None]) -> Callable[..., None]:
        return lambda _, given, output: hook(output[0] if isinstance(output, tuple) else output)

    with ExitStack() as hooks:
        if router is not None and hasattr(router, "output_size"):  # one of vLLM's projections
            hooks.callback(router.register_forward_hook(first_of(taps.on_logits)).remove)
        elif router is not None:
            hooks.enter_context(patch.object(router, "forward", partial(taps.run_router, router.forward)))
        chooser: Any = getattr(experts, "router", None)
        if hasattr(chooser, "select_experts"):  # vLLM's experts route themselves
            hooks.enter_context(patch.object(chooser, "select_experts", partial(taps.select, chooser.select_experts)))
        else:
            top_k = getattr(mixture.block, "top_k", None)
            hooks.callback(experts.register_forward_pre_hook(partial(taps.before_experts, top_k)).remove)
        hooks.callback(mixture.block.register_forward_hook(first_of(partial(at, EXPERTS))).remove)
        yield


class _RouterTaps(TorchFunctionMode):
    """Visits the logits and the chosen experts. transformers' routers compute both in one call, so it looks inside."""

    def __init__(self, at: At) -> None:
        super().__init__()
        self._at = at
        self._own_logits = self._logits = torch.empty(0)

    def on_logits(self, logits: torch.Tensor) -> None:
        self._own_logits, self._logits = logits.clone(), logits
        self._at(ROUTER, logits)

    def run_router(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self:
            return forward(*arguments, **options)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.linear:
            self.on_logits(result)
        return result

    def select(self, select: Callable[..., Any], hidden_states: Any, router_logits: Any, **options: Any) -> Any:
        if self._own_logits.shape == router_logits.shape:
            self._chose(OWN_ROUTING, select(hidden_states, self._own_logits.to(router_logits), **options)[1])
        weights, chosen = select(hidden_states, router_logits, **options)
        self._chose(ROUTING, chosen)
        return weights, chosen

    def before_experts(self, top_k: int | None, _: nn.Module, given: tuple[Any, ...]) -> None:
        if indices := [one for one in given if isinstance(one, torch.Tensor) and not one.is_floating_point()]:
            self._chose(ROUTING, indices[0])
        elif top_k and self._logits.numel():  # Llama 4 runs every expert, and zeroes the inputs of the others
            self._chose(ROUTING, self._logits.topk(top_k).indices)

    def _chose(self, site: str, chosen: torch.Tensor) -> None:
        if self._logits.numel():
            experts = torch.arange(self._logits.shape[-1], device=chosen.device)
            self._at(site, (chosen.long()[..., None] == experts).sum(dim=-2).float())


def steered(trace: Trace, dtype: torch.dtype) -> Trace:
    """Returns the trace with routers' logits, in `dtype`, that have no near-tie and that reach every expert.

    Any sound router that is fed these chooses the same experts, however it breaks ties, and even inside a fused kernel.
    """
    margin, changed = max(2 * torch.finfo(dtype).eps, 2**-16), dict(trace)
    for site, logits in trace.items():
        if site.endswith(ROUTER) and (routing := trace.get(site.removesuffix(ROUTER) + ROUTING)):
            lifted = logits.values.float() + margin * logits.values.abs().amax(dim=1, keepdim=True) * routing.values
            _send_on_a_tour(lifted, int(routing.values[0].sum()))
            changed[site] = Rows(logits.places, lifted.to(dtype))
    return changed


def _send_on_a_tour(logits: torch.Tensor, top_k: int) -> None:
    """Makes the last tokens go to all the experts in turn, since a short text leaves many of them idle."""
    tokens, experts = logits.shape
    count = min(-(-experts // top_k), 3 * tokens // 4)
    touring, turns = logits[tokens - count :], torch.arange(count * top_k).view(count, top_k) % experts
    # After a sigmoid these are near 0 and near 1, which outweighs a router's bias.
    touring.sub_(touring.amax(dim=1, keepdim=True) + _DECISIVE_LOGIT).scatter_(1, turns, _DECISIVE_LOGIT)
