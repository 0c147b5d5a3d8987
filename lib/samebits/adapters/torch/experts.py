"""Layers of experts made of torch's grouped GEMMs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from samebits import contracts
from samebits.adapters.gpus import why_not_hopper
from samebits.harness.adapter import Adapter
from samebits.harness.scenario import Function
from samebits.inference.scaled import Scaled

Tensor = torch.Tensor
Multiply = Callable[[Tensor, Tensor], Tensor]  # the rows in order of their experts, and where each expert's end


def _layer(count: int, gate_up: Multiply, down: Multiply, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    experts, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True, out_int32=True)
    gate, up = gate_up(x[order // ids.shape[1]], ends).chunk(2, dim=1)
    outputs = down(F.silu(gate) * up, ends)[order.argsort()].unflatten(0, ids.shape)
    return (outputs * weights[..., None]).sum(dim=1).to(x.dtype)


def prepare_grouped(gate_up: Tensor, down: Tensor) -> Function:
    def multiply(matrices: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
        return F.grouped_mm(rows, matrices.mT, offs=ends)

    return partial(_layer, len(down), partial(multiply, gate_up), partial(multiply, down))


def prepare_scaled(gate_up: Scaled, down: Scaled) -> Function:
    def multiply(matrices: Scaled, rows: Tensor, ends: Tensor) -> Tensor:
        scales = rows.float().abs().amax(dim=1).clamp(min=1e-12) / 448
        values = (rows / scales[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        by_row = F.ScalingType.RowWise
        return F.scaled_grouped_mm(  # type: ignore[attr-defined]
            values, matrices.values.mT, scales, by_row, matrices.scales[..., 0], by_row, offs=ends
        )

    return partial(_layer, len(down.values), partial(multiply, gate_up), partial(multiply, down))


grouped_mm = Adapter(
    contracts.experts,
    prepare_grouped,
    supports={"multiple_of": {"I": 8, "K": 8}},
    supports_on={
        "cpu": {"sizes": {"E": 9, "top_k": 3, "I": 16, "K": 32}, "max_rows": 96}
    },  # there it is a loop of GEMMs
    claims={"graph"},
)
scaled_grouped_mm = Adapter(
    contracts.experts,
    prepare_scaled,
    devices=["cuda"],
    obstacle=why_not_hopper,
    supports={"weights": "fp8-row", "sizes": {"E": (3, 8, 257), "top_k": (2, 8), "I": (16, 144), "K": (32, 2064)}},
    claims={"graph"},
)
