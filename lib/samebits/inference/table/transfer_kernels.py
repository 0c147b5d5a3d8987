"""The GPU's side of a lookup. Kernels reach pinned host memory directly, and start sooner than copies do."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from samebits.inference.launcher import Launcher

_IDS_PER_PROGRAM = 256
_BYTES_PER_PROGRAM = 2048


@triton.jit
def offset_of(row: tl.tensor, placement: tl.tensor) -> tl.tensor:
    """Returns each row's byte offset.

    `placement` holds the number of rows, the rows per shard, the bytes per row, the offset to give a row that is out of
    range, and then how far each shard lies from where it would in one contiguous table.
    """
    known = (row >= 0) & (row < tl.load(placement))
    offset = row * tl.load(placement + 2) + tl.load(placement + 4 + row // tl.load(placement + 1), known)
    return tl.where(known, offset, tl.load(placement + 3))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids", "offsets"])
def _locate(ids: tl.tensor, placement: tl.tensor, offsets: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(ids + place, place < count, other=0).to(tl.int64)
    tl.store(offsets + place, offset_of(row, placement), place < count)


_launch = Launcher(_locate)


def locate(ids: torch.Tensor, placement: torch.Tensor, offsets: torch.Tensor) -> None:
    """Writes each id's byte offset, so that the host has only to gather."""
    count = ids.numel()
    grid = (-(-count // _IDS_PER_PROGRAM), 1, 1)
    _launch(
        (ids.dtype, count >> 31), ids.get_device(), grid, ids.contiguous(), placement, offsets, count, _IDS_PER_PROGRAM
    )


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + place, tl.load(source + place, place < count), place < count)


def upload(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a copy of contiguous bytes on the GPU. `pinned` must not change until the stream has run the copy."""
    target = torch.empty(pinned.shape, dtype=torch.uint8, device=device)
    with torch.cuda.device_of(target):
        _copy[(-(-pinned.numel() // _BYTES_PER_PROGRAM),)](pinned, target, pinned.numel(), _BYTES_PER_PROGRAM)
    return target
