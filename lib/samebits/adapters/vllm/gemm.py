"""vLLM's GEMMs of FP8 and INT8 operands, and its INT4 kernels with zero points or FP8 activations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from samebits import contracts
from samebits.adapters.gpus import why_no_fp8, why_not_hopper
from samebits.adapters.torch.scaled import by_column
from samebits.adapters.vllm import kernels
from samebits.engine.launch import import_vllm
from samebits.harness.adapter import Adapter, UpstreamFailure
from samebits.harness.scenario import Function
from samebits.inference.scaled import Scaled

_FP8 = torch.float8_e4m3fn


def cutlass(weight: Scaled, dtype: torch.dtype) -> Function:
    import_vllm("cuda")
    from vllm import _custom_ops as ops

    return lambda x: ops.cutlass_scaled_mm(x.values, weight.values.t(), by_column(x.scales), weight.scales.t(), dtype)


def cutlass_int4(weight: Scaled, dtype: torch.dtype) -> Function:
    import_vllm("cuda")
    from vllm import _custom_ops as ops

    packed = ops.cutlass_encode_and_reorder_int4b(kernels.words_of(weight.values & 15).t())
    scales = ops.cutlass_pack_scale_fp8(weight.scales.t().contiguous().to(_FP8))
    by_channel = weight.scales.new_ones(len(weight.values))
    return lambda x: ops.cutlass_w4a8_mm(x.values, packed, scales, weight.block[1], by_channel, x.scales, dtype)


def triton_blockwise(weight: Scaled, dtype: torch.dtype) -> Function:
    import_vllm("cuda")
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm

    return lambda x: w8a8_triton_block_scaled_mm(
        x.values, weight.values, x.scales, weight.scales, list(weight.block), dtype
    )


def triton_by_row(weight: Scaled, dtype: torch.dtype) -> Function:
    import_vllm("cuda")
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm

    return lambda x: triton_scaled_mm(x.values, weight.values.t(), x.scales.contiguous(), weight.scales, dtype)


def triton_int4(codes: torch.Tensor, scales: torch.Tensor, group_size: int, zeros: torch.Tensor) -> Function:
    import_vllm("cuda")
    from vllm.model_executor.kernels.linear.mixed_precision.triton_w4a16 import triton_w4a16_gemm

    packed, by_group, packed_zeros = (
        kernels.words_of(codes.t() + 8),
        scales.t().contiguous(),
        kernels.words_of(zeros.t() + 8),
    )
    return lambda x: triton_w4a16_gemm(x, packed, by_group, packed_zeros, group_size)


_adapter = partial(Adapter, requires=["vllm"], devices=["cuda"], claims={"graph"})
_16_BITS = (torch.bfloat16, torch.float16)


def _scaled(
    prepare: Function, weights: str, activations: str, unit: int, obstacle: Callable[[str], str | None], **supports: Any
) -> Adapter:
    """Returns the adapter of a kernel whose N and K are multiples of `unit`."""
    supports |= {"weights": weights, "activations": activations, "multiple_of": (unit, unit)}
    return _adapter(contracts.scaled_linear, prepare, obstacle=obstacle, supports=supports)


cutlass_fp8_tensor = _scaled(cutlass, "fp8-tensor", "fp8-tensor", 16, why_no_fp8, dtypes=_16_BITS)
cutlass_fp8_row = _scaled(cutlass, "fp8-row", "fp8-row", 16, why_no_fp8, dtypes=_16_BITS)
cutlass_fp8_block = _scaled(cutlass, "fp8-block", "fp8-group", 128, why_not_hopper, dtypes=_16_BITS)
cutlass_int8 = _scaled(cutlass, "int8-row", "int8-row", 16, why_not_hopper, dtypes=_16_BITS)
cutlass_w4a8 = replace(
    _scaled(cutlass_int4, "int4-group", "fp8-row", 128, why_not_hopper, scale_dtype=_FP8),
    known_failures=[UpstreamFailure("sliced-inputs", "vllm==0.36.*", "it ignores the strides of x and of its scales")],
)
# Triton takes any sizes, and compiles once more for each that is no multiple of 16.
triton_fp8_block = _scaled(triton_blockwise, "fp8-block", "fp8-group", 16, why_no_fp8)
triton_fp8_row = _scaled(triton_by_row, "fp8-row", "fp8-row", 16, why_no_fp8)
triton_int8 = _scaled(triton_by_row, "int8-row", "int8-row", 16, lambda device: None)
triton_w4a16 = _adapter(
    contracts.int4_linear, triton_int4, supports={"zero_points": True, "group_sizes": (128,), "multiple_of": (16, 128)}
)
machete_zero_points = _adapter(
    contracts.int4_linear,
    kernels.machete,
    obstacle=lambda device: kernels.why_unloadable("machete"),
    supports={"zero_points": True, "dtypes": _16_BITS, "group_sizes": (128,), "multiple_of": (128, 128)},
)
