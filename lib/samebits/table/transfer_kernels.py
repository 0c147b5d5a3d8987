"""The card's side of a lookup. Kernels reach pinned host memory directly, and start sooner than copies do."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from samebits.launching import Launcher

_IDS_PER_PROGRAM = 256
_BYTES_PER_PROGRAM = 2048


@triton.jit(
    do_not_specialize=["count", "rows", "rows_per_shard", "row_bytes"],
    do_not_specialize_on_alignment=["ids", "offsets"],
)
def _locate(
    ids: tl.tensor, shifts: tl.tensor, offsets: tl.tensor, count: tl.tensor,
    rows: tl.tensor, rows_per_shard: tl.tensor, row_bytes: tl.tensor, NOWHERE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(ids + place, place < count, other=0).to(tl.int64)
    known = (row >= 0) & (row < rows)
    offset = row * row_bytes + tl.load(shifts + row // rows_per_shard, known)
    tl.store(offsets + place, tl.where(known, offset, NOWHERE), place < count)


_launch = Launcher(_locate)


def locate(
    ids: torch.Tensor, shifts: torch.Tensor, offsets: torch.Tensor, geometry: tuple[int, int, int], nowhere: int
) -> None:
    """Writes each id's byte offset, or `nowhere` if it is out of range, so that the host has only to gather.

    `geometry` is the rows, the rows per shard and the bytes per row.
    """
    key, count = (ids.dtype, geometry, nowhere, ids.numel() >> 31), ids.numel()
    grid = (-(-count // _IDS_PER_PROGRAM), 1, 1)
    _launch(key, ids.get_device(), grid, ids.contiguous(), shifts, offsets, count, *geometry, nowhere, _IDS_PER_PROGRAM)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + place, tl.load(source + place, place < count), place < count)


def upload(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of contiguous bytes on the card. The caller keeps `pinned` as it is until the stream has passed."""
    target = torch.empty(pinned.shape, dtype=torch.uint8, device=device)
    with torch.cuda.device_of(target):
        _copy[(-(-pinned.numel() // _BYTES_PER_PROGRAM),)](pinned, target, pinned.numel(), _BYTES_PER_PROGRAM)
    return target
