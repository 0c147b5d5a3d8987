"""Looks rows up straight from sharded safetensors files."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from samebits.errors import InputError
from samebits.files.tensor_files import tensor_files
from samebits.table.layout import find_layout
from samebits.table.mapped import MappedFile

OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FILES_ALWAYS_CHECKED = 16  # with more, finding the files that a call reads is cheaper than checking them all
_ROWS_WORTH_THREADS = 256
_ROWS_PER_TRANSFER = 1 << 15


class Fp8Table:
    """`table(ids)` gives the stored rows, on the ids' device. Nothing is resident but the page cache.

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

        self._file_of_shard = [files[shard.path] for shard in layout.shards]
        self._files = list(dict.fromkeys(self._file_of_shard + self._scale_files))
        addresses = np.array([files[shard.path].bytes.ctypes.data + shard.offset for shard in layout.shards])
        # One view spans all the mappings, and has a row starting at every byte. Only rows of shards are ever read,
        # so the gaps do no harm, and a lookup is a single gather however many files it touches.
        base, span = int(addresses.min()), int(np.ptp(addresses)) + layout.shards[0].nbytes
        memory = torch.frombuffer((ctypes.c_char * span).from_address(base), dtype=torch.uint8)
        self._view = memory.as_strided((span - self.row_bytes + 1, self.row_bytes), (1, 1))
        self._numpy_view = self._view.numpy()
        self._shift_of_shard = addresses - base - np.arange(len(addresses)) * layout.shards[0].nbytes

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        """ids of any shape -> [*ids.shape, width] in the table's dtype."""
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int64, torch.int32):
            raise InputError(f"ids must be an int64 or int32 tensor, not {getattr(ids, 'dtype', type(ids).__name__)}")
        if ids.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a lookup needs the host, so it cannot be captured: use NGramEmbedding, or an eager break"
            )
        wanted = ids.cpu().long().numpy().reshape(-1)
        staged = torch.empty((len(wanted), self.row_bytes), dtype=torch.uint8, device="cpu", pin_memory=ids.is_cuda)
        rows = torch.empty_like(staged, device=ids.device, pin_memory=False) if ids.is_cuda else staged
        self.read_into(wanted, staged.numpy(), lambda part: rows[part].copy_(staged[part], non_blocking=True))
        return rows.view(self.dtype).view(*ids.shape, self.width)

    def read_into(
        self,
        ids: np.ndarray,
        out: np.ndarray,
        on_ready: Callable[[slice], object] | None = None,
        wait_for_ids: Callable[[], None] | None = None,
    ) -> None:
        """The host's share of a lookup: int64 ids [n] -> uint8 out [n, row_bytes].

        `on_ready` is told of each finished part, so that its transfer overlaps the next part's gather.
        `wait_for_ids` is called before the ids are read, after the work that does not need them.
        """
        check_all = len(self._files) <= _FILES_ALWAYS_CHECKED
        for file in self._files if check_all else self._scale_files:
            file.require_unchanged()
        if wait_for_ids:
            wait_for_ids()
        for start in range(0, len(ids), _ROWS_PER_TRANSFER):
            part = slice(start, start + _ROWS_PER_TRANSFER)
            some = ids[part]
            if np.maximum.reduce(some.view(np.uint64)) >= self.rows:  # a negative id reads as a huge one
                place = int(np.flatnonzero((ids < 0) | (ids >= self.rows))[0])
                raise IdOutOfRange(
                    f"id {ids[place]}, at place {place}, is out of range: the table has {self.rows:,} rows"
                )
            shards = some // self._rows_per_shard
            if not check_all:
                for file in {self._file_of_shard[shard] for shard in np.flatnonzero(np.bincount(shards)).tolist()}:
                    file.require_unchanged()
            offsets = some * self.row_bytes
            offsets += self._shift_of_shard[shards]
            if len(some) < _ROWS_WORTH_THREADS:
                out[part] = self._numpy_view[offsets]
            else:
                torch.index_select(self._view, 0, torch.from_numpy(offsets), out=torch.from_numpy(out[part]))
            if on_ready:
                on_ready(part)

    def dequantize(self, rows: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """Casts the rows and the scale to `dtype`, then multiplies."""
        if rows.dtype != self.dtype or dtype not in OUTPUT_DTYPES:
            raise InputError(
                f"cannot dequantize {rows.dtype} to {dtype}: rows are {self.dtype}, results 16 bits or more"
            )
        return rows.to(dtype) * self._scale_in[dtype]

    def __reduce__(self) -> str:
        raise TypeError("an Fp8Table cannot be copied or pickled: open it again")

    def __repr__(self) -> str:
        return f"Fp8Table({self.rows:,} rows of {self.width} {self.dtype}, scale={self.scale})"


class IdOutOfRange(InputError, IndexError):
    pass
