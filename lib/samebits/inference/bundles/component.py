"""A component: the input scalings that a user's calibration found, and what they were found for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import safetensors.torch
import torch
from pydantic import Field, with_config

from samebits.core.errors import InputError, some_of
from samebits.core.files.atomic import write_atomically
from samebits.core.files.documents import Label, matching, validated
from samebits.core.files.hashing import listing_digest
from samebits.core.files.model_files import open_model
from samebits.core.files.tensor_files import tensors_in

SCHEMA = "samebits.component/1"
MAX_BYTES = 1 << 30
MAX_LOOPS = 1024
_REVISION = "a whole commit hash, or the backbone's SHA-256 that samebits.write_component fills in"
_Flag = Annotated[str, matching("(?i)true|false", "true or false")]


@dataclass(frozen=True)
class Component:
    model: str
    revision: str
    full_run: bool
    loops: int | None
    scalings: dict[tuple[str, int | None], torch.Tensor]  # by group and loop; loop None is the shared weight

    @property
    def selected(self) -> set[str]:
        """Returns the groups that have a scaling for each loop."""
        return {group for group, loop in self.scalings if loop is not None}

    def scaling(self, group: str, loop: int | None, dtype: torch.dtype) -> torch.Tensor:
        """Returns a scaling as packing and dispatch both use it: rounded once, to the weight's dtype."""
        return self.scalings[group, loop].to(dtype, copy=True)

    def require_cover(self, widths: Mapping[str, int], loops: int, dtype: torch.dtype) -> None:
        """Refuses the component unless it has a usable scaling for exactly the groups in `widths`.

        A selected group needs one for every loop.
        """
        extra = sorted({group for group, _ in self.scalings} - widths.keys())
        missing = [group for group in widths if (group, None) not in self.scalings]
        problems = [f"no scaling for {some_of(missing)}"] * bool(missing)
        problems += [f"{some_of(extra)}, which the model lacks"] * bool(extra)
        if problems:
            raise InputError(f"the component has {'; and it has '.join(problems)}")
        for (group, loop), stored in self.scalings.items():
            where = f"the component's {_key(group, loop)}"
            if loop is not None and loop >= loops:
                raise InputError(f"{where} is for a loop that never runs: the model has {loops}, counted from 0")
            if stored.shape != (widths[group],) or not stored.is_floating_point():
                raise InputError(f"{where} must be {widths[group]} floats, not {stored.dtype} {list(stored.shape)}")
            scaling = self.scaling(group, loop, dtype)
            if not (scaling.isfinite() & (scaling > 0)).all():
                raise InputError(f"{where} must be positive and finite in {dtype}")
        for group in sorted(self.selected):
            if absent := [str(loop) for loop in range(loops) if (group, loop) not in self.scalings]:
                raise InputError(f"the component covers only some loops of {group}: it lacks loop {some_of(absent)}")


@with_config(str_strip_whitespace=True)
@dataclass(frozen=True)
class _Metadata:
    """A component's metadata. It is lenient, because safetensors stores only text and users write it by hand."""

    schema: Annotated[str, matching(f"(?i){SCHEMA}", SCHEMA)]
    completed: _Flag
    full_run: _Flag
    model: Label
    revision: Annotated[str, matching("(?i)[0-9a-f]{40}|[0-9a-f]{64}", _REVISION)]
    loops: Annotated[int, Field(ge=1, le=9999)] | None = None


def parse_component(path: Path, content: memoryview) -> Component:
    tensors, stored = tensors_in(path, content)
    metadata = validated(_Metadata, stored, f"the metadata of the component {path}")
    if metadata.completed.lower() == "false":
        raise InputError(f"{path} says that its calibration did not complete, so it cannot be packed")
    scalings: dict[tuple[str, int | None], torch.Tensor] = {}
    for name, tensor in tensors.items():
        variant = re.fullmatch(r"(.*)\.loop_(0|[1-9][0-9]{0,5})", name)
        scalings[(variant[1], int(variant[2])) if variant else (name, None)] = tensor
    full_run = metadata.full_run.lower() == "true"
    return Component(metadata.model, metadata.revision.lower(), full_run, metadata.loops, scalings)


def write_component(
    path: str | os.PathLike[str],
    model: str | os.PathLike[str],
    scalings: Mapping[str, torch.Tensor],
    loop_scalings: Mapping[str, Sequence[torch.Tensor]] | None = None,
    *,
    completed: bool,
    full_run: bool,
    revision: str | None = None,
) -> None:
    """Stores a calibration of `model`, a folder or a Hugging Face name. An existing file is never overwritten."""
    files = open_model(model, revision)
    tensors = dict(scalings)
    metadata = {
        "schema": SCHEMA,
        "model": files.name,
        "revision": listing_digest(files.digests()),
        "completed": str(bool(completed)).lower(),
        "full_run": str(bool(full_run)).lower(),
    }
    for group, variants in (loop_scalings or {}).items():
        tensors |= {_key(group, loop): scaling for loop, scaling in enumerate(variants)}
        metadata["loops"] = str(len(variants))
    owned = {name: torch.as_tensor(tensor).detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(Path(path), safetensors.torch.save(owned, metadata), overwrite=False)


def _key(group: str, loop: int | None) -> str:
    return group if loop is None else f"{group}.loop_{loop}"
