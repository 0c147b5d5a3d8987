"""Packed weights in an engine's linear layers, and the dense twin that they must equal."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from samebits.core.errors import InputError
from samebits.inference.bundles.loading import Bundle
from samebits.inference.packed.dispatch import packed_layer
from samebits.inference.packed.groups import GroupWeights, projection_groups, require_fit


class _WithWeight:
    """Stands for a layer with another weight during one call. The layer itself is shared, so it is not changed."""

    def __init__(self, layer: nn.Module, weight: torch.Tensor) -> None:
        self._layer, self.weight = layer, weight

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class PackedMethod(LinearMethodBase):
    """Multiplies by a layer's packed weight.

    By default it dequantizes for one call and runs the layer's own dense method, so it gives exactly that method's
    bytes.
    """

    def __init__(self, dense: UnquantizedLinearMethod) -> None:
        self._dense = dense

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError("packed weights are installed in a model that is already loaded")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        x, weight = layer.packed.operands(x)
        if layer.packed.mode == "fused":
            return weight.multiply(x, bias)
        return self._dense.apply(_WithWeight(layer, weight.dense()), x, bias)


def matched(model: nn.Module, bundle: Bundle, loops: int) -> list[tuple[str, Any, GroupWeights]]:
    """Returns the name, the layer and the bundle's rows for each of the engine's projections, or refuses the bundle."""
    modules = dict(model.named_modules())
    groups = projection_groups(modules)
    for name in (name for names in groups.values() for name in names):
        method = getattr(modules[name], "quant_method", None)
        if isinstance(method, PackedMethod):
            raise InputError("the engine already holds a bundle")
        if type(method) is not UnquantizedLinearMethod or modules[name].weight.ndim != 2:
            raise InputError(f"{name} holds no plain dense weight: the engine has quantized, wrapped or repacked it")
    require_fit(
        {group: [modules[name].weight for name in names] for group, names in groups.items()}, bundle.weights, loops
    )
    pairs = []
    for group, names in groups.items():
        parts = bundle.weights[group].split_rows([len(modules[name].weight) for name in names])
        pairs += [(name, modules[name], part) for name, part in zip(names, parts, strict=True)]
    return pairs


def compare(pairs: list[tuple[str, Any, GroupWeights]]) -> dict[str, dict[str, float]]:
    """Returns how far each packed weight, with its input scaling undone, lies from the engine's own."""
    report = {}
    for name, layer, entry in pairs:
        for loop, (weight, scaling) in enumerate(entry.in_use(layer.weight.device)):
            error = (weight.dequantize().float() * (1 if scaling is None else scaling.float()) - layer.weight).abs()
            figures = {
                "elements": error.numel(),
                "unequal": int(error.count_nonzero()),
                "largest_error": float(error.max()),
            }
            report[f"{name}.loop_{loop}" if entry.loops else name] = figures
    return report


def install(pairs: list[tuple[str, Any, GroupWeights]], mode: str) -> dict[str, Any]:
    """Puts the packed weights in the layers, frees the dense ones, and returns a report."""
    # All that can fail, such as running out of memory, comes before the first change.
    packed = [packed_layer(entry, layer.weight.device, mode) for _, layer, entry in pairs]
    released = sum(layer.weight.nbytes for _, layer, _ in pairs)
    for (_, layer, _), holder in zip(pairs, packed, strict=True):
        layer.packed, layer.quant_method = holder, PackedMethod(layer.quant_method)
        layer.weight.data = layer.weight.new_empty(0)
    gc.collect()
    held = sum(buffer.nbytes for holder in packed for buffer in holder.buffers())
    return {"mode": mode, "layers": len(pairs), "bytes_held": held, "bytes_released": released}


@contextmanager
def as_dense_twin(pairs: list[tuple[str, Any, GroupWeights]]) -> Iterator[None]:
    """Makes vLLM's own layers hold the dequantized weights while the block runs.

    It is the oracle of the packed layers, so it uses none of their kernels, and finds the loop by counting a layer's
    calls.
    """
    with ExitStack() as undo:
        for _, layer, entry in pairs:
            variants, calls, own = entry.in_use(layer.weight.device), count(), layer.weight.data

            def before(layer: Any, given: tuple[torch.Tensor], variants: Any = variants, calls: Any = calls) -> Any:
                weight, scaling = variants[next(calls) % len(variants)]
                layer.weight.data = weight.dequantize_in_plain_torch()
                return given if scaling is None else given[0] * scaling

            def put_back(*_: object, layer: Any = layer, own: torch.Tensor = own) -> None:
                layer.weight.data = own

            undo.callback(put_back)
            undo.callback(layer.register_forward_pre_hook(before).remove)
            undo.callback(layer.register_forward_hook(put_back).remove)
        yield
