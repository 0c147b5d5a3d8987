"""Checks that a model is the *backbone* of a bundle: the model that the bundle was packed from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import nn

from samebits.core.bits.compare import find_difference
from samebits.core.bits.digest import tensor_digest
from samebits.core.errors import InputError, some_of
from samebits.core.files.hashing import on_all_cores
from samebits.core.files.model_files import ModelFiles, Progress, open_model
from samebits.core.files.tensor_files import StoredTensor
from samebits.inference.architecture import Loading
from samebits.inference.bundles.manifest import Manifest
from samebits.inference.packed.weight import WEIGHT_DTYPES


class WrongModel(InputError):
    def __init__(self, manifest: Manifest, cause: str) -> None:
        super().__init__(f"wrong model: the bundle was packed from {manifest.backbone.name}, and this one {cause}")


def require_same_files(manifest: Manifest, model: ModelFiles, progress: Progress = lambda done, total: None) -> None:
    """Raises WrongModel unless the model's files hold exactly the backbone's tensors."""
    listed = manifest.backbone.tensors
    if odd := sorted(listed.keys() ^ model.tensors.keys()):
        raise WrongModel(manifest, f"has other tensors: only one of them has {some_of(odd)}")
    if changed := [name for name, digest in model.digests(progress).items() if digest != listed[name]]:
        raise WrongModel(manifest, f"differs in {some_of(changed)}")
    _require_shapes(manifest, {name: tensor.shape for name, tensor in model.tensors.items()})
    loops = model.config.get("total_ut_steps", manifest.loops)
    if loops != manifest.loops and any(projection.loop is not None for projection in manifest.projections):
        raise WrongModel(manifest, f"runs {loops} loops, not {manifest.loops}")


def require_same_module(manifest: Manifest, model: nn.Module) -> None:
    """Raises WrongModel unless the loaded model holds the backbone's tensors.

    A tied tensor is stored under only one of its names, and a file may hold tensors that the module does not load.
    """
    listed = manifest.backbone.tensors
    loading = Loading(model, listed)
    if any(tensor.is_meta for tensor in loading.state.values()):
        raise InputError("the model is on the meta device: load it first, or pass its folder")
    if odd := loading.unfilled() + loading.surplus(f"{name}.weight" for name in manifest.shapes()):
        raise WrongModel(manifest, f"has other tensors: only one of them has {some_of(odd)}")

    shapes: dict[str, tuple[int, ...]] = {}
    changed = []
    source = cache(lambda: _files_of(model, manifest))
    try:
        for tensors in _as_stored(loading):
            shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            matches = on_all_cores(lambda item: _holds(item[1], listed[item[0]]), tensors.items())
            differing = [name for name, same in zip(tensors, matches, strict=True) if not same]
            changed += [name for name in differing if not _is_rounded(tensors[name], source().get(name), listed[name])]
    except InputError as error:
        raise WrongModel(manifest, f"does not fit it: {error}") from error
    if changed:
        advice = "if it was rounded to a narrower dtype as it was loaded, pass its folder"
        raise WrongModel(manifest, f"differs in {some_of(changed)} ({advice})")
    _require_shapes(manifest, shapes)


def _as_stored(loading: Loading) -> Iterator[dict[str, torch.Tensor]]:
    """Yields the model's tensors as they were stored. Undoing a conversion may copy them, so each comes on its own."""
    yield {stored: loading.state[name].detach() for stored, name in loading.renamed.items()}
    for conversion in loading.conversions:
        yield conversion.undo(lambda name: loading.state[name].detach())


def _holds(tensor: torch.Tensor, digest: str) -> bool:
    """Returns whether the tensor has this digest, or had it before loading widened it without loss."""
    if tensor_digest(tensor) == digest:
        return True
    narrowed = (tensor.to(dtype) for dtype in WEIGHT_DTYPES if tensor.is_floating_point() and dtype != tensor.dtype)
    return any(torch.equal(other.to(tensor.dtype), tensor) and tensor_digest(other) == digest for other in narrowed)


def _files_of(model: nn.Module, manifest: Manifest) -> dict[str, StoredTensor]:
    """Returns the stored tensors that transformers loaded the model from, or none if they cannot be found."""
    name = getattr(model, "name_or_path", "")
    with suppress(InputError, OSError):
        if name and Path(name).is_dir():
            return open_model(name).tensors
        if name == manifest.backbone.name and manifest.backbone.revision:
            return open_model(name, manifest.backbone.revision).tensors
    return {}


def _is_rounded(tensor: torch.Tensor, stored: StoredTensor | None, digest: str) -> bool:
    """Returns whether the tensor is a stored one with this digest, rounded to the model's dtype as loading does."""
    if stored is None or stored.dtype == tensor.dtype or not tensor.is_floating_point():
        return False
    original = stored.read()
    return tensor_digest(original) == digest and not find_difference(tensor, original.to(tensor.dtype))


def _require_shapes(manifest: Manifest, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, listed in manifest.shapes().items():
        if (shape := shapes.get(f"{name}.weight", listed)) != listed:
            raise WrongModel(manifest, f"has {name} as {list(shape)}, not {list(listed)}")
