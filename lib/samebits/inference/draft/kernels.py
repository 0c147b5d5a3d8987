"""The draft distribution in Triton: one streaming pass for each block's maximum, then one small program a row."""

from __future__ import annotations

import struct

import torch
import triton
import triton.language as tl

from samebits.inference.draft import exponential, reference
from samebits.inference.launcher import Launcher

_BLOCK, _BLOCKS_PER_PROGRAM = 128, 32
MOST_KEPT, MOST_TOKENS = 128, _BLOCK << 12  # beyond these, a row's program would run out of registers

_LOWEST, _LOG2_E = tl.constexpr(exponential.LOWEST), tl.constexpr(exponential.LOG2_E)
_LN2_HIGH, _LN2_LOW = tl.constexpr(exponential.LN2_HIGH), tl.constexpr(exponential.LN2_LOW)
_TAYLOR, _TERMS = tl.constexpr(exponential.TAYLOR), tl.constexpr(len(exponential.TAYLOR))
_TOTAL, _WEIGHT_ONE = tl.constexpr(reference.TOTAL), tl.constexpr(float(reference.WEIGHT_ONE))
_INFINITY, _MINUS_INFINITY = tl.constexpr(0x7F80), tl.constexpr(-0x80)  # as int16
_NAN_RANK, _NO_RANK = tl.constexpr(0x7FFF), tl.constexpr(-0x8000)


