"""The first pass on a GPU: one read of both tensors, one flag per block."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.core.bits.elements import is_whole_int32s

BLOCK_BYTES = 1 << 14


@triton.jit(do_not_specialize=["words"])
def _flag_blocks(left: tl.tensor, right: tl.tensor, flags: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if start + BLOCK <= words:  # a mask would prevent wide loads
        differs = tl.load(left + at) != tl.load(right + at)
    else:
        differs = tl.load(left + at, at < words, other=0) != tl.load(right + at, at < words, other=0)
    tl.store(flags + tl.program_id(0), 1, tl.max(differs.to(tl.int32)) > 0)


def differing_blocks(left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
    """Returns the numbers of the blocks in which two flat, non-empty integer tensors differ."""
    if left.element_size() < 4 and is_whole_int32s(left) and is_whole_int32s(right):
        left, right = left.view(torch.int32), right.view(torch.int32)
    blocks = -(-left.nbytes // BLOCK_BYTES)
    # The GPU writes the few flags that it sets straight into pinned host memory, which saves a copy.
    flags = torch.empty(blocks, dtype=torch.int8, device="cpu", pin_memory=left.is_cuda)
    differs_by_block = flags.numpy().view(bool)
    differs_by_block.fill(False)
    with torch.cuda.device_of(left):
        _flag_blocks[(blocks,)](left, right, flags, left.numel(), BLOCK_BYTES // left.element_size(), num_warps=8)
        if left.is_cuda:
            torch.accelerator.current_stream().synchronize()
    return np.flatnonzero(differs_by_block)
