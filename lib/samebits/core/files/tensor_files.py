"""Where each tensor of a safetensors file lies.

The safetensors library hands out whole tensors but no offsets, and bounded memory needs the offsets.
"""

from __future__ import annotations

import json
import math
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from samebits.core.bits.digest import start_digest
from samebits.core.bits.elements import word_dtype
from samebits.core.bits.pieces import PIECE_BYTES
from samebits.core.errors import InputError
from samebits.core.files.documents import parse, read_document, without_repeats
from samebits.core.files.hashing import CACHED_BYTES

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 64

DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16, "I16": torch.int16,
    "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64, "I64": torch.int64,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F4": torch.float4_e2m1fn_x2,
}  # fmt: skip


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self, piece_bytes: int = PIECE_BYTES) -> Iterator[torch.Tensor]:
        """Yields its elements in order, as integers of their width. Each piece is overwritten by the next."""
        buffer = torch.empty(min(self.nbytes, piece_bytes), dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.nbytes, piece_bytes):
                piece = buffer[: self.nbytes - start]
                if file.readinto(piece.numpy().data) != len(piece):
                    raise InputError(f"{self.path} became shorter while it was being read")
                yield piece.view(word_dtype(self.dtype))

    def read(self) -> torch.Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        (whole,) = self.pieces(self.nbytes)
        return whole.view(self.dtype).view(self.shape)

    def rows(self, start: int, stop: int) -> StoredTensor:
        row_bytes = self.nbytes // max(1, self.shape[0])
        shape = (min(stop, self.shape[0]) - start, *self.shape[1:])
        return StoredTensor(self.path, self.dtype, shape, self.offset + start * row_bytes)

    def digest(self) -> str:
        """Returns what `tensor_digest` gives for the tensor itself."""
        digest = start_digest(self.dtype, self.shape)
        for piece in self.pieces(4 * CACHED_BYTES):
            digest.update(piece.numpy().data)
        return digest.hexdigest()


def read_header(path: Path, file: BinaryIO) -> dict[str, StoredTensor]:
    """Returns where the tensors of an open file lie, and refuses a file that they do not fill exactly."""
    return _parse_header(path, os.fstat(file.fileno()).st_size, lambda count: os.pread(file.fileno(), count, 0))[0]


def tensors_in(path: Path, content: memoryview) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Returns the tensors and the metadata of a file that is in memory. Aligned tensors are views of `content`."""
    stored, metadata = _parse_header(path, len(content), lambda count: bytes(content[:count]))
    whole, tensors = torch.frombuffer(content, dtype=torch.uint8), {}
    for name, tensor in stored.items():
        part = whole[tensor.offset : tensor.offset + tensor.nbytes]
        aligned = part.clone() if tensor.offset % tensor.dtype.itemsize else part
        tensors[name] = aligned.view(tensor.dtype).view(tensor.shape)
    return tensors, metadata


def _parse_header(
    path: Path, size: int, first_bytes: Callable[[int], bytes]
) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    start = first_bytes(9)
    if start == b"version h":
        raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{":
        raise InputError(f"{path} is not a safetensors file")
    if length > MAX_HEADER_BYTES:
        raise InputError(f"{path} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    if 8 + length > size:
        raise InputError(f"{path} is truncated: it ends inside its header")
    try:
        header = json.loads(first_bytes(8 + length)[8:], object_pairs_hook=without_repeats)
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors = {name: _stored_tensor(path, name, entry, 8 + length) for name, entry in header.items()}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} has a header that cannot be used: {error}") from error

    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise InputError(f"{path} has a gap or an overlap before tensor {name!r}")
        end += tensor.nbytes
    if end != size:
        problem = "is truncated" if size < end else "has bytes after its last tensor"
        raise InputError(f"{path} {problem}: its header describes {end:,} bytes, and it holds {size:,}")
    return tensors, metadata


def _stored_tensor(path: Path, name: str, entry: dict[str, Any], data_start: int) -> StoredTensor:
    shape, (begin, end) = list(entry["shape"]), entry["data_offsets"]
    if entry["dtype"] not in DTYPES:
        raise ValueError(f"tensor {name!r} has dtype {entry['dtype']}, which torch lacks")
    if len(shape) > MAX_DIMENSIONS or not all(type(n) is int and n >= 0 for n in (*shape, begin, end)):
        raise ValueError(f"tensor {name!r} has an impossible shape or offset")
    if entry["dtype"] == "F4" and shape:  # the file counts nibbles, torch counts pairs
        shape[-1] //= 2
    tensor = StoredTensor(path, DTYPES[entry["dtype"]], tuple(shape), data_start + begin)
    if tensor.nbytes != end - begin:
        raise ValueError(f"tensor {name!r} has {end - begin:,} bytes, and its shape needs {tensor.nbytes:,}")
    return tensor


@dataclass(frozen=True)
class _Index:
    weight_map: dict[str, str]


def read_index(path: Path) -> dict[str, str]:
    """Returns the name of each tensor's file, from the index of a sharded checkpoint."""
    return parse(_Index, read_document(path, 64 << 20), path).weight_map


def tensor_files(folder: Path) -> list[Path]:
    """Returns the safetensors files that lie in the folder itself."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    if not (found := sorted(filter(is_tensor_file, folder.iterdir()))):
        raise InputError(f"{folder} holds no .safetensors file")
    return list(map(require_regular_file, found))


def is_tensor_file(path: Path) -> bool:
    """Returns whether it is named as one. Hidden files, such as macOS's `._` companions, are not."""
    return path.suffix.lower() == ".safetensors" and path.name[0] != "." and not path.is_dir()


def require_regular_file(path: Path) -> Path:
    """Returns the path, and refuses a FIFO, a socket or a device, which could block as soon as it is opened."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError(f"{path} is not a regular file")
    return path
