"""Lines for a failure whose errors are so small that the kernel may round on purpose."""

from __future__ import annotations

import torch

from samebits.contracts._gemm.operands import Gemm
from samebits.core.bits.difference import Difference


def on_sums(gemm: Gemm, expected: torch.Tensor, difference: Difference, actual: torch.Tensor) -> str | None:
    if gemm.rounds_partial_sums:
        return _if_small(gemm, expected, actual, [])
    advice = 'if the kernel rounds its partial sums on purpose, state accumulate="bf16"'
    setting = f"allow_{'fp16' if actual.dtype is torch.float16 else 'bf16'}_reduced_precision_reduction"
    if actual.is_cuda and actual.element_size() == 2 and getattr(torch.backends.cuda.matmul, setting):
        advice += f". cuBLAS does so at some sizes, unless you set torch.backends.cuda.matmul.{setting} = False"
    return _if_small(gemm, expected, actual, [advice])


def on_one_product(gemm: Gemm, expected: torch.Tensor, difference: Difference, actual: torch.Tensor) -> str | None:
    takes_float32 = not gemm.is_int4_linear and gemm.scale_dtype is torch.float32
    advice = "if the kernel keeps its scales in a narrower type on purpose, state it as scale_dtype"
    return _if_small(gemm, expected, actual, [advice] * takes_float32)


def _if_small(gemm: Gemm, expected: torch.Tensor, actual: torch.Tensor, causes: list[str]) -> str | None:
    if gemm.activations is None:
        causes = [*causes, 'if the layer quantizes x, state its format, as in quantizes_to="fp8-row"']
    errors = (actual.cpu().double() - expected.double()).abs()
    if not causes or not errors.max() <= expected.double().abs().max() / 16:
        return None
    return "the errors are small: " + ";\n".join(causes)
