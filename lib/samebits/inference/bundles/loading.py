"""The loader: a bundle's weights, or a refusal."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from samebits.core.errors import InputError
from samebits.core.files.hashing import file_digest, on_all_cores
from samebits.core.files.model_files import find_folder, open_model
from samebits.inference.bundles.backbone import require_same_files, require_same_module
from samebits.inference.bundles.manifest import Manifest
from samebits.inference.bundles.reading import BundleReader
from samebits.inference.packed.groups import GroupWeights
from samebits.inference.packed.placement import StoredWeights
from samebits.inference.packed.weight import PackedWeight, concat_rows

DIAGNOSTIC = "the bundle is diagnostic, because its calibration was only a partial run"


@dataclass(frozen=True)
class Bundle:
    weights: dict[str, GroupWeights]
    manifest: Manifest
    sha256: str  # of the manifest, which holds every file's digest

    @property
    def loops(self) -> int:
        return self.manifest.loops

    @property
    def diagnostic(self) -> bool:
        return self.manifest.diagnostic


def load_bundle(
    folder: str | os.PathLike[str],
    model: nn.Module | str | os.PathLike[str],
    *,
    component: str | os.PathLike[str] | None = None,
    sha256: str | None = None,
    allow_diagnostic: bool = False,
) -> Bundle:
    """Returns a bundle's weights, after verifying its files and that it was packed from `model`.

    `model` is the loaded model, its folder or its Hugging Face name. `component` and `sha256` pin the calibration's
    file and the manifest's digest.
    """
    reader = BundleReader(find_folder(folder), sha256)
    manifest, calibration = reader.manifest, reader.component()
    if manifest.diagnostic and not allow_diagnostic:
        raise InputError(f"{DIAGNOSTIC}: pass allow_diagnostic=True to load it all the same")
    if component is not None and file_digest(Path(component)) != (manifest.component and manifest.component.sha256):
        raise InputError(f"the bundle was not packed with the component {component}")
    parts = {
        (projection.name, projection.loop): weight
        for weights in on_all_cores(reader.weights, manifest.files)
        for projection, weight in weights.items()
    }
    if isinstance(model, nn.Module):
        require_same_module(manifest, model)
    else:
        require_same_files(manifest, open_model(model))

    def fused(names: tuple[str, ...], loop: int | None) -> PackedWeight:
        return concat_rows(parts.pop((name, loop)) for name in names)  # a file is freed with its last part

    weights = StoredWeights(manifest.backbone.tensors, manifest.shapes())
    for group, names in manifest.groups().items():
        loops = range(manifest.loops if (names[0], 0) in parts else 0)
        weights[group] = GroupWeights(fused(names, None), tuple(fused(names, loop) for loop in loops))
        if calibration is not None:
            shared, *by_loop = (calibration.scaling(group, loop, manifest.torch_dtype) for loop in (None, *loops))
            weights[group] = replace(weights[group], input_scaling=shared, loop_scalings=tuple(by_loop))
    return Bundle(weights, manifest, reader.sha256)
