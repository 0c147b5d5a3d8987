"""Refuses, before anything is written, a model whose bundle could not be installed in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import torch

from samebits.core.errors import InputError, some_of
from samebits.core.files.model_files import ModelFiles
from samebits.inference.architecture import Loading
from samebits.inference.packed.placement import StoredProjections, find_sources


def require_installable(
    loading: Loading, files: ModelFiles, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype
) -> dict[str, StoredProjections]:
    """Makes those checks of `load_bundle` and `install` that a meta model allows, and returns its packed parameters.

    `shapes` are those of the stored projections, and `dtype` is what they will be packed in.
    """
    if unfilled := loading.unfilled():
        raise InputError(f"its files lack {some_of(unfilled)}, which transformers would leave random")
    if surplus := loading.surplus(f"{layer}.weight" for layer in shapes):
        raise InputError(f"its config.json gives it no place for {some_of(surplus)}")
    wanted = {stored: loading.state[name] for stored, name in loading.renamed.items()}
    for conversion in loading.conversions:
        wanted |= conversion.undo(lambda name: loading.state[name].detach())
    for name, tensor in wanted.items():
        if (shape := files.tensors[name].shape) != tensor.shape:
            raise InputError(f"{name} is {list(shape)}, and its config.json makes it {list(tensor.shape)}")

    sources = find_sources(loading, shapes)
    if not sources:
        raise InputError("transformers loads none of its projections")
    uses = Counter(map(id, loading.state.values()))
    for name in sources:
        if uses[id(loading.state[name])] > 1:
            raise InputError(f"{name} is tied to another weight, so one packed weight cannot stand for each")
        if loading.state[name].dtype != dtype:
            raise InputError(f"transformers keeps {name} in {loading.state[name].dtype}: pack it with that --dtype")
    return sources
