"""Installs packed weights in a model: every check first, and only then the change."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product

import torch
from torch import nn

from samebits.core.errors import InputError, some_of
from samebits.inference.packed.groups import GroupWeights, linear_groups
from samebits.inference.packed.linear import PackedLinear, require_scaling
from samebits.inference.packed.weight import PackedWeight
from samebits.inference.refusals import restated

_Groups = dict[str, dict[str, nn.Linear]]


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
    groups = linear_groups(model)
    _require_fit(groups, weights, loops)
    _require_replaceable(model, groups)

    replacements = {}
    for group, members in groups.items():
        for (name, linear), part in zip(members.items(), weights[group].split_rows(_rows(members)), strict=True):
            replacements[name] = packed_layer(part, linear.weight.device, mode, linear.bias).train(linear.training)

    released = _storage_bytes(linear.weight for members in groups.values() for linear in members.values())
    held = _storage_bytes(buffer for layer in replacements.values() for buffer in layer.buffers())
    for name, replacement in replacements.items():
        model.set_submodule(name, replacement)
    left_dense = tuple(name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return Installation(len(groups), held, released, left_dense, mode)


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
    groups = linear_groups(model)
    loops = max((len(entry.loops) for entry in weights.values() if isinstance(entry, GroupWeights)), default=0)
    _require_fit(groups, weights, loops or 1)
    if loops and loop not in range(loops):
        raise InputError(f"these weights differ by loop: pass loop=0 to {loops - 1}")
    replaced: dict[int, object] = {}
    scalings: dict[str, torch.Tensor] = {}
    for group, members in groups.items():
        packed, scaling = weights[group].in_loop(loop or 0)
        dense = packed.to(next(iter(members.values())).weight.device).dequantize_in_plain_torch()
        for (name, linear), rows in zip(members.items(), dense.split(_rows(members)), strict=True):
            replaced[id(linear.weight)] = nn.Parameter(rows.clone(), requires_grad=False)
            if scaling is not None:
                scalings[name] = scaling.to(rows.device)
    twin = copy.deepcopy(model, replaced)
    for name, scaling in scalings.items():
        twin.get_submodule(name).register_buffer("input_scaling", scaling, persistent=False)
        twin.get_submodule(name).register_forward_pre_hook(lambda layer, inputs: inputs[0] * layer.input_scaling)
    return twin


def _rows(members: dict[str, nn.Linear]) -> list[int]:
    return [linear.weight.shape[0] for linear in members.values()]


def _require_fit(groups: _Groups, weights: Mapping[str, GroupWeights], loops: int) -> None:
    for name, linear in (item for members in groups.values() for item in members.items()):
        if linear.weight.is_meta:
            raise InputError(f"{name} is on the meta device: load the model first")
    dense = {group: [linear.weight for linear in members.values()] for group, members in groups.items()}
    require_fit(dense, weights, loops)


def require_fit(dense: Mapping[str, list[torch.Tensor]], weights: Mapping[str, GroupWeights], loops: int) -> None:
    """Refuses `weights` unless they can stand for these dense ones, which are listed by group."""
    if missing := [group for group in dense if group not in weights]:
        raise InputError(f"no packed weight for {some_of(missing)}")
    if extra := [group for group in weights if group not in dense]:
        raise InputError(f"the model has no group {some_of(extra)}")
    for group, members in dense.items():
        entry = weights[group]
        if not isinstance(entry, GroupWeights):
            raise InputError(f"{group}: expected GroupWeights, not {type(entry).__name__}")
        if entry.loops and len(entry.loops) != loops:
            raise InputError(f"{group} has variants for {len(entry.loops)} loops, and the model runs {loops} (loops=)")
        if len(entry.loop_scalings) not in (0, len(entry.loops)):
            raise InputError(f"{group} has {len(entry.loop_scalings)} loop scalings for {len(entry.loops)} variants")
        for weight, member in product((entry.shared, *entry.loops), members):
            shape = (sum(map(len, members)), member.shape[1])
            if not isinstance(weight, PackedWeight) or (weight.shape, weight.dtype) != (shape, member.dtype):
                raise InputError(f"{group} needs a packed {member.dtype} weight of shape {list(shape)}, not {weight}")
        with restated(f"{group}: "):
            for weight in (entry.shared, *entry.loops):
                weight.require_finite()
            for scaling in (entry.input_scaling, *entry.loop_scalings):
                if scaling is not None:
                    require_scaling(scaling, entry.shared)


def _require_replaceable(model: nn.Module, groups: _Groups) -> None:
    """Refuses a layer whose replacement would lose something: gradients, hooks or a tie to another tensor."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    owners = Counter(_storage_key(tensor) for _, tensor in tensors)
    for name, linear in (item for members in groups.values() for item in members.items()):
        if any(parameter.requires_grad for parameter in linear.parameters()):
            raise InputError(f"{name} is not frozen: call model.requires_grad_(False) first")
        if linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear):
            raise InputError(f"{name} has hooks or a patched forward, which would be lost: add them after installing")
        key = _storage_key(linear.weight)
        if owners[key] > 1:
            twins = [
                other for other, tensor in tensors if _storage_key(tensor) == key and _overlap(tensor, linear.weight)
            ]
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
