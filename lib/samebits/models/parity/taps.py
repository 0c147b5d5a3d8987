"""Hooks on a decoder's sites. They have the same names in transformers and in vLLM, whatever either has fused."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from samebits.core.errors import InputError

LOGITS = "logits"
# Is called with a site's name, its tensor in token-major order, and the number of tokens. It may change the tensor.
Visit = Callable[[str, torch.Tensor, int], None]

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FED_BY = {"o_proj": "self_attn.attention", "down_proj": "mlp.activation"}
_PROJECTION = re.compile(r"self_attn\.(q|k|v|qkv|o)_proj|mlp\.(gate|up|gate_up|down)_proj")


def first_site(loops: int) -> str:
    return "loop_0." * (loops > 1) + "layers.0.input"


def is_attention(site: str) -> bool:
    return site.endswith(_FED_BY["o_proj"])


def layer_of(site: str) -> str:
    """Returns a site's layer, such as `loop_1.layers.3`. Sites after the last layer give `output`."""
    found = re.match(r"(loop_\d+\.)?(layers\.\d+)?", site)
    assert found
    return (found[1] or "") + (found[2] or "output")


def find_stack(model: nn.Module) -> tuple[list[Any], nn.Module]:
    """Returns the decoder layers, and the norm after them."""
    for stack in model.modules():
        layers, norm = getattr(stack, "layers", None), getattr(stack, "norm", None)
        if isinstance(layers, nn.ModuleList) and isinstance(norm, nn.Module):
            needed = {"input_layernorm", "post_attention_layernorm", "self_attn.o_proj", "mlp.down_proj"}
            if all(needed <= dict(layer.named_modules()).keys() for layer in layers):
                return list(layers), norm
    raise InputError(
        f"{type(model).__name__} cannot be probed: that needs a dense decoder with Llama's names, in which every layer "
        "has input_layernorm, self_attn.o_proj, post_attention_layernorm and mlp.down_proj"
    )


@contextmanager
def tapped(model: nn.Module, visit: Visit, loops: int) -> Iterator[None]:
    """Calls `visit` at every site while the block runs."""
    layers, norm = find_stack(model)
    with ExitStack() as hooks:
        taps = _Taps(visit, loops, hooks)
        hooks.callback(model.register_forward_pre_hook(taps.begin).remove)
        for number, layer in enumerate(layers):
            taps.on_layer(f"layers.{number}.", layer)
        taps.on_norm("norm", norm, "norm.input")
        hooks.callback(norm.register_forward_hook(taps.end_loop).remove)
        yield


class _Taps:
    def __init__(self, visit: Visit, loops: int, hooks: ExitStack) -> None:
        self._visit, self._looped, self._hooks = visit, loops > 1, hooks
        self._loop = self._tokens = 0

    def begin(self, *_: object) -> None:
        self._loop = 0

    def end_loop(self, *_: object) -> None:
        self._loop += 1

    def on_layer(self, prefix: str, layer: Any) -> None:
        before_mlp = "pre_feedforward_layernorm" if hasattr(layer, "pre_feedforward_layernorm") else None
        streams = {"input_layernorm": prefix + "input", before_mlp or "post_attention_layernorm": prefix + "residual"}
        out = layer.self_attn.o_proj
        queries = out.in_features if isinstance(out, nn.Linear) else out.input_size
        for name, module in layer.named_modules():
            parent, _, member = name.rpartition(".")
            if "Norm" in type(module).__name__:
                self.on_norm(prefix + name, module, streams.get(name))
            elif _PROJECTION.fullmatch(name):
                sites = [f"{prefix}{parent}.{part}" for part in _FUSED.get(member, (member,))]
                self._hooks.callback(module.register_forward_hook(partial(self._projected, sites, queries)).remove)
                if member in _FED_BY:
                    self._before(module, lambda _, given, site=prefix + _FED_BY[member]: self._at(site, given[0]))

    def on_norm(self, site: str, norm: nn.Module, stream: str | None) -> None:
        """Hooks a norm's output and, if `stream` names it, the residual stream that the norm reads.

        A fused norm takes the residual as a second argument and returns the sum, so there the stream is an output.
        """

        def before(_: nn.Module, given: tuple[Any, ...]) -> None:
            if stream == "layers.0.input":
                self._tokens = given[0].numel() // given[0].shape[-1]
            if stream and (len(given) == 1 or given[1] is None):
                self._at(stream, given[0])

        def after(_: nn.Module, given: tuple[Any, ...], output: Any) -> None:
            if isinstance(output, tuple):
                output, residual = output
                if stream:
                    self._at(stream, residual)
            heads_first = given[0].ndim == 4 and given[0].stride(1) < given[0].stride(2)
            self._at(site, output.transpose(1, 2) if heads_first else output)

        self._before(norm, before)
        self._hooks.callback(norm.register_forward_hook(after).remove)

    def _before(self, module: nn.Module, hook: Callable[..., None]) -> None:
        self._hooks.callback(module.register_forward_pre_hook(hook, prepend=True).remove)

    def _projected(self, sites: list[str], queries: int, _: nn.Module, given: object, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        width = output.shape[-1]
        sizes = [queries, *[(width - queries) // 2] * 2] if len(sites) == 3 else [width // len(sites)] * len(sites)
        for site, part in zip(sites, output.split(sizes, dim=-1), strict=True):
            self._at(site, part)

    def _at(self, site: str, tensor: torch.Tensor) -> None:
        self._visit(f"loop_{self._loop}.{site}" if self._looped else site, tensor, self._tokens)
