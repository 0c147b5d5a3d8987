"""Dequantizing and multiplying in one Triton kernel, whose order of summation never depends on the batch.

Each warp takes every SPLIT-th block of 128 columns, and their sums meet in a fixed tree. Operands are loaded as flat
runs of words, 16 bytes for each lane of the warp. `_as_operand` reshapes them so that each element already lies in the
lane where the tensor cores want it, and so the loop never touches shared memory.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from samebits.inference.launcher import Launcher

# A nibble n put into the mantissa of bfloat16 128 reads as 128 + n, and subtracting 136 leaves exactly n - 8.
# In float16 the numbers are 1024 and 1032.
_DEQUANTIZE = """{{.reg .b32 v, s, one, minus, zero;
mov.b32 one, {one}; mov.b32 minus, {minus}; mov.b32 zero, 0x80008000; prmt.b32 s, $2, 0, $3;
lop3.b32 v, $1, 0x000f000f, {base}, 0xea; fma.rn.{kind}x2 v, v, one, minus; fma.rn.{kind}x2 $0, v, s, zero;}}"""
_IN_BFLOAT16 = tl.constexpr(_DEQUANTIZE.format(kind="bf16", one=0x3F803F80, base=0x43004300, minus=0xC308C308))
_IN_FLOAT16 = tl.constexpr(_DEQUANTIZE.format(kind="f16", one=0x3C003C00, base=0x64006400, minus=0xE408E408))


@triton.jit
def _dequantized(words: tl.tensor, scales: tl.tensor, HALF: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns two 16-bit weights in each word: the low nibble of each half of `words`, less 8, times a scale.

    The scale is the low half of that word of `scales`, or with HALF the high one.
    """
    selector = tl.full(words.shape, 0x3232 if HALF else 0x1010, tl.int32)
    code: tl.constexpr = _IN_BFLOAT16 if tl.bfloat16 == DTYPE else _IN_FLOAT16
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [words, scales, selector], tl.int32, True, 1)


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1)
    return tl.join(low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True))


