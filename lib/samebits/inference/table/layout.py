"""Finds a table's shards among the files of a folder, and refuses a table that is not whole."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from samebits.core.errors import InputError
from samebits.core.files.tensor_files import INDEX, StoredTensor, read_index

ROW_DTYPES = (torch.float8_e4m3fn, torch.bfloat16)


@dataclass(frozen=True)
class TableLayout:
    shards: list[StoredTensor]  # by number
    scale: StoredTensor | None

    @property
    def rows(self) -> int:
        return sum(shard.shape[0] for shard in self.shards)


def find_layout(folder: Path, prefix: str, tensors: Iterable[tuple[str, StoredTensor]]) -> TableLayout:
    shard_name = re.compile(rf"{re.escape(prefix)}\.shard_([0-9]{{1,9}})\.weight")
    found: dict[int | str, StoredTensor] = {}
    others = set()
    for name, tensor in tensors:
        if match := shard_name.fullmatch(name):
            key: int | str = int(match[1])
        elif name == f"{prefix}.weight_scale":
            key = "scale"
        else:
            others.add(name.removesuffix(".shard_0.weight") if name.endswith(".shard_0.weight") else "")
            continue
        if key in found:
            raise InputError(f"{name} is a duplicate: it is in both {found[key].path.name} and {tensor.path.name}")
        found[key] = tensor
    scale = found.pop("scale", None)
    if not found:
        known = f"; it has tables named {', '.join(sorted(others - {''})[:5])}" if others - {""} else ""
        raise InputError(f"{folder} has no tensor {prefix}.shard_0.weight{known}")

    # Nothing in the shards shows that the last one is missing, but a checkpoint's index does.
    indexed = read_index(folder / INDEX) if (folder / INDEX).exists() else {}
    listed = [int(match[1]) for match in map(shard_name.fullmatch, indexed) if match]
    for number in range(max([len(found) - 1, *listed]) + 1):
        if number not in found:
            raise InputError(f"{prefix}.shard_{number}.weight is missing from {folder}")
    shards = [found[number] for number in range(len(found))]
    _require_regular(prefix, shards)
    if scale is None and shards[0].dtype is torch.float8_e4m3fn:
        raise InputError(f"{prefix}.weight_scale is missing from {folder}")
    if scale is not None and (scale.dtype is not torch.float32 or math.prod(scale.shape) != 1):
        raise InputError(f"{prefix}.weight_scale must be one float32, not {scale.dtype} {list(scale.shape)}")
    return TableLayout(shards, scale)


def _require_regular(prefix: str, shards: list[StoredTensor]) -> None:
    first = shards[0]
    if first.dtype not in ROW_DTYPES or len(first.shape) != 2 or not first.nbytes:
        raise InputError(
            f"{prefix}.shard_0.weight must be E4M3 or bfloat16 [rows, width], not {first.dtype} {list(first.shape)}"
        )
    # The shards are full up to one that may be short; rounding up can leave empty ones after it.
    last_used = max(number for number, shard in enumerate(shards) if shard.nbytes)
    for number, shard in enumerate(shards):
        fits = shard.shape == first.shape if number < last_used else shard.shape <= first.shape
        if shard.dtype != first.dtype or shard.shape[1:] != first.shape[1:] or not fits:
            raise InputError(
                f"{prefix}.shard_{number}.weight is {shard.dtype} {list(shard.shape)}, and shard 0 is {first.dtype} "
                f"{list(first.shape)}: shards must be alike, except that the last may have fewer rows"
            )
