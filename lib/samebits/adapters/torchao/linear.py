"""torchao's linear layers with MX and NVFP4 weights, on the paths that need no Blackwell GPU."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from samebits import contracts
from samebits.adapters.torch.int4 import summing_in_float32
from samebits.harness.adapter import Adapter
from samebits.harness.scenario import Function
from samebits.inference.packed.reference import join_nibbles
from samebits.inference.scaled import Scaled


def _mx_tensor(matrix: Scaled, dtype: torch.dtype) -> Any:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.quantization.quantize_.common import KernelPreference

    is_fp4 = matrix.values.dtype is torch.uint8
    return MXTensor(
        (join_nibbles(matrix.values) if is_fp4 else matrix.values).contiguous(),
        matrix.scales.to(torch.float8_e8m0fnu).contiguous(),
        torch.float4_e2m1fn_x2 if is_fp4 else matrix.values.dtype,
        matrix.block[1],
        dtype,
        KernelPreference.EMULATED,
        act_quant_kwargs=None,
        is_swizzled_scales=False,
    )


def prepare_mx(weight: Scaled, dtype: torch.dtype) -> Function:
    matrix = _mx_tensor(weight, dtype)
    return summing_in_float32(lambda x: F.linear(_mx_tensor(x, dtype), matrix))


def prepare_nvfp4(weight: Scaled, dtype: torch.dtype) -> Function:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    scales = weight.scales.to(torch.float8_e4m3fn)
    matrix = NVFP4Tensor(join_nibbles(weight.values).contiguous(), scales, weight.block[1], dtype, weight.global_scale)
    return summing_in_float32(lambda x: F.linear(x, matrix))


_adapter = partial(Adapter, contracts.scaled_linear, requires=["torchao>=0.17"])
mxfp8_linear = _adapter(prepare_mx, supports={"weights": "mxfp8", "activations": "mxfp8", "multiple_of": (1, 32)})
# It raises for a weight of one row, since it tells a transposed tensor by its strides.
mxfp4_linear = _adapter(prepare_mx, supports={"weights": "mxfp4", "activations": "mxfp4", "multiple_of": (2, 32)})
# It rounds the product of the global scale and a block's scale to the layer's dtype.
nvfp4_linear = _adapter(
    prepare_nvfp4,
    supports={"weights": "nvfp4", "activations": None, "multiple_of": (1, 16), "scale_dtype": torch.bfloat16},
)
