"""torch's GEMMs of FP8 and INT8 operands."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F

from samebits import contracts
from samebits.adapters.gpus import why_no_fp8, why_not_hopper
from samebits.harness.adapter import Adapter, UpstreamFailure
from samebits.harness.scenario import Function
from samebits.inference.scaled import Scaled


def by_column(matrix: torch.Tensor) -> torch.Tensor:
    """Returns a column-major copy, with those strides even where an axis has the size 1."""
    return matrix.new_empty(matrix.shape[::-1]).t().copy_(matrix)


def prepare_scaled_mm(weight: Scaled, dtype: torch.dtype, fast: bool = False) -> Function:
    scales = weight.scales.view(1, -1)
    return lambda x: torch._scaled_mm(
        x.values, weight.values.t(), x.scales, scales, out_dtype=dtype, use_fast_accum=fast
    )


def prepare_blockwise(weight: Scaled, dtype: torch.dtype) -> Function:
    """torch refuses `use_fast_accum` with such scales."""
    scales = weight.scales.t()
    return lambda x: torch._scaled_mm(x.values, weight.values.t(), by_column(x.scales), scales, out_dtype=dtype)


def prepare_functional(weight: Scaled, dtype: torch.dtype) -> Function:
    scales = F.pad(weight.scales, (0, -weight.scales.shape[1] % 4)).t()  # cuBLAS takes the blocks along K in fours
    by_group, by_block = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return lambda x: F.scaled_mm(
        x.values, weight.values.t(), by_column(x.scales), by_group, scales, by_block, output_dtype=dtype
    )


def prepare_int_mm(weight: Scaled, dtype: torch.dtype) -> Function:
    def layer(x: Scaled) -> torch.Tensor:
        rows = len(x.values)
        padded = F.pad(x.values, (0, 0, 0, -rows % 32))  # on a GPU it takes only more than 16 rows
        return (torch._int_mm(padded, weight.values.t())[:rows] * x.scales * weight.scales.t()).to(dtype)

    return layer


_adapter = partial(Adapter, contracts.scaled_linear, devices=["cuda"], claims={"graph"})
_BY_TENSOR = {"weights": "fp8-tensor", "activations": "fp8-tensor", "multiple_of": (16, 16)}
_BY_ROW = {"weights": "fp8-row", "activations": "fp8-row", "multiple_of": (16, 16)}
_prepare_fast = partial(prepare_scaled_mm, fast=True)

scaled_mm_tensor = _adapter(prepare_scaled_mm, obstacle=why_no_fp8, supports=_BY_TENSOR)
scaled_mm_tensor_fast = _adapter(_prepare_fast, obstacle=why_no_fp8, supports=_BY_TENSOR)
scaled_mm_row = _adapter(prepare_scaled_mm, obstacle=why_no_fp8, supports=_BY_ROW)
scaled_mm_row_fast = _adapter(_prepare_fast, obstacle=why_no_fp8, supports=_BY_ROW)
scaled_mm_block = _adapter(
    prepare_blockwise, obstacle=why_not_hopper, supports={"multiple_of": {"rows": 4, "N": 128, "K": 512}}
)
# The sizes that torch also takes, apart from the others so that wrong outputs do not spoil their measurements.
scaled_mm_block_short_k = _adapter(
    prepare_blockwise,
    requires=["torch==2.11.*"],
    obstacle=why_not_hopper,
    supports={
        "multiple_of": {"rows": 4},
        "sizes": {"N": 256, "K": (128, 512)},
        "dtypes": (torch.float16,),
        "max_rows": 128,
    },
    known_failures=[
        UpstreamFailure(
            "reference/*-N256-K128-*",
            "torch==2.11.*",
            "cuBLAS expects each row of the weight's scales padded to four, and _scaled_mm passes them unpadded",
        )
    ],
)
functional_scaled_mm = _adapter(
    prepare_functional, obstacle=why_not_hopper, supports={"multiple_of": {"rows": 4, "N": 128, "K": 128}}
)
int_mm = _adapter(
    prepare_int_mm,
    supports={"weights": "int8-row", "activations": "int8-row", "multiple_of": (8, 8)},
    claims={"batch-invariant", "graph"},
)
