"""torch's dense linear layer and its INT4 kernel."""

from __future__ import annotations

from contextlib import ExitStack

import torch
import torch.nn.functional as F

from samebits import contracts
from samebits.harness.adapter import Adapter
from samebits.harness.scenario import Function


def summing_in_float32(layer: Function) -> Function:
    """Returns the layer with cuBLAS forbidden to round the partial sums of a split, as it does at a few odd sizes."""
    settings = torch.backends.cuda.matmul
    names = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")

    def call(*inputs: torch.Tensor) -> torch.Tensor:
        with ExitStack() as restore:
            for name in names:
                restore.callback(setattr, settings, name, getattr(settings, name))
                setattr(settings, name, False)
            return layer(*inputs)

    return call


def prepare_dense(codes: torch.Tensor, scales: torch.Tensor, group_size: int) -> Function:
    weight = codes.to(scales.dtype) * scales.repeat_interleave(group_size, dim=1)[:, : codes.shape[1]]
    return summing_in_float32(lambda x: F.linear(x, weight))


def prepare_int4(codes: torch.Tensor, scales: torch.Tensor, group_size: int) -> Function:
    nibbles = codes + 8
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], dim=2).transpose(0, 1).contiguous()
    if codes.is_cuda:
        pairs = nibbles[:, 0::2].to(torch.uint8) << 4 | nibbles[:, 1::2].to(torch.uint8)
        packed, multiply = torch._convert_weight_to_int4pack(pairs, 8), torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(nibbles.int(), 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    return lambda x: multiply(x, packed, group_size, scales_and_zeros)


dense_linear = Adapter(
    contracts.int4_linear, prepare_dense, supports={"group_sizes": (32,), "dtypes": (torch.bfloat16, torch.float16)}
)
int4_kernel = Adapter(
    contracts.int4_linear, prepare_int4, supports={"multiple_of": (16, 128)}, claims={"batch-invariant", "graph"}
)
