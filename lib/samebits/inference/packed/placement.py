"""Finds the parameter of a model that each packed weight stands for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import nn

from samebits.core.errors import InputError, some_of
from samebits.inference.architecture import Conversion, Loading, is_from_transformers
from samebits.inference.packed.groups import GroupWeights, linear_groups, projection_groups, require_fit
from samebits.inference.packed.weight import concat_rows


class StoredWeights(dict[str, GroupWeights]):
    """Groups that are named as in a checkpoint's files, which need not be as in the model that transformers loads."""

    def __init__(self, tensors: Iterable[str] = (), shapes: Mapping[str, tuple[int, ...]] | None = None) -> None:
        self.tensors = tuple(tensors)  # the names of all the checkpoint's tensors
        self.shapes = dict(shapes or {})  # of its projections, by the name of the layer


@dataclass(frozen=True)
class StoredProjections:
    """The stored projections that one loaded parameter is made of."""

    layers: tuple[str, ...]
    rows: torch.Tensor | None = None  # which of their rows, laid end to end; None if it is one layer, unchanged


def place(model: nn.Module, weights: Mapping[str, GroupWeights], loops: int) -> dict[str, GroupWeights]:
    """Returns the packed weight for each parameter that gets one, by its name. Refuses weights that do not fit."""
    if isinstance(weights, StoredWeights) and is_from_transformers(model):
        placed = _place_stored(model, weights, loops)
    else:
        groups = linear_groups(model)
        dense = {f"{name}.weight": linear.weight for members in groups.values() for name, linear in members.items()}
        members = {group: [f"{name}.weight" for name in names] for group, names in groups.items()}
        placed = _split(weights, members, dense, loops)
    if on_meta := [name for name in placed if model.get_parameter(name).is_meta]:
        raise InputError(f"{on_meta[0].removesuffix('.weight')} is on the meta device: load the model first")
    return placed


def _split(
    weights: Mapping[str, GroupWeights], members: Mapping[str, Collection[str]], dense: Mapping[str, torch.Tensor],
    loops: int,
) -> dict[str, GroupWeights]:  # fmt: skip
    """Returns each member's rows of its group, if the groups fit these dense weights."""
    require_fit({group: [dense[name] for name in names] for group, names in members.items()}, weights, loops)
    return {
        name: part
        for group, names in members.items()
        for name, part in zip(names, weights[group].split_rows([len(dense[name]) for name in names]), strict=True)
    }


def _place_stored(model: nn.Module, weights: StoredWeights, loops: int) -> dict[str, GroupWeights]:
    loading = Loading(model, weights.tensors)
    if unfilled := loading.unfilled():
        raise InputError(f"no packed weight for {some_of(unfilled)}: the bundle is of a model without it")
    if surplus := loading.surplus(f"{layer}.weight" for layer in weights.shapes):
        raise InputError(f"the model has no place for {some_of(surplus)}")
    sources = find_sources(loading, weights.shapes)
    dtypes = {layer: loading.state[name].dtype for name, source in sources.items() for layer in source.layers}
    dense = {
        layer: torch.empty(shape, dtype=dtypes.get(layer, loading.model.dtype), device="meta")
        for layer, shape in weights.shapes.items()
    }
    parts, placed = _split(weights, projection_groups(weights.shapes), dense, loops), {}
    for name, source in sources.items():
        used = [parts[layer] for layer in source.layers]
        if source.rows is None:
            placed[name] = used[0]
        elif any(part.loops or part.input_scaling is not None for part in used):
            raise InputError(cannot_be_scaled(name, source))
        else:
            placed[name] = GroupWeights(concat_rows(part.shared for part in used).take_rows(source.rows))
    return placed


def cannot_be_scaled(name: str, source: StoredProjections) -> str:
    return (
        f"transformers stacks or reorders {some_of(source.layers)} into {name} as it loads them, so they can have "
        "neither input scalings nor per-loop variants: pack this model without a component"
    )


def find_sources(loading: Loading, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, StoredProjections]:
    """Returns the source of each loaded parameter that comes from the stored projections with these shapes.

    It refuses a model in which such a parameter could not be replaced by a packed one.
    """
    sources = {}
    for layer, shape in shapes.items():
        if (name := loading.renamed.get(f"{layer}.weight")) is not None:
            if loading.state[name].shape != shape:
                raise InputError(f"{name} is {list(loading.state[name].shape)} in the model, not {list(shape)}")
            sources[name] = StoredProjections((layer,))
    for conversion in loading.conversions:
        if any(name.removesuffix(".weight") in shapes for name in conversion.stored.values()):
            sources |= _follow_rows(conversion, loading.state, shapes)
    for name in sources:
        owner = loading.model.get_submodule(name.rpartition(".")[0])
        if type(owner) is not nn.Linear and loading.state[name].ndim != 3:
            raise InputError(f"{name} is in a {type(owner).__name__}, and only a plain nn.Linear can be packed")
    return sources


def _follow_rows(
    conversion: Conversion, state: Mapping[str, torch.Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, StoredProjections]:
    """Finds where a conversion puts each row, by undoing it on tensors whose rows hold their own numbers.

    A row's codes and scales can follow it anywhere, but they cannot follow a conversion that takes rows apart.
    """
    edges = list(accumulate((state[name].shape[:-1].numel() for name in conversion.loaded), initial=0))
    spans = dict(zip(conversion.loaded, pairwise(edges), strict=True))

    def numbered(name: str) -> torch.Tensor:
        numbers = torch.arange(*spans[name], device="cpu").view(state[name].shape[:-1])
        return torch.stack([numbers, ~numbers], dim=-1)  # the second column shows whether columns keep their order

    undone = {name.removesuffix(".weight"): rows for name, rows in conversion.undo(numbered).items()}
    widths = {state[name].shape[-1] for name in conversion.loaded}
    for layer, rows in undone.items():
        stays_whole = layer in shapes and rows.shape == (shapes[layer][0], 2) and widths == {shapes[layer][1]}
        if not stays_whole or not torch.equal(rows[:, 0], ~rows[:, 1]):
            raise InputError(f"transformers makes {conversion.loaded[0]} from {layer} in a way that INT4 cannot follow")
    numbers, order = torch.cat([rows[:, 0] for rows in undone.values()]).sort()
    if not torch.equal(numbers, torch.arange(edges[-1], device="cpu")):
        raise InputError(f"the stored tensors do not fill {conversion.loaded[0]} exactly")
    return {name: StoredProjections(tuple(undone), order[start:end]) for name, (start, end) in spans.items()}
