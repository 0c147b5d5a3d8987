"""Plain torch for two things that the official wheel cannot do on a CPU: run experts, and requantize to FP8."""

from __future__ import annotations

import torch
from torch.nn import functional


def _clamped_swiglu(joined: torch.Tensor) -> torch.Tensor:
    """gpt-oss's activation. Its gate and up channels alternate."""
    gate, up = joined[:, 0::2].clamp(max=7), joined[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def _activated(joined: torch.Tensor, name: str) -> torch.Tensor:
    if name == "swigluoai":
        return _clamped_swiglu(joined)
    if name == "relu2_no_mul":
        return joined.relu().square()
    gate, up = joined.chunk(2, dim=1)
    if name == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[name]) * up


def _run_experts(
    output: torch.Tensor, hidden: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor,
    gate_up_bias: torch.Tensor | None, down_bias: torch.Tensor | None, weights: torch.Tensor, chosen: torch.Tensor,
    inputs_are_weighted: bool, activation: str, instruction_set: str,
) -> None:  # fmt: skip
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, slots = (chosen == expert).nonzero(as_tuple=True)
        first, second = (None if bias is None else bias[expert].to(hidden.dtype) for bias in (gate_up_bias, down_bias))
        inner = _activated(functional.linear(hidden[tokens], gate_up[expert], first).float(), activation)
        outer = functional.linear(inner.to(hidden.dtype), down[expert], second).float()
        total.index_add_(0, tokens, outer if inputs_are_weighted else outer * weights[tokens, slots, None])
    output.copy_(total)


def _prepack(weight: torch.Tensor, output: torch.Tensor, instruction_set: str) -> None:
    output.copy_(weight)


def _quantize(output: torch.Tensor, values: torch.Tensor, scale: torch.Tensor, group: list[int] | None) -> None:
    largest = torch.finfo(output.dtype).max
    output[: len(values)] = (values.float() / scale.item()).clamp(-largest, largest).to(output.dtype)


def supply_ops(library: torch.library.Library) -> None:
    library.define("static_scaled_fp8_quant(Tensor(a!) result, Tensor input, Tensor scale, int[]? group_shape) -> ()")
    library.define("prepack_moe_weight(Tensor weight, Tensor(a!) output, str isa) -> ()")
    library.define(
        "cpu_fused_moe(Tensor(a!) output, Tensor input, Tensor w13, Tensor w2, Tensor? w13_bias, Tensor? w2_bias, "
        "Tensor topk_weights, Tensor topk_ids, bool skip_weighted, str act, str isa) -> ()"
    )
    library.impl("static_scaled_fp8_quant", _quantize, "CPU")
    library.impl("prepack_moe_weight", _prepack, "CPU")
    library.impl("cpu_fused_moe", _run_experts, "CPU")
