"""Packs a model's files into a bundle, a few rows of one tensor at a time."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from samebits.core.bits.digest import start_digest
from samebits.core.bits.elements import dtype_name
from samebits.core.errors import InputError
from samebits.core.files.documents import StoredFile, read_document, serialize
from samebits.core.files.hashing import file_digest, listing_digest, on_all_cores
from samebits.core.files.model_files import ModelFiles, Progress, open_model
from samebits.core.files.sparse import write_into, write_sparse_file
from samebits.core.files.tensor_files import StoredTensor
from samebits.inference.architecture import Loading, meta_model
from samebits.inference.bundles import component as components
from samebits.inference.bundles.component import Component
from samebits.inference.bundles.destination import claimed, require_free, weights_file
from samebits.inference.bundles.fitting import require_installable
from samebits.inference.bundles.manifest import COMPONENT, Backbone, Manifest, Projection, require_consistent
from samebits.inference.packed.groups import projection_groups
from samebits.inference.packed.placement import cannot_be_scaled
from samebits.inference.packed.weight import WEIGHT_DTYPES, PackedWeight, pack
from samebits.inference.refusals import restated

_FILE_BYTES = 16 << 20  # small enough that every core has files to hash
_BAND_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 22}
_HASHING_SHARE = 0.2  # of the progress bar
_DTYPES = {dtype_name(dtype): dtype for dtype in WEIGHT_DTYPES}


@dataclass(frozen=True)
class Written:
    manifest: Manifest
    sha256: str  # of the manifest's file
    dense_bytes: int  # of the model's tensors that the bundle does not replace


def write_bundle(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    component: str | os.PathLike[str] | None = None,
    group_size: int = 32,
    dtype: str = "auto",
    revision: str | None = None,
    device: str = "cpu",
    progress: Progress = lambda done, total: None,
) -> Written:
    """Packs every projection of `model`, a folder or a Hugging Face name, into the new folder `out`."""
    folder = Path(out)
    require_free(folder)
    calibration, content = None, b""
    if component is not None:
        content = read_document(Path(component), components.MAX_BYTES)
        calibration = components.parse_component(Path(component), memoryview(bytearray(content)))
    source = open_model(model, revision)
    plan = plan_bundle(source, calibration, group_size, dtype)
    if (architecture := meta_model(source, plan.torch_dtype)) is not None:
        with restated(f"{source.name} cannot be packed: "):
            loading = Loading(architecture, source.tensors)
            for name, origin in require_installable(loading, source, plan.shapes(), plan.torch_dtype).items():
                if calibration is not None and origin.rows is not None:
                    raise InputError(cannot_be_scaled(name, origin))

    with claimed(folder) as finish:
        digests = source.digests(lambda done, total: progress(_HASHING_SHARE * done / max(total, 1), 1))
        plan = replace(plan, backbone=replace(plan.backbone, sha256=listing_digest(digests), tensors=digests))
        if calibration is not None:
            _require_same_model(calibration, plan.backbone)
            listed = StoredFile(name=COMPONENT, bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
            plan = replace(plan, component=listed)
            (folder / COMPONENT).write_bytes(content)
        paths = _write_weights(folder, plan, source, calibration, device, progress)
        files = [
            StoredFile(name=path.name, bytes=path.stat().st_size, sha256=digest)
            for path, digest in zip(paths, on_all_cores(file_digest, paths), strict=True)
        ]
        manifest = replace(plan, files=tuple(files))
        require_consistent(manifest)
        finish(document := serialize(manifest))
    packed = {f"{name}.weight" for name in manifest.shapes()}
    dense_bytes = sum(tensor.nbytes for name, tensor in source.tensors.items() if name not in packed)
    return Written(manifest, hashlib.sha256(document).hexdigest(), dense_bytes)


def pack_scaled(dense: torch.Tensor, scaling: torch.Tensor | None, dtype: torch.dtype, group_size: int) -> PackedWeight:
    """Packs a weight with the inverse of its input scaling: divided in float32, rounded to `dtype`, then packed."""
    dense = dense.to(dtype)
    return pack(dense if scaling is None else dense / scaling.to(dense.device), group_size)


def bands(stored: StoredTensor, device: str) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields a matrix in runs of rows that suit `device`, each with its first row. The next overwrites each."""
    columns = stored.shape[1]
    rows = max(1, _BAND_ELEMENTS[torch.device(device).type] // columns)
    for number, piece in enumerate(stored.pieces(rows * columns * stored.dtype.itemsize)):
        yield number * rows, piece.view(stored.dtype).view(-1, columns)


def plan_bundle(source: ModelFiles, calibration: Component | None, group_size: int, dtype: str) -> Manifest:
    """Returns the manifest without its digests, or refuses the model."""
    if type(group_size) is not int or not 0 < group_size <= 1 << 24:
        raise InputError(f"the group size must be from 1 to 2^24, not {group_size!r}")
    if "quantization_config" in source.config:
        raise InputError(f"{source.name} is already quantized: pack its source, or check it with `samebits verify`")
    weights = source.weights
    groups = projection_groups(weights)
    for group, names in groups.items():
        for name in names:
            stored = weights[name]
            if stored.dtype not in WEIGHT_DTYPES or len(stored.shape) != 2 or 0 in stored.shape:
                raise InputError(f"{name} is {stored.dtype} {list(stored.shape)}, not a matrix of 16 or 32-bit floats")
            if stored.shape[1] != weights[names[0]].shape[1] or max(stored.shape) > 1 << 24:
                raise InputError(f"{group}: its projections must be of one width, and no side longer than 2^24")
    chosen: Any = _choose_dtype(dtype, source, {weights[name].dtype for names in groups.values() for name in names})
    loops, partial = _count_loops(source, calibration), calibration is not None and not calibration.full_run
    if calibration is not None:
        widths = {group: weights[names[0]].shape[1] for group, names in groups.items()}
        calibration.require_cover(widths, loops, _DTYPES[chosen])

    plan = Manifest(
        status="partial" if partial else "complete", diagnostic=partial, dtype=chosen, group_size=group_size,
        loops=loops, packed_bytes=0, component=None, files=(), projections=(),
        backbone=Backbone(name=source.name, revision=source.revision, sha256="", tensors={}),
    )  # fmt: skip
    selected = calibration.selected if calibration else set()
    projections, number, filled, total = [], 0, 0, 0
    for group in sorted(groups):
        for name in groups[group]:
            for loop in (None, *range(loops if group in selected else 0)):
                if filled >= _FILE_BYTES:
                    number, filled = number + 1, 0
                projections.append(
                    Projection(name=name, loop=loop, shape=weights[name].shape, file=weights_file(number))
                )
                size = plan.bytes_of(projections[-1])
                filled, total = filled + size, total + size
    return replace(plan, projections=tuple(projections), packed_bytes=total)


def _choose_dtype(asked: str, source: ModelFiles, stored: set[torch.dtype]) -> str:
    """Returns the dtype's name. For `auto` it is the config's, or else the tensors', as in transformers."""
    if asked == "auto":
        stated = source.config.get("dtype") or source.config.get("torch_dtype")
        if not stated and len(stored) > 1:
            raise InputError(f"the projections of {source.name} have several dtypes: choose one with --dtype")
        asked = str(stated or dtype_name(*stored))
    if asked not in _DTYPES:
        raise InputError(f"the dtype must be auto or one of {', '.join(_DTYPES)}, not {asked!r}")
    return asked


def _count_loops(source: ModelFiles, calibration: Component | None) -> int:
    calibrated = calibration.loops if calibration else None
    loops = source.config.get("total_ut_steps", calibrated or 1)
    if type(loops) is not int or not 0 < loops <= components.MAX_LOOPS:
        raise InputError(f"the number of loops must be from 1 to {components.MAX_LOOPS}, not {loops!r}")
    if calibrated not in (None, loops):
        raise InputError(f"the component covers {calibrated} loops, and {source.name} runs {loops} (total_ut_steps)")
    return loops


def _require_same_model(calibration: Component, backbone: Backbone) -> None:
    if calibration.revision not in (backbone.revision, backbone.sha256):
        commit = f"commit {backbone.revision} and " if backbone.revision else "no known commit, and "
        raise InputError(
            f"the component was calibrated for {calibration.model} at revision {calibration.revision}, "
            f"but {backbone.name} has {commit}the backbone SHA-256 {backbone.sha256}"
        )


def _write_weights(
    folder: Path, plan: Manifest, source: ModelFiles, calibration: Component | None, device: str, progress: Progress
) -> list[Path]:
    by_file: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    variants: dict[str, list[Projection]] = defaultdict(list)
    for entry in plan.projections:
        by_file[entry.file] |= plan.layout(entry)
        variants[entry.name].append(entry)
    targets: dict[str, StoredTensor] = {}
    metadata = {"binding": plan.binding()}
    for file, layout in by_file.items():
        targets |= write_sparse_file(folder / file, layout, metadata)

    group_of, done = {name: group for group, names in plan.groups().items() for name in names}, 0
    for name, entries in variants.items():
        stored, dtype = source.tensors[f"{name}.weight"], plan.torch_dtype
        scalings = [
            calibration.scaling(group_of[name], entry.loop, dtype) if calibration else None for entry in entries
        ]
        digest = start_digest(stored.dtype, stored.shape)
        for row, on_host in bands(stored, device):
            digest.update(on_host.view(torch.uint8).numpy().data)
            band = on_host.to(device)
            for entry, scaling in zip(entries, scalings, strict=True):
                with restated(f"{entry.key}, counting from row {row}: "):
                    packed = pack_scaled(band, scaling, dtype, plan.group_size).to("cpu")
                write_into(targets[f"{entry.key}.codes"], row * packed.codes.shape[1], packed.codes)
                write_into(targets[f"{entry.key}.scales"], row * packed.scales.shape[1], packed.scales)
                done += packed.nbytes
            progress(_HASHING_SHARE + (1 - _HASHING_SHARE) * done / plan.packed_bytes, 1)
        if digest.hexdigest() != plan.backbone.tensors[f"{name}.weight"]:
            raise InputError(f"{stored.path} changed while it was being packed")
    return [folder / file for file in by_file]
