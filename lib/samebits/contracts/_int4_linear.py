"""The contract of a linear layer with INT4 weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from samebits.contracts._gemm import linear_contract, quantized_to, rounds_partial_sums
from samebits.contracts._gemm.operands import Gemm
from samebits.contracts._options import multiples_of_n_and_k, weight_dtypes
from samebits.contracts._quantized_formats import FORMATS
from samebits.harness.problem import Problem, positive_ints
from samebits.harness.scenario import Function
from samebits.harness.subject import Subject


def int4_linear(
    prepare: Callable[..., Function],
    group_sizes: Sequence[int] = (32, 128),
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    multiple_of: tuple[int, int] | Mapping[str, int] = (1, 1),
    accumulate: str = "fp32",
    *,
    zero_points: bool = False,
    quantizes_to: str | None = None,
    **options: Any,
) -> Subject:
    """`prepare(codes, scales, group_size)` returns `layer`, and `layer(x[M, K])` gives `y[M, N]`.

    `codes` is int8 [N, K] in -8..7, and `scales` is [N, ceil(K / group_size)] in x's dtype, of either sign. With
    `zero_points`, `prepare` also gets `zeros`: int8 in -8..7, shaped like the scales, to subtract from the codes.
    `multiple_of` states the N and K that the kernel supports. `accumulate="bf16"` admits a kernel that rounds its
    partial sums, and `quantizes_to` one that quantizes x to that format. The other options are those of every contract.
    """
    gemms = [
        Gemm(
            dtype,
            replace(FORMATS["int4-group"], block=(1, group)),
            quantized_to(quantizes_to),
            quantizes=quantizes_to is not None,
            rounds_partial_sums=rounds_partial_sums(accumulate),
            scale_dtype=dtype,
            is_int4_linear=True,
            zero_points=bool(zero_points),
        )
        for dtype, group in product(weight_dtypes(dtypes), positive_ints("group_sizes", group_sizes))
    ]
    contract = linear_contract("int4_linear", gemms, _build)
    return contract(prepare, multiple_of=multiples_of_n_and_k(multiple_of), **options)


def _build(
    prepare: Callable[..., Function], problem: Problem, codes: torch.Tensor, scales: torch.Tensor, *zeros: torch.Tensor
) -> Function:
    return prepare(codes, scales, problem.group, *zeros)
