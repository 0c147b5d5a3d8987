"""Writes a compressed-tensors checkpoint, a few rows of one tensor at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from samebits.core.errors import InputError
from samebits.core.files.atomic import json_bytes, write_atomically
from samebits.core.files.hashing import file_digest, on_all_cores
from samebits.core.files.model_files import ModelFiles, Progress, open_model
from samebits.core.files.sparse import write_into, write_sparse_file
from samebits.core.files.tensor_files import INDEX, StoredTensor
from samebits.inference.bundles.packing import bands, pack_scaled
from samebits.inference.export.folder import CHECKPOINT, SUMS, companions, copying
from samebits.inference.export.plan import Plan, plan_export
from samebits.inference.refusals import restated

_SHARD_BYTES = 4 << 30
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Exported:
    projections: tuple[str, ...]  # the layers that were packed
    packed_bytes: int
    dense_bytes: int
    copied: tuple[str, ...]  # the files that came from the source unchanged, such as the tokenizer's


def write_checkpoint(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    group_size: int = 32,
    dtype: str = "auto",
    revision: str | None = None,
    device: str = "cpu",
    progress: Progress = lambda done, total: None,
) -> Exported:
    """Packs `model`, a folder or a Hugging Face name, into a compressed-tensors checkpoint in the new folder `out`."""
    folder = Path(out)
    CHECKPOINT.require_free(folder)
    source = open_model(model, revision)
    plan = plan_export(source, group_size, dtype)
    copied, shards = companions(model, source), _shards(source, plan)

    with CHECKPOINT.claimed(folder) as finish:
        targets: dict[str, StoredTensor] = {}
        for name, tensors in shards.items():
            targets |= write_sparse_file(folder / name, tensors, {"format": "pt"})
        done, total = 0, sum(tensor.nbytes for tensor in source.tensors.values())
        for name, stored in source.tensors.items():
            is_packed = _is_packed(name, plan)
            for size in _pack(name, stored, targets, plan, device) if is_packed else _copy(name, stored, targets[name]):
                progress(done := done + size, total)
        _write_listings(folder, list(shards), targets)
        with copying(folder, source.folder, copied):
            finish(json_bytes(plan.config))
    dense_bytes = sum(tensor.nbytes for name, tensor in targets.items() if name in source.tensors)
    packed_bytes = sum(tensor.nbytes for tensor in targets.values()) - dense_bytes
    return Exported(tuple(plan.shapes), packed_bytes, dense_bytes, tuple(copied))


def _is_packed(name: str, plan: Plan) -> bool:
    return name.endswith(".weight") and name.removesuffix(".weight") in plan.shapes


def _layout(name: str, stored: StoredTensor, plan: Plan) -> Tensors:
    """Returns what one tensor of the source becomes. Those on the meta device are filled in later."""
    if not _is_packed(name, plan):
        return {name: torch.empty(stored.shape, dtype=plan.dtype if name in plan.cast else stored.dtype, device="meta")}
    rows, columns = stored.shape
    return {
        f"{name}_packed": torch.empty(rows, columns // 8, dtype=torch.int32, device="meta"),
        f"{name}_scale": torch.empty(rows, columns // plan.group_size, dtype=plan.dtype, device="meta"),
        f"{name}_shape": torch.tensor(stored.shape, device="cpu"),
    }


def _shards(source: ModelFiles, plan: Plan) -> dict[str, Tensors]:
    """Returns each file's tensors. They follow the names' order, so the source's own cuts do not matter."""
    shards, filled = [Tensors()], 0
    for name in sorted(source.tensors):
        tensors = _layout(name, source.tensors[name], plan)
        size = sum(tensor.nbytes for tensor in tensors.values())
        if filled and filled + size > _SHARD_BYTES:
            shards, filled = [*shards, {}], 0
        shards[-1] |= tensors
        filled += size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _pack(name: str, stored: StoredTensor, targets: dict[str, StoredTensor], plan: Plan, device: str) -> Iterator[int]:
    """Packs one projection, and yields the source's bytes as it reads them."""
    for row, band in bands(stored, device):
        with restated(f"{name.removesuffix('.weight')}, counting from row {row}: "):
            packed = pack_scaled(band.to(device), None, plan.dtype, plan.group_size).to("cpu")
        # The format also stores code + 8 with the lowest column in the lowest bits, so four bytes are one of its words.
        words = packed.codes.view(torch.int32)
        write_into(targets[f"{name}_packed"], row * words.shape[1], words)
        write_into(targets[f"{name}_scale"], row * packed.scales.shape[1], packed.scales)
        yield band.nbytes


def _copy(name: str, stored: StoredTensor, target: StoredTensor) -> Iterator[int]:
    """Copies one dense tensor in its target's dtype, and yields the source's bytes as it reads them."""
    first = 0
    for piece in stored.pieces():
        values = piece.view(stored.dtype).to(target.dtype)
        if target.dtype != stored.dtype and (values.isinf() & piece.view(stored.dtype).isfinite()).any():
            raise InputError(f"{name} has values that are too large for {target.dtype}: choose another --dtype")
        write_into(target, first, values)
        first += len(piece)
        yield piece.nbytes


def _write_listings(folder: Path, shards: list[str], tensors: dict[str, StoredTensor]) -> None:
    """Writes the shards' digests, which `samebits verify` and sha256sum check, and the index if there are several."""
    digests = on_all_cores(file_digest, [folder / name for name in shards])
    listings = {SUMS: "".join(f"{digest}  {name}\n" for name, digest in zip(shards, digests, strict=True)).encode()}
    if len(shards) > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        weight_map = {name: tensor.path.name for name, tensor in sorted(tensors.items())}
        listings[INDEX] = json_bytes({"metadata": metadata, "weight_map": weight_map})
    for name, content in listings.items():
        write_atomically(folder / name, content)
