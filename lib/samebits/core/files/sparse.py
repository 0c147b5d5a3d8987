"""Writes safetensors files whose tensors are filled in later. Bytes that are never written take no disk space."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from samebits.core.files.atomic import naming
from samebits.core.files.tensor_files import DTYPES, StoredTensor, read_header

_NAME_OF = {dtype: name for name, dtype in DTYPES.items()}


def write_sparse_file(
    path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None
) -> dict[str, StoredTensor]:
    """Writes a new file, and returns where each tensor lies. A meta tensor is left as a hole for `write_into`.

    Wider dtypes come first, as in the safetensors library's own files, so that every tensor is aligned.
    """
    entries, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        entries[name] = {
            "dtype": _NAME_OF[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.nbytes),
        }
        end += tensor.nbytes
    header = json.dumps({"__metadata__": dict(metadata), **entries} if metadata else entries).encode()
    header += b" " * (-len(header) % 8)
    with naming(path), path.open("x+b") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
        stored = read_header(path, file)
    for name, tensor in tensors.items():
        if not tensor.is_meta:
            write_into(stored[name], 0, tensor)
    return stored


def write_into(stored: StoredTensor, first_element: int, values: torch.Tensor) -> None:
    """Writes `values` into a stored tensor, from its row-major element `first_element` on."""
    with naming(stored.path), stored.path.open("r+b") as file:
        file.seek(stored.offset + first_element * stored.dtype.itemsize)
        file.write(values.reshape(-1).view(torch.uint8).numpy().data)
