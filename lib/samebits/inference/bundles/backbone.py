"""Checks that a model is the *backbone* of a bundle: the model that the bundle was packed from."""

from __future__ import annotations

import torch
from torch import nn

from samebits.core.bits.digest import tensor_digest
from samebits.core.errors import InputError, some_of
from samebits.core.files.hashing import on_all_cores
from samebits.core.files.model_files import ModelFiles, Progress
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
    listed, state = manifest.backbone.tensors, model.state_dict()
    if any(tensor.is_meta for tensor in state.values()):
        raise InputError("the model is on the meta device: load it first, or pass its folder")
    shared = [name for name in state if name in listed]
    known = {(state[name].device, state[name].data_ptr()) for name in shared}
    odd = [name for name, tensor in state.items() if (tensor.device, tensor.data_ptr()) not in known]
    odd += [name for projection in manifest.projections if (name := f"{projection.name}.weight") not in state]
    if odd:
        raise WrongModel(manifest, f"has other tensors: only one of them has {some_of(odd)}")
    matches = on_all_cores(lambda name: _holds(state[name], listed[name]), shared)
    if changed := [name for name, same in zip(shared, matches, strict=True) if not same]:
        advice = "if it was rounded to a narrower dtype as it was loaded, pass its folder"
        raise WrongModel(manifest, f"differs in {some_of(changed)} ({advice})")
    _require_shapes(manifest, {name: tuple(tensor.shape) for name, tensor in state.items()})


def _holds(tensor: torch.Tensor, digest: str) -> bool:
    """Returns whether the tensor has this digest, or had it before loading widened it without loss."""
    if tensor_digest(tensor) == digest:
        return True
    narrowed = (tensor.to(dtype) for dtype in WEIGHT_DTYPES if tensor.is_floating_point() and dtype != tensor.dtype)
    return any(torch.equal(other.to(tensor.dtype), tensor) and tensor_digest(other) == digest for other in narrowed)


def _require_shapes(manifest: Manifest, shapes: dict[str, tuple[int, ...]]) -> None:
    for projection in manifest.projections:
        if (shape := shapes[f"{projection.name}.weight"]) != projection.shape:
            raise WrongModel(manifest, f"has {projection.name} as {list(shape)}, not {list(projection.shape)}")
