"""GemLite's INT4 layer, with its autotuning off."""

from __future__ import annotations

import torch

from samebits import contracts
from samebits.harness.adapter import Adapter, UpstreamFailure
from samebits.harness.scenario import Function


def prepare(codes: torch.Tensor, scales: torch.Tensor, group_size: int) -> Function:
    import gemlite

    gemlite.set_autotune(False)
    n, k = codes.shape
    layer = gemlite.GemLiteLinear(4, group_size, k, n, gemlite.DType.BF16, gemlite.DType.BF16)
    layer.pack((codes + 8).to(torch.uint8), scales, torch.full_like(scales, 8))
    return layer


int4_layer = Adapter(
    contracts.int4_linear,
    prepare,
    requires=["gemlite>=0.6"],
    devices=["cuda"],
    supports={"group_sizes": (128,), "multiple_of": (128, 256), "accumulate": "bf16"},
    known_failures=[
        UpstreamFailure(
            "repeatable/*/rows=1", "gemlite>=0.6,<0.7", "at one row it splits K, and adds the parts with atomics"
        ),
    ],
)
