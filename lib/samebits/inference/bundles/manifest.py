"""What a bundle's manifest holds, and the checks that need no other file."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field, StrictBool

from samebits.core.errors import DamagedData, some_of
from samebits.core.files.documents import Count, Digest, FileName, Label, Length, StoredFile, serialize
from samebits.core.files.hashing import listing_digest
from samebits.inference.bundles.component import MAX_LOOPS
from samebits.inference.packed.groups import projection_groups
from samebits.inference.refusals import restated

MANIFEST = "manifest.json"
UNFINISHED = "manifest.json.partial"
COMPONENT = "component.safetensors"
MAX_BYTES = 64 << 20

Loops = Annotated[Length, Field(le=MAX_LOOPS)]


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """The model that a bundle was packed from, with the digest of each of its tensors."""

    name: str
    revision: str | None
    sha256: Digest  # of `tensors`, listed as sha256sum would
    tensors: dict[str, Digest]


@dataclass(frozen=True, kw_only=True)
class Projection:
    """One packed matrix: a layer's shared weight if `loop` is None, and otherwise its variant for that loop."""

    name: Label
    loop: Count | None
    shape: Annotated[tuple[Length, ...], Field(min_length=2, max_length=2)]
    file: FileName

    @property
    def key(self) -> str:
        return self.name if self.loop is None else f"{self.name}.loop_{self.loop}"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    schema: Literal["samebits.bundle/1"] = "samebits.bundle/1"
    status: Literal["complete", "partial"]
    diagnostic: StrictBool
    dtype: Literal["bfloat16", "float16", "float32"]
    group_size: Length
    loops: Loops
    packed_bytes: Count
    component: StoredFile | None
    files: tuple[StoredFile, ...]
    projections: tuple[Projection, ...]
    backbone: Backbone

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def binding(self) -> str:
        """Returns a digest of the manifest without its list of files.

        Each file repeats it in its metadata, so no edit of the manifest goes unseen.
        """
        return hashlib.sha256(serialize(replace(self, files=()))).hexdigest()

    def groups(self) -> dict[str, tuple[str, ...]]:
        return projection_groups(projection.name for projection in self.projections)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {projection.name: projection.shape for projection in self.projections}

    def layout(self, projection: Projection) -> dict[str, torch.Tensor]:
        """Returns a projection's codes and scales by name, on the meta device."""
        rows, columns = projection.shape
        return {
            f"{projection.key}.codes": torch.empty(rows, -(-columns // 2), dtype=torch.uint8, device="meta"),
            f"{projection.key}.scales": torch.empty(
                rows, -(-columns // self.group_size), dtype=self.torch_dtype, device="meta"
            ),
        }

    def bytes_of(self, projection: Projection) -> int:
        return sum(tensor.nbytes for tensor in self.layout(projection).values())


def require_consistent(manifest: Manifest) -> None:
    """Raises DamagedData if the manifest contradicts itself."""
    if manifest.diagnostic != (manifest.status == "partial"):
        raise DamagedData(f"the status {manifest.status!r} contradicts diagnostic={str(manifest.diagnostic).lower()}")
    if listing_digest(manifest.backbone.tensors) != manifest.backbone.sha256:
        raise DamagedData("the backbone's SHA-256 is not that of its listed tensors")
    names = [file.name for file in filter(None, (manifest.component, *manifest.files))]
    for what, listed in (("file", names), ("projection", [projection.key for projection in manifest.projections])):
        if twice := [name for name, times in Counter(listed).items() if times > 1]:
            raise DamagedData(f"duplicate {what}: {some_of(twice)}")
    if odd := sorted({file.name for file in manifest.files} ^ {entry.file for entry in manifest.projections}):
        raise DamagedData(f"the lists of files and of projections disagree on {some_of(odd)}")
    _require_every_projection(manifest)
    if (needed := sum(map(manifest.bytes_of, manifest.projections))) != manifest.packed_bytes:
        raise DamagedData(f"packed_bytes is {manifest.packed_bytes:,}, but the listed shapes need {needed:,}")


def _require_every_projection(manifest: Manifest) -> None:
    with restated(kind=DamagedData):
        groups = projection_groups(name[:-7] for name in manifest.backbone.tensors if name.endswith(".weight"))
    shapes: dict[str, dict[int | None, tuple[int, ...]]] = {name: {} for names in groups.values() for name in names}
    if extra := [entry.key for entry in manifest.projections if entry.name not in shapes]:
        raise DamagedData(f"extra projections, which the backbone lacks: {some_of(extra)}")
    for entry in manifest.projections:
        shapes[entry.name][entry.loop] = entry.shape
    if missing := [name for name, by_loop in shapes.items() if None not in by_loop]:
        raise DamagedData(f"missing projections: {some_of(missing)}")
    for group, names in groups.items():
        selected = any(len(shapes[name]) > 1 for name in names)
        for name in names:
            if selected and shapes[name].keys() != {None, *range(manifest.loops)}:
                raise DamagedData(f"partial loop coverage: {name} needs one variant for each of {manifest.loops} loops")
            if len(set(shapes[name].values())) > 1 or shapes[name][None][1] != shapes[names[0]][None][1]:
                raise DamagedData(f"the shapes listed for {group} do not fit together")