@triton.jit
def _rank_of(bits: tl.tensor) -> tl.tensor:
    """Returns 16-bit integers that order as the bfloat16 values do. Both zeros are alike, and NaN is highest."""
    magnitude = bits & 0x7FFF
    return tl.where(magnitude > _INFINITY, _NAN_RANK, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _ranks(logits: tl.tensor, ids: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(ids < size, _rank_of(tl.load(logits + ids, ids < size, other=0).to(tl.int32)), _NO_RANK)


@triton.jit
def _larger_or_nan(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _block_maxima(
    logits: tl.tensor,
    maxima: tl.tensor,
    row_stride: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(size, BLOCK)
    programs = tl.cdiv(blocks, BLOCKS)
    row = (tl.program_id(0) // programs).to(tl.int64)
    block = tl.program_id(0) % programs * BLOCKS + tl.arange(0, BLOCKS)
    ids = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    # Compared as floats: ranking every element would take longer than reading it.
    bits = tl.load(logits + row * row_stride + ids, ids < size, other=_MINUS_INFINITY).to(tl.int32) << 16
    largest = tl.reduce(bits.to(tl.float32, bitcast=True), 1, _larger_or_nan)
    tl.store(maxima + row * blocks + block, _rank_of(largest.to(tl.int32, bitcast=True) >> 16), block < blocks)


@triton.jit
def _best(ranks: tl.tensor, places: tl.tensor, top_k: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    """Returns the places of the top_k ranks in ascending order, padded with 65535. A tie goes to the lower place."""
    keys, slot = (ranks << 16) | (65535 - places), tl.arange(0, KEPT)
    found, key, taken = tl.full((KEPT,), 65535, tl.int32), tl.max(keys), 0
    while taken < top_k:
        found = tl.where(slot == taken, 65535 - (key & 65535), found)
        key = tl.max(tl.where(keys < key, keys, _NO_RANK << 16))
        taken += 1
    return tl.sort(found)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """Computes portable_exp, step for step."""
    x = tl.maximum(x, tl.full((), _LOWEST, tl.float64))
    twos = rounded(x * tl.full((), _LOG2_E, tl.float64))
    rest = (x - twos * tl.full((), _LN2_HIGH, tl.float64)) - twos * tl.full((), _LN2_LOW, tl.float64)
    series = tl.full(x.shape, _TAYLOR[0], tl.float64)
    for term in tl.static_range(1, _TERMS):
        series = series * rest + tl.full((), _TAYLOR[term], tl.float64)
    return series * ((twos.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """Rounds half to even, by adding 1.5 * 2^52, at which float64 has no room for a fraction."""
    shift = tl.full((), 6755399441055744.0, tl.float64)
    return (x + shift) - shift


@triton.jit(do_not_specialize=["top_k", "temperature_bits"])
def _select(
    logits: tl.tensor, maxima: tl.tensor, ids: tl.tensor, counts: tl.tensor, argmax: tl.tensor,
    row_stride: tl.tensor, size: tl.tensor, top_k: tl.tensor, temperature_bits: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    row, blocks, slot = tl.program_id(0).to(tl.int64), tl.cdiv(size, BLOCK), tl.arange(0, KEPT)
    logits += row * row_stride
    block = tl.arange(0, BLOCKS)
    ranks = tl.load(maxima + row * blocks + block, block < blocks, other=_NO_RANK).to(tl.int32)
    best_blocks = _best(ranks, block, top_k, KEPT)

    inside = tl.arange(0, BLOCK)[None, :]
    ranks = _ranks(logits, best_blocks[:, None] * BLOCK + inside, size)
    places = _best(ranks, slot[:, None] * BLOCK + inside, top_k, KEPT)
    kept = slot < top_k
    best = tl.gather(best_blocks, tl.where(kept, places // BLOCK, 0), 0) * BLOCK + places % BLOCK

    ranks = _ranks(logits, tl.where(kept, best, size), size)
    largest = tl.max(ranks)
    top = tl.min(tl.where(ranks == largest, slot, KEPT))
    usable = tl.abs(largest) < _INFINITY
    difference = tl.where(usable & kept, _value(ranks) - _value(largest), 0.0)
    weights = _exp(difference / temperature_bits.to(tl.int64).to(tl.float64, bitcast=True))
    weights = tl.where(kept, rounded(weights * tl.full((), _WEIGHT_ONE, tl.float64)).to(tl.int64), 0)
    shares = weights * _TOTAL // tl.sum(weights)
    shares += tl.where(slot == top, _TOTAL - tl.sum(shares), 0)
    tl.store(argmax + row, tl.sum(tl.where(slot == top, best, 0)))
    tl.store(ids + row * top_k + slot, best, kept)
    tl.store(counts + row * top_k + slot, tl.where(usable, shares, -1), kept)


@triton.jit
def _value(ranks: tl.tensor) -> tl.tensor:
    magnitude = (tl.abs(ranks) << 16).to(tl.float32, bitcast=True).to(tl.float64)
    return tl.where(ranks < 0, -magnitude, magnitude)


_launch_maxima, _launch_select = Launcher(_block_maxima), Launcher(_select)


def select(logits: torch.Tensor, top_k: int, temperature: float) -> tuple[torch.Tensor, ...]:
    """Returns ids and counts [R, top_k] and the argmax [R] of bfloat16 logits [R, V]."""
    words = (logits if logits.stride(1) == 1 else logits.contiguous()).view(torch.int16)
    (rows, size), blocks = words.shape, -(-words.shape[1] // _BLOCK)
    maxima = words.new_empty((rows, blocks))
    ids, counts, argmax = (words.new_empty(shape, dtype=torch.int64) for shape in ((rows, top_k), (rows, top_k), rows))
    (temperature_bits,) = struct.unpack("q", struct.pack("d", temperature))  # Triton would pass a float as float32
    kept = max(32, 1 << (top_k - 1).bit_length())
    gpu, stride = words.get_device(), words.stride(0)
    # Triton compiles in whether an address or an int divides by 16, whether an int is 1, and how wide it is.
    key = (words.data_ptr() % 16, stride % 16, stride == 1, stride >> 31, size)
    grid = (rows * -(-blocks // _BLOCKS_PER_PROGRAM), 1, 1)
    _launch_maxima(key, gpu, grid, words, maxima, stride, size, _BLOCK, _BLOCKS_PER_PROGRAM)
    _launch_select(
        (key, kept, temperature_bits.bit_length()), gpu, (rows, 1, 1),
        words, maxima, ids, counts, argmax, stride, size, top_k, temperature_bits,
        _BLOCK, 1024 if blocks <= 1024 else 4096, kept, num_warps=kept // 16, enable_fp_fusion=False,
    )  # fmt: skip
    return ids, counts, argmax
