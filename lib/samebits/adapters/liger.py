"""Liger's Triton kernels for training: the forward passes of its norms, activations and rotary embedding."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from samebits import contracts
from samebits.harness.adapter import Adapter
from samebits.harness.scenario import Function

Tensor = torch.Tensor


def forward(function: str, *inputs: Any) -> Any:
    from liger_kernel import ops

    return getattr(ops, function).apply(*inputs)


def normalize(casting_mode: str, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return forward("LigerRMSNormFunction", x, weight, eps, 0.0, casting_mode)


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Half of the heads are keys. Liger takes [batch, heads, tokens, D], and tables as transformers makes them."""
    query, key = x[None].transpose(1, 2).tensor_split(2, dim=1)
    tables = (table[None, positions].repeat(1, 1, 2) for table in (cos, sin))
    return torch.cat(forward("LigerRopeFunction", query, key, *tables), dim=1)[0].transpose(0, 1)


def _adapter(contract: Function, kernel: Function, **supports: Any) -> Adapter:
    return Adapter(
        contract, kernel, requires=["liger-kernel>=0.8.7"], devices=["cuda"], supports=supports, claims={"graph"}
    )


# Triton compiles a kernel for each size, and Liger takes rows of up to 65,536.
_by_row = partial(_adapter, sizes={"K": (1, 17, 128, 513, 2880, 4096, 14336, 65536)})

rms_norm = _by_row(contracts.rms_norm, partial(normalize, "llama"))
gemma_rms_norm = _by_row(contracts.rms_norm, partial(normalize, "gemma"))
fused_add_rms_norm = _by_row(contracts.rms_norm, partial(forward, "LigerFusedAddRMSNormFunction"), residual=True)
silu = _by_row(contracts.gated_activation, partial(forward, "LigerSiLUMulFunction"))
gelu_tanh = _by_row(contracts.gated_activation, partial(forward, "LigerGELUMulFunction"), kind="gelu-tanh")
rotary_halves = _adapter(contracts.rotary, rotate, sizes={"H": (5, 40), "D": (32, 80, 128)}, mutates=(0,))
