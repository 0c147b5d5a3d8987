"""The INT4 arithmetic in Triton, with the signatures and the bytes of the plain reference."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from samebits.core.bits.elements import is_whole_int32s
from samebits.inference.launcher import Launcher

_WORDS_PER_PROGRAM = 512
_ELEMENTS_PER_PROGRAM = 1024


@triton.jit
def _zero_and_scale(
    zeros: tl.tensor, scales: tl.tensor, group: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    zero = tl.full(group.shape, 8, tl.int32) if zeros is None else tl.load(zeros + group, live).to(tl.int32)
    return zero, tl.load(scales + group, live).to(tl.float32)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["words", "scales", "zeros"])
def _dequantize_words(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, dense: tl.tensor, count: tl.tensor,
    WORDS_PER_GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantizes a weight whose groups are all whole 32-bit words.

    It can then ignore where rows end, and each thread stores 16 bytes at once.
    """
    # Hiding the contiguity gives neighbouring words to neighbouring threads, as the stores need them.
    word = tl.max_contiguous(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), 1)[:, None]
    place = tl.arange(0, 8)[None, :]
    live = word < count
    nibbles = (tl.load(words + word, live) >> (4 * place)) & 15
    zero, scale = _zero_and_scale(zeros, scales, word // WORDS_PER_GROUP, live)
    tl.store(dense + 8 * word + place, (nibbles - zero).to(tl.float32) * scale, live)


_launch_in_words = Launcher(_dequantize_words)


@triton.jit(do_not_specialize=["columns", "group_size"])
def _dequantize_any(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, dense: tl.tensor, columns: tl.tensor, group_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _row_and_indices(columns, BLOCK)
    live = column < columns
    nibbles = (tl.load(codes + row * tl.cdiv(columns, 2) + column // 2, live).to(tl.int32) >> (4 * (column % 2))) & 15
    group = row * tl.cdiv(columns, group_size) + column // group_size
    zero, scale = _zero_and_scale(zeros, scales, group, live)
    tl.store(dense + row * columns + column, (nibbles - zero).to(tl.float32) * scale, live)


@triton.jit
def _row_and_indices(per_row: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's row and its indices in it. The grid has one axis, since the others end at 65,535."""
    programs_per_row = tl.cdiv(per_row, BLOCK)
    row = (tl.program_id(0) // programs_per_row).to(tl.int64)
    return row, tl.program_id(0) % programs_per_row * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["columns", "group_size"])
def _find_scales(
    weight: tl.tensor, scales: tl.tensor, columns: tl.tensor, group_size: tl.tensor,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    groups = tl.cdiv(columns, group_size)
    row, group = _row_and_indices(groups, GROUPS)
    largest = tl.zeros((GROUPS, WIDTH), tl.int32)
    start = 0
    while start < group_size:
        inside = start + tl.arange(0, WIDTH)[None, :]
        column = group[:, None] * group_size + inside
        live = (inside < group_size) & (column < columns) & (group[:, None] < groups)
        values = tl.load(weight + row * columns + column, live, other=0).to(tl.float32)
        # Magnitudes order as their bits do, and this way a NaN wins and reaches the scale.
        largest = tl.maximum(largest, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        start += WIDTH
    magnitude = tl.max(largest, axis=1).to(tl.float32, bitcast=True)
    tl.store(scales + row * groups + group, tl.div_rn(magnitude, 7.0), group < groups)


@triton.jit(do_not_specialize=["columns", "group_size"])
def _find_codes(
    weight: tl.tensor, scales: tl.tensor, codes: tl.tensor, columns: tl.tensor, group_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row_bytes = tl.cdiv(columns, 2)
    row, byte = _row_and_indices(row_bytes, BLOCK)
    half = tl.arange(0, 2)[None, :]
    column = 2 * byte[:, None] + half
    live = column < columns
    values = tl.load(weight + row * columns + column, live, other=0).to(tl.float32)
    scale = tl.load(scales + row * tl.cdiv(columns, group_size) + column // group_size, live, other=0).to(tl.float32)
    ratio = tl.where(scale == 0, 0.0, tl.div_rn(values, tl.where(scale == 0, 1.0, scale)))
    # Adding 1.5 * 2^23 rounds half to even and leaves the integer in the low bits.
    rounded = (tl.minimum(tl.maximum(ratio, -8.0), 7.0) + 12582912.0).to(tl.int32, bitcast=True)
    nibbles = tl.where(live, (rounded + 8) & 15, 0)
    tl.store(codes + row * row_bytes + byte, tl.sum(nibbles << (4 * half), axis=1).to(tl.uint8), byte < row_bytes)


def pack(weight: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Packs weight [N, K] into uint8 codes [N, ceil(K / 2)] and scales [N, ceil(K / group_size)]."""
    weight, (rows, columns) = weight.contiguous(), weight.shape
    group_size = min(group_size, columns)
    codes = weight.new_empty((rows, triton.cdiv(columns, 2)), dtype=torch.uint8)
    scales = weight.new_empty((rows, triton.cdiv(columns, group_size)))
    width = 32 if group_size < 128 else 128
    groups, pairs = _ELEMENTS_PER_PROGRAM // width, _ELEMENTS_PER_PROGRAM // 2
    with torch.cuda.device_of(weight):
        _find_scales[(rows * triton.cdiv(scales.shape[1], groups),)](weight, scales, columns, group_size, groups, width)
        _find_codes[(rows * triton.cdiv(codes.shape[1], pairs),)](weight, scales, codes, columns, group_size, pairs)
    return codes, scales


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, columns: int, group_size: int
) -> torch.Tensor:
    """Returns the dense [N, K] in the scales' dtype. The arguments are the fields of a PackedWeight."""
    codes, scales, rows = codes.contiguous(), scales.contiguous(), codes.shape[0]
    zeros = None if zeros is None else zeros.contiguous()
    group_size = min(group_size, columns)
    dense = scales.new_empty((rows, columns))
    if columns % group_size == 0 and group_size % 8 == 0 and is_whole_int32s(codes):
        count = rows * columns // 8
        _launch_in_words(
            (scales.dtype, zeros is None, group_size, count >> 31), codes.get_device(),
            (-(-count // _WORDS_PER_PROGRAM), 1, 1),
            codes.view(-1).view(torch.int32), scales, zeros, dense, count, group_size // 8, _WORDS_PER_PROGRAM,
        )  # fmt: skip
    else:
        with torch.cuda.device_of(codes):
            _dequantize_any[(rows * -(-columns // _ELEMENTS_PER_PROGRAM),)](
                codes, scales, zeros, dense, columns, group_size, _ELEMENTS_PER_PROGRAM
            )
    return dense
