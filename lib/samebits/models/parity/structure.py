"""Finds the parts of a decoder by what they are, since families and engines call them by different names."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from samebits.core.errors import InputError
from samebits.inference.checkpoints.names import is_outside_the_language_model

ATTENTION, MLP = "self_attn", "mlp"
# The attributes that hold the two widths, in torch, in vLLM and in GPT-2's Conv1D.
_WIDTHS = (("in_features", "out_features"), ("input_size", "output_size"), ("nx", "nf"))


def widths(module: nn.Module) -> tuple[int, int] | None:
    """Returns the width of a projection's input and of its output, or None for any other module."""
    for pair in _WIDTHS:
        reads, writes = (getattr(module, name, None) for name in pair)
        if isinstance(reads, int) and isinstance(writes, int):
            return reads, writes
    return None


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def find_stack(model: nn.Module) -> tuple[list[Any], nn.Module | None]:
    """Returns the decoder layers, and the norm after them if there is one."""
    for name, owner in model.named_modules():
        for member, layers in owner.named_children():
            is_stack = isinstance(layers, nn.ModuleList) and len(layers) > 0 and all(map(_is_layer, layers))
            if is_stack and not is_outside_the_language_model(f"{name}.{member}"):
                return list(layers.children()), next(filter(is_norm, reversed(list(owner.children()))), None)
    raise InputError(
        f"{type(model).__name__} cannot be probed: it has no list of layers, each with a norm and a projection"
    )


def _is_layer(module: nn.Module) -> bool:
    return any(map(is_norm, module.modules())) and any(map(widths, module.modules()))


@dataclass(frozen=True)
class Mixture:
    """The mixture of experts in one layer."""

    block: nn.Module  # its output is that of the routed experts and of any shared one
    experts: Any
    router: nn.Module | None


def find_mixture(layer: nn.Module) -> Mixture | None:
    for block in layer.modules():
        members = dict(block.named_children())
        if (experts := members.get("experts")) is not None:
            router = members.get("gate", members.get("router"))
            return Mixture(experts if block is layer else block, experts, router)
    return None


def members_of(layer: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the layer and the modules in it, apart from routers and routed experts.

    The attention is always called `self_attn`, and a mixture of experts `mlp`.
    """
    mixture = find_mixture(layer)
    closed = (mixture.experts, mixture.router) if mixture else ()
    attentions = [child for child in layer.children() if type(child).__name__.endswith("Attention")]
    names = {attentions[0]: ATTENTION} if len(attentions) == 1 else {}
    names |= {mixture.block: MLP} if mixture else {}
    seen = set()

    def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if module not in closed and module not in seen:
            seen.add(module)
            yield path, module
            for name, child in module.named_children():
                yield from walk(f"{path}.{name}" if path else names.get(child, name), child)

    return walk("", layer)


def closing_projection(projections: dict[str, tuple[int, int]]) -> str | None:
    """Returns which of a module's projections, given with their widths, leads back to the residual stream."""
    closing = [
        name
        for name, (_, writes) in projections.items()
        if any(writes == reads for other, (reads, _) in projections.items() if other != name)
    ]
    return next((name for name in ("o_proj", "down_proj") if name in projections), closing[-1] if closing else None)
