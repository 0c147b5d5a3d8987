"""Shows each known failure of the scaled GEMMs' adapters without samebits. It needs a Hopper GPU and vLLM 0.36.

python benchmarks/scaled_gemm_failures.py
"""

import torch
import torch.nn.functional as F

torch.set_default_device("cuda")
FP8, ROWS, OUTPUTS = torch.float8_e4m3fn, 4, 256


def unpadded_scales():
    """Both operands are all ones, so an output is 128 times the sum of its row of scales."""
    for blocks in (1, 3, 4, 5, 8):
        x, weight = (torch.ones(rows, 128 * blocks).to(FP8) for rows in (ROWS, OUTPUTS))
        x_scales, scales = torch.ones(blocks, ROWS).t(), torch.arange(1.0, 2 * blocks + 1).view(2, blocks)
        private = torch._scaled_mm(x, weight.t(), x_scales, scales.t(), out_dtype=torch.bfloat16)
        padded, kinds = F.pad(scales, (0, -blocks % 4)).t(), F.ScalingType
        public = F.scaled_mm(x, weight.t(), x_scales, kinds.BlockWise1x128, padded, kinds.BlockWise128x128)
        print(
            f"torch {torch.__version__}, K = {128 * blocks}: the last output should be {128 * scales[1].sum():g};"
            f" _scaled_mm gives {private[0, -1]:g}, and F.scaled_mm with padded scales {public[0, -1]:g}"
        )


def ignored_strides():
    """x is the left half of a wider matrix, and holds ones, as do the weights and all scales."""
    from vllm import _custom_ops as ops

    weight = ops.cutlass_encode_and_reorder_int4b(torch.full((OUTPUTS, 128 // 8), 0x11111111, dtype=torch.int32).t())
    scales = ops.cutlass_pack_scale_fp8(torch.ones(1, OUTPUTS).to(FP8))
    x = F.pad(torch.ones(ROWS, 128), (0, 128)).to(FP8)[:, :128]
    for name, given in (("a copy", x.contiguous()), ("a view", x)):
        y = ops.cutlass_w4a8_mm(given, weight, scales, 128, torch.ones(OUTPUTS), torch.ones(ROWS, 1))
        print(f"cutlass_w4a8_mm on {name}: each row should give 128, and they give {y[:, 0].tolist()}")


if __name__ == "__main__":
    unpadded_scales()
    ignored_strides()
