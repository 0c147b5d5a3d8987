"""The fast first pass: which stretches of two flat tensors hold a differing byte."""

from __future__ import annotations

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

_HOST_BLOCK_BYTES = 1 << 16
_HOST_TASK_BYTES = 1 << 22
_SMALLEST_GAP_BYTES = 1 << 18  # nearer spans are joined, so that scattered mismatches cost few transfers

# memcmp runs at memory speed whatever the alignment, and ctypes releases the GIL around it.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def differing_spans(left: torch.Tensor, right: torch.Tensor) -> list[tuple[int, int]]:
    """Returns ascending byte ranges outside which two contiguous tensors on one device are equal."""
    if left.is_cuda:
        from samebits.core.bits.scan_kernel import BLOCK_BYTES, differing_blocks

        blocks, block_bytes = differing_blocks(left, right), BLOCK_BYTES
    else:
        blocks, block_bytes = _differing_host_blocks(left, right), _HOST_BLOCK_BYTES
    if not len(blocks):
        return []
    last_of_run = np.flatnonzero(blocks[1:] - blocks[:-1] > _SMALLEST_GAP_BYTES // block_bytes).tolist()
    runs = zip([0, *(last + 1 for last in last_of_run)], [*last_of_run, -1], strict=True)
    return [(int(blocks[i]) * block_bytes, min((int(blocks[j]) + 1) * block_bytes, left.nbytes)) for i, j in runs]


def same_host_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Returns whether two contiguous tensors of one size, both on the CPU, are equal."""
    return not _memcmp(left.data_ptr(), right.data_ptr(), left.nbytes)


def _differing_host_blocks(left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
    size, left_address, right_address = left.nbytes, left.data_ptr(), right.data_ptr()

    def differs(start: int, length: int) -> bool:
        return _memcmp(left_address + start, right_address + start, min(length, size - start)) != 0

    def blocks_of_task(start: int) -> list[int]:
        if not differs(start, _HOST_TASK_BYTES):
            return []
        starts = range(start, min(start + _HOST_TASK_BYTES, size), _HOST_BLOCK_BYTES)
        return [at // _HOST_BLOCK_BYTES for at in starts if differs(at, _HOST_BLOCK_BYTES)]

    def blocks_of_tasks(starts: range) -> list[int]:
        return [block for start in starts for block in blocks_of_task(start)]

    tasks = range(0, size, _HOST_TASK_BYTES)
    threads = min(torch.get_num_threads(), len(tasks) // 2)
    if threads < 2:
        return np.array(blocks_of_tasks(tasks), dtype=np.int64)
    shares = _pool(os.getpid()).map(blocks_of_tasks, [tasks[thread::threads] for thread in range(threads)])
    return np.sort(np.array([block for share in shares for block in share], dtype=np.int64))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Returns this process's threads for scanning.

    They are kept, because starting them takes as long as a scan. Each process has its own, because a fork loses them.
    """
    return ThreadPoolExecutor(os.cpu_count(), "samebits-scan")