@triton.jit
def _as_operand(pairs: tl.tensor, ROWS: tl.constexpr, SPLIT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Reshapes [ROWS / 8, SPLIT, 8, 16] pairs to [SPLIT, ROWS, 32]. Both operands get the same order of columns."""
    by_lane = _halves(pairs, DTYPE).reshape(ROWS // 8, SPLIT, 8, 4, 2, 4)
    return by_lane.permute(1, 0, 2, 4, 3, 5).reshape(SPLIT, ROWS, 32)


@triton.jit
def _streamed(addresses: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(addresses, present, other=0, eviction_policy="evict_first")  # so that x stays in the cache


@triton.jit
def _activations(pairs: tl.tensor, live: tl.tensor, column: tl.tensor, width: tl.tensor, block: tl.tensor) -> tuple:
    quarters = ()
    for quarter in tl.static_range(4):
        step = block * 64 + quarter * 16
        quarters += (tl.load(pairs + step, live & (column + step < width), other=0),)  # type: ignore[assignment]
    return quarters


@triton.jit(do_not_specialize=["rows", "outputs", "blocks"], do_not_specialize_on_alignment=["bias"])
def _multiply(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, width: tl.tensor, blocks: tl.tensor,
    SPLIT: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, AHEAD: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Stores one tile of y = x @ weight.T + bias. `width` counts the pairs of elements in a row of x."""
    DTYPE: tl.constexpr = y.dtype.element_ty
    first_row, tile = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1) * (OUTPUTS // 8)
    word = tl.arange(0, OUTPUTS * SPLIT * 16)
    words += (tile + word // (SPLIT * 128)).to(tl.int64) * blocks * 128 + word % (SPLIT * 128)
    lane = tl.arange(0, OUTPUTS * SPLIT * 4)[:, None]  # with x's shape, it would be given x's layout
    scales += (tile + lane // (SPLIT * 32)).to(tl.int64) * blocks * 8 + lane % (SPLIT * 32) // 4
    pair = tl.arange(0, ROWS * SPLIT * 16)
    row, column = first_row + pair // (SPLIT * 128) * 8 + pair // 16 % 8, pair // 128 % SPLIT * 64 + pair % 16
    pairs, live = x.to(tl.pointer_type(tl.int32)) + row * width + column, row < rows

    # Each step's loads are issued during the step before it.
    word_block, scale_block = word // 128 % SPLIT, lane // 32 % SPLIT
    next_words = _streamed(words, word_block < blocks)
    next_scales = _streamed(scales, scale_block < blocks)
    if AHEAD:
        next_quarters = _activations(pairs, live, column, width, 0)
    sums = tl.zeros((SPLIT, OUTPUTS, ROWS), tl.float32)
    for block in tl.range(0, blocks, SPLIT, num_stages=1, loop_unroll_factor=UNROLL):
        codes, factors, later = next_words, next_scales, block + SPLIT
        if AHEAD:
            quarters, next_quarters = next_quarters, _activations(pairs, live, column, width, later)
        else:
            quarters = _activations(pairs, live, column, width, block)
        next_words = _streamed(words + later * 128, word_block + later < blocks)
        next_scales = _streamed(scales + later * 8, scale_block + later < blocks)
        for quarter in tl.static_range(4):
            own = factors >> quarter // 2 * 32 if factors.dtype == tl.int64 else factors
            spread = tl.broadcast_to(own.to(tl.int32), (OUTPUTS * SPLIT * 4, 4)).reshape(OUTPUTS * SPLIT * 16)
            weights = _dequantized(codes >> 4 * quarter, spread, factors.dtype == tl.int64 and quarter % 2, DTYPE)
            activations = _as_operand(quarters[quarter], ROWS, SPLIT, DTYPE).permute(0, 2, 1)
            sums = tl.dot(_as_operand(weights, OUTPUTS, SPLIT, DTYPE), activations, sums)

    total = sums.permute(2, 1, 0).reshape(ROWS * OUTPUTS * SPLIT)
    for level in tl.static_range(1, 5):
        if SPLIT >> level:
            even, odd = total.reshape(ROWS * OUTPUTS * SPLIT >> level, 2).split()
            total = even + odd
    place = tl.arange(0, ROWS * OUTPUTS)
    y_row, output = first_row + place // OUTPUTS, tile * 8 + place % OUTPUTS
    if bias is not None:
        total += tl.load(bias + output, output < outputs).to(tl.float32)
    tl.store(y + y_row * outputs + output, total.to(DTYPE), (y_row < rows) & (output < outputs))


_launch = Launcher(_multiply)


def _tiling(rows: int, outputs: int, split: int) -> tuple[int, int, bool, int]:
    """Returns a program's outputs and rows, whether it loads x ahead, and its unrolling. None changes the result."""
    if rows > 16:
        return 64 if rows > 256 and split < 16 else 32, 32, False, 1
    tile_rows = 8 if rows <= 8 else 16
    return (16, tile_rows, split < 16, 2) if outputs < 8192 else (32, tile_rows, False, 2)


def multiply(
    x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, outputs: int, split: int
) -> torch.Tensor:
    """Returns x times the reordered weight. x is contiguous [M, K], aligned to 16 bytes, and K is a multiple of 32."""
    (rows, columns), y = x.shape, x.new_empty((x.shape[0], outputs))
    tiling = _tiling(rows, outputs, split)
    key = (x.dtype, scales.dtype, bias is not None and bias.dtype, split, tiling)
    grid = (-(-rows // tiling[1]), -(-outputs // tiling[0]), 1)
    arguments = (x, words, scales, bias, y, rows, outputs, columns // 2, words.shape[1], split, *tiling)
    _launch(key, x.get_device(), grid, *arguments, num_warps=split, maxnreg=128 if rows <= 16 else None)
    return y
