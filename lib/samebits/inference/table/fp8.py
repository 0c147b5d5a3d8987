"""Looks rows up straight from sharded safetensors files."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from samebits.core.errors import InputError
from samebits.core.files.tensor_files import tensor_files
from samebits.inference.launcher import raw_stream
from samebits.inference.table.layout import find_layout
from samebits.inference.table.mapped import MappedFile

OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FILES_ALWAYS_CHECKED = 16
_ROWS_WORTH_THREADS = 256
_NOWHERE = 1 << 62  # the offset of an id that is out of range; the gather refuses it

# Takes a table's `placement` and a pinned buffer, and launches a kernel that fills the buffer with rows' offsets.
Locate = Callable[[torch.Tensor, torch.Tensor], None]


class Staging(NamedTuple):
    """Pinned buffers for one lookup. Their views are made beforehand, since a view costs as much as the gather."""

    offsets: torch.Tensor
    rows: torch.Tensor
    arrays: tuple[np.ndarray, np.ndarray]
    stream: torch.Stream

    @classmethod
    def of(cls, shape: tuple[int, ...], width: int, dtype: torch.dtype, gpu: torch.device) -> Staging:
        offsets = torch.empty(math.prod(shape), dtype=torch.int64, device="cpu", pin_memory=True)
        rows = torch.empty((*shape, width), dtype=dtype, device="cpu", pin_memory=True)
        arrays = offsets.numpy(), rows.view(torch.uint8).numpy().reshape(len(offsets), -1)
        return cls(offsets, rows, arrays, torch.accelerator.current_stream(gpu.index))


class Fp8Table:
    """A table on disk. `table(ids)` gives the stored rows, on the ids' device. Only the page cache is resident.

    `rows`, if given, is the row count that the table must have.
    """

    def __init__(self, folder: str | os.PathLike[str], prefix: str, *, rows: int | None = None) -> None:
        files = {path: MappedFile(path) for path in tensor_files(Path(folder))}
        layout = find_layout(Path(folder), prefix, (item for file in files.values() for item in file.tensors.items()))
        if rows not in (None, layout.rows):
            raise InputError(f"table {prefix} has {layout.rows:,} rows in {len(layout.shards)} shards, not {rows:,}")
        self.rows, self.dtype = layout.rows, layout.shards[0].dtype
        self._rows_per_shard, self.width = layout.shards[0].shape
        self.row_bytes = self.width * self.dtype.itemsize

        self._scale_files = [files[layout.scale.path]] if layout.scale else []
        self.scale = 1.0
        if layout.scale:
            self.scale = np.frombuffer(self._scale_files[0].bytes, np.float32, 1, layout.scale.offset).item()
        if not math.isfinite(self.scale):
            raise InputError(f"{prefix}.weight_scale is {self.scale}")
        self._scale_in = {
            dtype: torch.tensor(self.scale, dtype=torch.float32).to(dtype).item() for dtype in OUTPUT_DTYPES
        }
        every_code = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn)
        self._value_of_code = {dtype: self._scaled(every_code, dtype) for dtype in OUTPUT_DTYPES}

        shards = [shard for shard in layout.shards if shard.nbytes]
        addresses = np.array([files[shard.path].bytes.ctypes.data + shard.offset for shard in shards])
        # One view spans all the mappings, and has a row starting at every byte. Only rows of shards are ever read,
        # so the gaps do no harm, and a lookup is a single gather however many files it touches.
        base, span = int(addresses.min()), int(np.ptp(addresses)) + shards[0].nbytes
        memory, starts = (ctypes.c_char * span).from_address(base), span - self.row_bytes + 1
        self._view = torch.frombuffer(memory, dtype=torch.uint8).as_strided((starts, self.row_bytes), (1, 1))
        self._row_type = np.dtype((np.void, self.row_bytes))
        self._numpy_view = np.ndarray((starts,), self._row_type, memoryview(memory), strides=(1,))
        self._shift_of_shard = addresses - base - np.arange(len(shards)) * shards[0].nbytes
        self._placements: dict[torch.device, torch.Tensor] = {}
        self._spare_staging: dict[object, Staging] = {}

        used = {*self._scale_files, *(files[shard.path] for shard in layout.shards)}
        self._files = sorted(used, key=lambda file: file.bytes.ctypes.data)
        self._file_offsets = np.array([file.bytes.ctypes.data - base for file in self._files])

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns the rows [*ids.shape, width] in the table's dtype."""
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int64, torch.int32):
            raise InputError(f"ids must be an int64 or int32 tensor, not {getattr(ids, 'dtype', type(ids).__name__)}")
        try:
            if ids.is_cuda and ids.numel():
                from samebits.inference.table.transfer_kernels import locate

                return self.rows_on_gpu(partial(locate, ids), ids.shape, ids.device)
            rows = torch.empty((ids.numel(), self.row_bytes), dtype=torch.uint8, device="cpu")
            self.gather(self._locate(ids.cpu().long().numpy().reshape(-1)), rows.numpy())
        except IdOutOfRange:
            wrong = int(ids[(ids < 0) | (ids.long() >= self.rows)][0])
            raise IdOutOfRange(f"id {wrong} is out of range: the table has {self.rows:,} rows") from None
        return rows.to(ids.device).view(self.dtype).view(*ids.shape, self.width)

    def rows_on_gpu(self, locate: Locate, shape: tuple[int, ...], gpu: torch.device) -> torch.Tensor:
        """Looks up ids of this shape that lie on the GPU. `locate` writes their offsets to the host."""
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a lookup needs the host, so it cannot be captured: use NGramEmbedding, or a break")
        # The last call's buffers are reused only on the same stream. The gather waits for that stream, so their
        # last upload is over before they are written again.
        key = (shape, gpu, raw_stream(gpu.index))
        staging = self._spare_staging.pop(key, None) or Staging.of(shape, self.width, self.dtype, gpu)
        locate(self.placement(gpu), staging.offsets)
        rows = self.rows_through(staging, gpu)
        self._spare_staging = {key: staging}
        return rows

    def rows_through(self, staging: Staging, gpu: torch.device) -> torch.Tensor:
        """Returns the rows on the GPU, once the staging's stream has written their offsets."""
        self.gather(*staging.arrays, staging.stream)
        return staging.rows.to(gpu, non_blocking=True)

    def _locate(self, ids: np.ndarray) -> np.ndarray:
        offsets = ids * self.row_bytes + self._shift_of_shard.take(ids // self._rows_per_shard, mode="clip")
        offsets[ids.view(np.uint64) >= self.rows] = _NOWHERE  # a negative id reads as a huge one
        return offsets

    def placement(self, gpu: torch.device) -> torch.Tensor:
        """Returns the numbers that a kernel needs to turn an id into the offset that `gather` takes."""
        if (placement := self._placements.get(gpu)) is None:
            numbers = [self.rows, self._rows_per_shard, self.row_bytes, _NOWHERE, *self._shift_of_shard.tolist()]
            placement = self._placements.setdefault(gpu, torch.tensor(numbers, device=gpu))
        return placement

    def gather(self, offsets: np.ndarray, out: np.ndarray, stream: torch.Stream | None = None) -> None:
        """Copies the rows at `offsets` [n] into uint8 `out` [n, row_bytes], once `stream` has written the offsets."""
        check_all = len(self._files) <= max(_FILES_ALWAYS_CHECKED, len(offsets))
        try:
            for file in self._files if check_all else self._scale_files:  # while the GPU is still at work
                file.require_unchanged()
        finally:
            if stream is not None:
                stream.synchronize()
        if not check_all:
            for number in set(self._file_offsets.searchsorted(offsets, side="right").tolist()):
                self._files[number - 1].require_unchanged()
        try:
            if len(offsets) < _ROWS_WORTH_THREADS:
                out.view(self._row_type)[:, 0] = self._numpy_view[offsets]
            else:
                torch.index_select(self._view, 0, torch.from_numpy(offsets), out=torch.from_numpy(out))
        except IndexError:
            raise IdOutOfRange("an id is out of range, as the hash makes it for bad tokens or boundaries") from None

    def dequantize(self, rows: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """Casts the rows and the scale to `dtype`, then multiplies."""
        if rows.dtype != self.dtype or dtype not in OUTPUT_DTYPES:
            raise InputError(
                f"cannot dequantize {rows.dtype} to {dtype}: rows are {self.dtype}, results 16 bits or more"
            )
        if rows.is_cpu and rows.itemsize == 1 and not torch.compiler.is_compiling():
            # A CPU casts FP8 one element at a time, and looks the 256 results up several times as fast.
            codes = rows.view(torch.uint8).reshape(-1).int()
            return self._value_of_code[dtype].index_select(0, codes).view(rows.shape)
        return self._scaled(rows, dtype)

    def _scaled(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return rows.to(dtype) * self._scale_in[dtype]

    def __reduce__(self) -> str:
        raise TypeError("an Fp8Table cannot be copied or pickled: open it again")

    def __repr__(self) -> str:
        return f"Fp8Table({self.rows:,} rows of {self.width} {self.dtype}, scale={self.scale})"


class IdOutOfRange(InputError, IndexError):
    pass
