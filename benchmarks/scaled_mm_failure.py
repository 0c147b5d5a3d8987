"""Shows the known failure of torch's block-wise `_scaled_mm` without samebits. It needs a Hopper GPU.

python benchmarks/scaled_mm_failure.py

Both operands are all ones, so an output is 128 times the sum of its block row's scales.
"""

import torch
import torch.nn.functional as F

torch.set_default_device("cuda")
ROWS, OUTPUTS = 4, 256

print("torch", torch.__version__)
for blocks in (1, 3, 4, 5, 8):
    x, weight = (torch.ones(rows, 128 * blocks).to(torch.float8_e4m3fn) for rows in (ROWS, OUTPUTS))
    x_scales, scales = torch.ones(blocks, ROWS).t(), torch.arange(1.0, 2 * blocks + 1).view(2, blocks)
    private = torch._scaled_mm(x, weight.t(), x_scales, scales.t(), out_dtype=torch.bfloat16)
    padded, kinds = F.pad(scales, (0, -blocks % 4)).t(), F.ScalingType
    public = F.scaled_mm(x, weight.t(), x_scales, kinds.BlockWise1x128, padded, kinds.BlockWise128x128)
    print(
        f"K = {128 * blocks}: the last output should be {128 * scales[1].sum():g};"
        f" _scaled_mm gives {private[0, -1]:g}, and F.scaled_mm with padded scales {public[0, -1]:g}"
    )
