"""Run in Triton's interpreter, which has no inline assembly: the two functions that use it get plain stand-ins."""

import torch
import triton
import triton.language as tl

from samebits import PackedWeight, assert_same_bits
from samebits.core.bits.seeded import Seeded
from samebits.inference.packed import fused, fused_kernel
from samebits.inference.packed.reference import join_nibbles


def as_float(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def dequantized(words, scales, HALF: tl.constexpr, DTYPE: tl.constexpr):
    scale, pair = as_float(scales >> 16 * HALF), 0
    for shift in (0, 16):
        value = (((words >> shift) & 15) - 8).to(tl.float16) * scale
        pair |= (value.to(tl.int16, bitcast=True).to(tl.int32) & 0xFFFF) << shift
    return pair


@triton.jit
def halves(pairs, DTYPE: tl.constexpr):
    return tl.join(as_float(pairs), as_float(pairs >> 16))


fused_kernel._dequantized, fused_kernel._halves = dequantized, halves
for rows, outputs, columns, group_size, split in [(1, 5, 47, 32, 8), (9, 19, 1300, 128, 4), (33, 70, 608, 96, 4)]:
    bits = Seeded(rows)
    codes, x, bias = (bits.integers(-8, 7, shape) for shape in ((outputs, columns), (rows, columns), (outputs,)))
    scales = bits.floats((outputs, -(-columns // group_size)), torch.float16, (-4, -3), bits=1)
    weight = PackedWeight(join_nibbles((codes + 8).to(torch.uint8)), scales, codes.shape, group_size)
    exact = x.double() @ (codes * scales.double().repeat_interleave(group_size, dim=1)[:, :columns]).T + bias
    assert_same_bits(fused.multiply(x.half(), *fused.reordered(weight), bias.half(), outputs, split), exact.half())
