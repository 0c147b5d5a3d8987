"""A Triton kernel as a subject.

samebits check examples/triton_decoder.py
TRITON_INTERPRET=1 samebits check examples/triton_decoder.py --device cpu
"""

import torch
import triton
import triton.language as tl

from samebits import contracts

BLOCK = 1 << 14


@triton.jit(do_not_specialize=["count", "columns", "group_size"])
def decode_kernel(codes, scales, dense, count, columns, group_size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column, live = at // columns, at % columns, at < count
    # Not tl.cdiv: calls to other jitted functions double the interpreter's time.
    byte = tl.load(codes + row * ((columns + 1) // 2) + column // 2, live).to(tl.int32)
    scale = tl.load(scales + row * ((columns + group_size - 1) // group_size) + column // group_size, live)
    tl.store(dense + at, ((byte >> column % 2 * 4 & 15) - 8) * scale.to(tl.float32), live)


def decode(weight):
    # Leave out .contiguous(), and the sliced-inputs check says so.
    codes, scales = weight.codes.contiguous(), weight.scales.contiguous()
    dense = scales.new_empty(weight.shape)
    grid = (triton.cdiv(dense.numel(), BLOCK),)
    decode_kernel[grid](codes, scales, dense, dense.numel(), weight.shape[1], weight.group_size, BLOCK, num_warps=16)
    return dense


# Triton's interpreter does not round to bfloat16 as a GPU does.
decoder = contracts.int4_dequantize(decode, dtypes=(torch.float16,), group_sizes=(32, 128), claims={"graph"})
