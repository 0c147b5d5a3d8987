"""Projection groups: the linear layers that an engine fuses, found by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import nn

from samebits.core.errors import InputError, some_of
from samebits.inference.packed.linear import require_scaling
from samebits.inference.packed.weight import PackedWeight, concat_rows, pack
from samebits.inference.refusals import restated

# Each group's members in fused order, then the name of the already fused layer where there is one.
_SPELLINGS = {
    "qkv": (("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
    "attention_output": (("o_proj",),),
    "gate_up": (("gate_proj", "up_proj"), ("gate_up_proj",)),
    "down": (("down_proj",),),
}
_GROUP_OF_MEMBER = {member: kind for kind, spellings in _SPELLINGS.items() for row in spellings for member in row}


@dataclass(frozen=True)
class GroupWeights:
    """A group's fused weight. A *selected* group of a looped model also has a variant for every loop.

    A scaling is [K] in the weight's dtype. It multiplies the activation, and the weight was packed with its inverse.
    """

    shared: PackedWeight
    loops: tuple[PackedWeight, ...] = ()
    input_scaling: torch.Tensor | None = None
    loop_scalings: tuple[torch.Tensor, ...] = ()  # none, or one for each variant

    def in_loop(self, loop: int) -> tuple[PackedWeight, torch.Tensor | None]:
        """Returns the weight and the scaling that a loop uses."""
        if not self.loops:
            return self.shared, self.input_scaling
        return self.loops[loop], self.loop_scalings[loop] if self.loop_scalings else self.input_scaling

    def in_use(self, device: torch.device) -> list[tuple[PackedWeight, torch.Tensor | None]]:
        """Returns each loop's weight and scaling on `device`. A group without variants gives one pair."""
        pairs = map(self.in_loop, range(len(self.loops) or 1))
        return [(weight.to(device), None if scaling is None else scaling.to(device)) for weight, scaling in pairs]

    def split_rows(self, sizes: Sequence[int]) -> list[GroupWeights]:
        """Returns the rows of each member of the group, as views, with the group's scalings."""
        parts = zip(*(weight.split_rows(sizes) for weight in (self.shared, *self.loops)), strict=True)
        return [replace(self, shared=shared, loops=tuple(variants)) for shared, *variants in parts]


def projection_groups(module_names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Returns the members of each group among these names, in fused order.

    For example, `layers.0.mlp.gate_up` has `layers.0.mlp.gate_proj` and `layers.0.mlp.up_proj`.
    """
    found: dict[tuple[str, str], set[str]] = {}
    for name in module_names:
        parent, dot, member = name.rpartition(".")
        if member in _GROUP_OF_MEMBER:
            found.setdefault((parent + dot, _GROUP_OF_MEMBER[member]), set()).add(member)
    if not found:
        raise InputError(f"the model has no projections: no layer is named any of {', '.join(_GROUP_OF_MEMBER)}")
    groups = {}
    for (prefix, kind), members in found.items():
        spelling = next((row for row in _SPELLINGS[kind] if set(row) == members), None)
        if spelling is None:
            needed = " or ".join(", ".join(row) for row in _SPELLINGS[kind])
            raise InputError(f"group {prefix}{kind} has {', '.join(sorted(members))}, but needs {needed}")
        groups[prefix + kind] = tuple(prefix + member for member in spelling)
    return groups


def linear_groups(model: nn.Module) -> dict[str, dict[str, nn.Linear]]:
    """Returns each group's layers by name, in fused order."""
    modules = dict(model.named_modules(remove_duplicate=False))
    groups: dict[str, dict[str, nn.Linear]] = {}
    for group, members in projection_groups(modules).items():
        for name in members:
            module = modules[name]
            if type(module) is not nn.Linear:
                raise InputError(f"{name} is a {type(module).__name__}, and only a plain nn.Linear can be packed")
            groups.setdefault(group, {})[name] = module
    return groups


def pack_model(model: nn.Module, group_size: int = 32) -> dict[str, GroupWeights]:
    """Returns every projection group, packed. The model is left as it is."""
    packed = {}
    for group, members in linear_groups(model).items():
        with restated(f"{group}: "):
            packed[group] = GroupWeights(concat_rows(pack(linear.weight, group_size) for linear in members.values()))
    return packed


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
