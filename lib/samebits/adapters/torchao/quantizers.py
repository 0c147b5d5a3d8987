"""torchao's quantizers to MX and NVFP4 that are written in torch, and so run on any GPU and on the CPU."""

from __future__ import annotations

from functools import partial

import torch

from samebits import contracts
from samebits.harness.adapter import Adapter, UpstreamFailure
from samebits.harness.scenario import Function

Tensor = torch.Tensor


def to_mx(to: str, mode: str, x: Tensor) -> tuple[Tensor, Tensor]:
    from torchao.prototype.mx_formats import ScaleCalculationMode, kernels, mx_tensor

    dtype = torch.float4_e2m1fn_x2 if to == "mxfp4" else torch.float8_e4m3fn
    scales, values = mx_tensor.to_mx(x, dtype, 32, ScaleCalculationMode(mode))
    return kernels.unpack_uint4(values) if to == "mxfp4" else values, scales.float()


def to_nvfp4(has_global_scale: bool, x: Tensor) -> tuple[Tensor, ...]:
    from torchao.prototype.mx_formats import kernels, nvfp4_tensor

    global_scale = [nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())] if has_global_scale else []
    scales, values = nvfp4_tensor.nvfp4_quantize(x, 16, *global_scale)
    return kernels.unpack_uint4(values), scales.float(), *global_scale


_ZEROS_GIVE_NAN = UpstreamFailure(
    "reference/*/zeros",
    "torchao>=0.17,<0.19",
    "a tensor of zeros gets a global scale of 0, and then block scales of NaN",
)


def _adapter(kernel: Function, to: str, block: int, *known_failures: UpstreamFailure) -> Adapter:
    supports = {"to": to, "multiple_of": {"K": block}}
    return Adapter(
        contracts.quantize, kernel, requires=["torchao>=0.17"], supports=supports, known_failures=known_failures
    )


def _mx(to: str, mode: str) -> Adapter:
    return _adapter(partial(to_mx, to, mode), to, 32)


mxfp8_quantizers = {mode: _mx("mxfp8", mode) for mode in ("floor", "rceil", "ceil", "even")}
mxfp4_quantizers = {mode: _mx("mxfp4", mode) for mode in ("floor", "rceil", "ceil", "even")}
nvfp4_quantizer = _adapter(partial(to_nvfp4, False), "nvfp4", 16)
nvfp4_two_level_quantizer = _adapter(partial(to_nvfp4, True), "nvfp4", 16, _ZEROS_GIVE_NAN)
