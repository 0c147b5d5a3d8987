"""Reads a bundle's files. Whatever it hands out was parsed from the very bytes that it hashed."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from pathlib import Path

from samebits.core.errors import DamagedData, InputError, some_of
from samebits.core.files.documents import StoredFile, parse, read_document
from samebits.core.files.hashing import read_verified
from samebits.core.files.tensor_files import tensors_in
from samebits.inference.bundles import manifest as manifests
from samebits.inference.bundles.component import Component, parse_component
from samebits.inference.bundles.manifest import MANIFEST, UNFINISHED, Manifest, Projection
from samebits.inference.packed.weight import PackedWeight
from samebits.inference.refusals import restated


class BundleReader:
    """Opens a bundle and checks its manifest. If `sha256` is given, it is checked before anything is parsed."""

    def __init__(self, folder: Path, sha256: str | None = None) -> None:
        if not (folder / MANIFEST).is_file():
            cause = "its pack was interrupted, or is still running" if (folder / UNFINISHED).exists() else "no bundle"
            raise InputError(f"{folder} has no {MANIFEST}: {cause}" if folder.is_dir() else f"{folder} is not a folder")
        content = read_document(folder / MANIFEST, manifests.MAX_BYTES)
        self.folder, self.sha256 = folder, hashlib.sha256(content).hexdigest()
        if sha256 is not None and sha256.strip().lower() != self.sha256:
            raise DamagedData(f"the manifest has the SHA-256 {self.sha256}, not {sha256}")
        self.manifest = parse(Manifest, content, folder / MANIFEST)
        manifests.require_consistent(self.manifest)
        self._binding = self.manifest.binding()
        self._held_by: dict[str, list[Projection]] = defaultdict(list)
        for projection in self.manifest.projections:
            self._held_by[projection.file].append(projection)

    def component(self) -> Component | None:
        """Returns the bundle's calibration, checked against the manifest, or None if it has none."""
        manifest = self.manifest
        looped = {projection.name for projection in manifest.projections if projection.loop is not None}
        if manifest.component is None:
            if looped or manifest.diagnostic:
                raise DamagedData("the manifest lists no component, and only one gives variants or a partial status")
            return None
        content, groups, shapes = read_verified(self.folder, manifest.component), manifest.groups(), manifest.shapes()
        with restated(kind=DamagedData):
            component = parse_component(Path(manifest.component.name), content)
            widths = {group: shapes[names[0]][1] for group, names in groups.items()}
            component.require_cover(widths, manifest.loops, manifest.torch_dtype)
        if component.revision not in (manifest.backbone.revision, manifest.backbone.sha256):
            raise DamagedData(f"the component was calibrated for another model: {component.model}")
        if component.full_run == manifest.diagnostic:
            raise DamagedData(f"the status {manifest.status!r} contradicts the component's full_run")
        if odd := sorted(component.selected ^ {group for group, names in groups.items() if names[0] in looped}):
            raise DamagedData(f"the manifest and the component disagree on whether {some_of(odd)} differs by loop")
        return component

    def weights(self, file: StoredFile) -> dict[Projection, PackedWeight]:
        """Returns the weights in one file, checked against the manifest."""
        manifest, content = self.manifest, read_verified(self.folder, file)
        with restated(kind=DamagedData):
            tensors, metadata = tensors_in(Path(file.name), content)
        wanted = {name: like for entry in self._held_by[file.name] for name, like in manifest.layout(entry).items()}
        if odd := sorted(tensors.keys() ^ wanted.keys()):
            raise DamagedData(f"{file.name} and the manifest disagree on whether it holds {some_of(odd)}")
        for name, like in wanted.items():
            if (tensors[name].dtype, tensors[name].shape) != (like.dtype, like.shape):
                found, listed = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (tensors[name], like))
                raise DamagedData(f"{name} is {found}, and the manifest needs {listed}")
        if metadata.get("binding") != self._binding:
            raise DamagedData(f"{file.name} was written for another manifest: this one was edited, or the file moved")

        weights = {}
        for entry in self._held_by[file.name]:
            codes, scales = tensors[f"{entry.key}.codes"], tensors[f"{entry.key}.scales"]
            weights[entry] = PackedWeight(codes, scales, (entry.shape[0], entry.shape[1]), manifest.group_size)
            with restated(f"{entry.key}: ", DamagedData):
                weights[entry].require_finite()
        return weights
