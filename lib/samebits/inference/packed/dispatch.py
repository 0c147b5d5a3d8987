"""Installs packed weights in a model: every check first, and only then the change."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from samebits.core.errors import InputError, some_of
from samebits.inference.packed.experts import PackedExperts
from samebits.inference.packed.groups import GroupWeights
from samebits.inference.packed.linear import PackedLinear
from samebits.inference.packed.placement import place


@dataclass(frozen=True)
class Installation:
    """What `install` did."""

    groups: int
    bytes_held: int
    bytes_released: int
    left_dense: tuple[str, ...]  # linear layers outside every group, such as the output head
    mode: str


def install(
    model: nn.Module, weights: Mapping[str, GroupWeights], *, loops: int = 1, mode: str = "dequantize"
) -> Installation:
    """Replaces every projection with a PackedLinear. `loops` is how often the model runs its layers."""
    placed = place(model, weights, loops)
    _require_replaceable(model, placed)
    by_owner: dict[str, dict[str, GroupWeights]] = defaultdict(dict)
    for name, entry in placed.items():
        owner, _, parameter = name.rpartition(".")
        by_owner[owner][parameter] = entry
    replacements = {name: _replacement(model.get_submodule(name), entries, mode) for name, entries in by_owner.items()}

    released = _storage_bytes(map(model.get_parameter, placed))
    held = _storage_bytes(buffer for layer in replacements.values() for buffer in layer.buffers())
    for name, replacement in replacements.items():
        model.set_submodule(name, replacement)
        if isinstance(replacement, PackedExperts):
            replacement.release()
    left_dense = tuple(name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return Installation(len(weights), held, released, left_dense, mode)


def _replacement(dense: nn.Module, entries: Mapping[str, GroupWeights], mode: str) -> nn.Module:
    if isinstance(dense, nn.Linear):
        return packed_layer(entries["weight"], dense.weight.device, mode, dense.bias).train(dense.training)
    stacks = {name: entry.shared.to(dense.get_parameter(name).device) for name, entry in entries.items()}
    return PackedExperts(dense, stacks).train(dense.training)


def packed_layer(
    entry: GroupWeights, device: torch.device, mode: str, bias: torch.Tensor | None = None
) -> PackedLinear:
    """Returns the layer that multiplies by `entry` on `device`."""
    weights, scalings = zip(*entry.in_use(device), strict=True)
    return PackedLinear(weights if entry.loops else weights[0], bias, scalings, mode=mode)


def dense_twin(model: nn.Module, weights: Mapping[str, GroupWeights], *, loop: int | None = None) -> nn.Module:
    """Returns a copy of a dense model that holds the dequantized weights and applies the input scalings.

    If weights differ by loop, it has those of `loop`. It uses none of the packed layer's kernels, so that it can serve
    as that layer's oracle.
    """
    loops = max((len(entry.loops) for entry in weights.values() if isinstance(entry, GroupWeights)), default=0)
    placed = place(model, weights, loops or 1)
    if loops and loop not in range(loops):
        raise InputError(f"these weights differ by loop: pass loop=0 to {loops - 1}")
    replaced: dict[int, object] = {}
    scalings: dict[str, torch.Tensor] = {}
    for name, entry in placed.items():
        parameter, (packed, scaling) = model.get_parameter(name), entry.in_loop(loop or 0)
        dense = packed.to(parameter.device).dequantize_in_plain_torch()
        replaced[id(parameter)] = nn.Parameter(dense.view(parameter.shape), requires_grad=False)
        if scaling is not None:
            scalings[name.removesuffix(".weight")] = scaling.to(parameter.device)
    twin = copy.deepcopy(model, replaced)
    for name, scaling in scalings.items():
        twin.get_submodule(name).register_buffer("input_scaling", scaling, persistent=False)
        twin.get_submodule(name).register_forward_pre_hook(lambda layer, inputs: inputs[0] * layer.input_scaling)
    return twin


def _require_replaceable(model: nn.Module, parameters: Iterable[str]) -> None:
    """Refuses a parameter whose replacement would lose something: gradients, hooks or a tie to another tensor."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    owners = Counter(_storage_key(tensor) for _, tensor in tensors)
    for parameter_name in parameters:
        name, weight = parameter_name.rpartition(".")[0], model.get_parameter(parameter_name)
        layer = model.get_submodule(name)
        if any(parameter.requires_grad for parameter in layer.parameters()):
            raise InputError(f"{name} is not frozen: call model.requires_grad_(False) first")
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise InputError(f"{name} has hooks or a patched forward, which would be lost: add them after installing")
        key = _storage_key(weight)
        if owners[key] > 1:
            twins = [other for other, tensor in tensors if _storage_key(tensor) == key and _overlap(tensor, weight)]
            if len(twins) > 1:
                raise InputError(f"{some_of(twins)} share memory, so one packed weight cannot stand for each")


def _storage_key(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _overlap(left: torch.Tensor, right: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return left.data_ptr() < end(right) and right.data_ptr() < end(left)


def _storage_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Returns the bytes that the tensors hold. A tensor that is listed twice counts once."""
    return sum({(tensor.device, tensor.data_ptr()): tensor.nbytes for tensor in tensors}.values())
