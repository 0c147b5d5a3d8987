"""The contract of a linear layer whose weights, and perhaps activations, are narrow numbers with scales."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from samebits.contracts._gemm import linear_contract, quantized_to, rounds_partial_sums
from samebits.contracts._gemm.operands import Gemm
from samebits.contracts._options import multiples_of_n_and_k, one_of, weight_dtypes
from samebits.contracts._quantized_formats import FORMATS
from samebits.core.errors import InputError
from samebits.harness.problem import Problem
from samebits.harness.scenario import Function
from samebits.harness.subject import Subject
from samebits.inference.scaled import Scaled

Prepare = Callable[[Scaled, torch.dtype], Function]
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.float8_e4m3fn)


def scaled_linear(
    prepare: Prepare,
    weights: str = "fp8-block",
    activations: str | None = "fp8-group",
    *,
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    multiple_of: tuple[int, int] | Mapping[str, int] = (1, 1),
    scale_dtype: torch.dtype = torch.float32,
    accumulate: str = "fp32",
    quantizes_to: str | None = None,
    **options: Any,
) -> Subject:
    """`prepare(weight, dtype)` returns `layer`, and `layer(x)` gives `x @ weight.T` as `[M, N]` in `dtype`.

    `weight` is a `Scaled` [N, K] of the format `weights`, and `x` one [M, K] of the format `activations`. If that is
    None, `x` is a tensor in `dtype`, and `quantizes_to` names the format to which the layer itself rounds it, if any.
    `scale_dtype` is the type in which the kernel keeps its scales; they still arrive as float32. `multiple_of` and
    `accumulate` are as for `int4_linear`, and the other options are those of every contract.
    """
    one_of("weights", weights, *FORMATS)
    if activations is not None:
        one_of("activations", activations, *FORMATS)
        if quantizes_to is not None:
            raise InputError("quantizes_to is for a layer that takes a plain tensor: pass activations=None with it")
    if scale_dtype not in _SCALE_DTYPES:
        raise InputError(f"scale_dtype must be among {', '.join(map(str, _SCALE_DTYPES))}, not {scale_dtype!r}")
    if scale_dtype is torch.float8_e4m3fn and weights != "int4-group":
        raise InputError(f"scale_dtype={scale_dtype} is only for weights='int4-group'")
    if scale_dtype is torch.float8_e8m0fnu and "nvfp4" in (weights, activations):
        raise InputError(f"scale_dtype={scale_dtype} cannot hold the scales of nvfp4")
    gemms = [
        Gemm(
            dtype,
            FORMATS[weights],
            FORMATS[activations] if activations else quantized_to(quantizes_to),
            quantizes=quantizes_to is not None,
            rounds_partial_sums=rounds_partial_sums(accumulate),
            scale_dtype=scale_dtype,
        )
        for dtype in weight_dtypes(dtypes)
    ]
    contract = linear_contract("scaled_linear", gemms, _build)
    return contract(prepare, multiple_of=multiples_of_n_and_k(multiple_of), **options)


def _build(prepare: Prepare, problem: Problem, *parts: torch.Tensor) -> Function:
    return prepare(problem.gemm.weights.with_scales(*parts), problem.dtype)
