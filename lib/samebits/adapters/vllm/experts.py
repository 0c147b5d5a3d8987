"""vLLM's routers and its fused experts."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from samebits import contracts
from samebits.adapters.gpus import why_not_hopper
from samebits.engine.launch import import_vllm
from samebits.harness.adapter import Adapter, UpstreamFailure
from samebits.harness.scenario import Function
from samebits.inference.packed.reference import join_nibbles
from samebits.inference.scaled import Scaled

Tensor = torch.Tensor


def _require_dense(*tensors: Tensor | None) -> None:
    """Refuses the views that vLLM never makes. These kernels take no strides."""
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        raise ValueError("vLLM's routers and experts take contiguous tensors")


def route(logits: Tensor, bias: Tensor | None, top_k: int) -> tuple[Tensor, Tensor]:
    import_vllm("cuda")
    from vllm import _custom_ops as ops

    _require_dense(logits, bias)
    weights, ids, sources = (
        logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)
    )
    (ops.topk_softmax if bias is None else ops.topk_sigmoid)(weights, ids, sources, logits, True, bias)
    return ids, weights


def route_in_groups(logits: Tensor, bias: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    import_vllm("cuda")
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk

    _require_dense(logits, bias)
    weights, ids = fused_grouped_topk(logits, logits, top_k, True, bias, 8, 4, "sigmoid")
    return ids, weights


def _fused(gate_up: Tensor, down: Tensor, quantization: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    _require_dense(x, weights)
    return fused_experts(x, gate_up, down, weights, ids.int().contiguous(), quant_config=quantization)


def prepare_dense(gate_up: Tensor, down: Tensor) -> Function:
    import_vllm("cuda")
    return partial(_fused, gate_up, down, None)


def prepare_8_bits(weights: str, gate_up: Scaled, down: Scaled) -> Function:
    import_vllm("cuda")
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

    by_row = weights.endswith("-row")
    scales = [one.scales.flatten() if weights == "fp8-tensor" else one.scales for one in (gate_up, down)]
    quantization = FusedMoEQuantConfig.make(
        gate_up.values.dtype,
        per_act_token_quant=by_row,
        per_out_ch_quant=by_row,
        block_shape=[128, 128] if weights == "fp8-block" else None,
        w1_scale=scales[0],
        w2_scale=scales[1],
    )
    return partial(_fused, gate_up.values, down.values, quantization)


def prepare_4_bits(gate_up: Scaled, down: Scaled) -> Function:
    import_vllm("cuda")
    from vllm.model_executor.layers.fused_moe.config import int4_w4a16_moe_quant_config

    first, second = (
        join_nibbles((one.values + 8).to(torch.uint8).flatten(0, 1)).unflatten(0, one.values.shape[:2])
        for one in (gate_up, down)
    )
    quantization = int4_w4a16_moe_quant_config(gate_up.scales.bfloat16(), down.scales.bfloat16(), block_shape=[0, 128])
    return partial(_fused, first, second, quantization)


def prepare_cutlass(gate_up: Scaled, down: Scaled) -> Function:
    import_vllm("cuda")
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import run_cutlass_moe_fp8

    count, width, inner = down.values.shape
    of_x, of_gate_up, of_h = (torch.full((count,), size, device=down.device) for size in (width, 2 * inner, inner))

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        _require_dense(x, weights)
        values, scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        run_cutlass_moe_fp8(
            y := torch.empty_like(x),
            values,
            gate_up.values,
            down.values,
            ids.int().contiguous(),
            MoEActivation.SILU,
            global_num_experts=count,
            expert_map=None,
            w1_scale=gate_up.scales,
            w2_scale=down.scales,
            a1q_scale=scales,
            a2_scale=None,
            ab_strides1=of_x,
            ab_strides2=of_h,
            c_strides1=of_gate_up,
            c_strides2=of_x,
            workspace13=x.new_empty(ids.numel(), max(2 * inner, width)),
            workspace2=x.new_empty(ids.numel(), max(inner, width)),
            expert_num_tokens=None,
            out_dtype=x.dtype,
            per_act_token=True,
            per_out_ch=True,
            use_batched_format=False,
            topk_weights=weights,
            permute_scratch=None,
        )
        return y

    return layer


_adapter = partial(Adapter, requires=["vllm"], devices=["cuda"], claims={"graph"})
_router = partial(_adapter, contracts.router)
topk_softmax = _router(route, claims={"batch-invariant", "graph"})
topk_sigmoid = _router(
    route,
    supports={"scoring": "sigmoid"},
    known_failures=[
        UpstreamFailure(
            f"reference/*-E{count}-*",
            "vllm==0.36.*",
            "with more than 512 experts whose biases are far below zero, it puts expert 0 in every slot",
        )
        for count in (513, 1024)
    ],
)
grouped_topk = _router(
    route_in_groups,
    supports={"scoring": "sigmoid", "groups": (8, 4)},
    known_failures=[
        UpstreamFailure(
            "reference/*-extreme/*",
            "vllm==0.36.*",
            "its sigmoid loses small scores: weights are off for logits near -12, and all zero below -18",
        ),
        UpstreamFailure("reference/bf16-*", "vllm==0.36.*", "at some sizes it rounds the scores to bfloat16"),
    ],
)

_experts = partial(_adapter, contracts.experts)
# Triton compiles its kernels anew for each top_k, for each tile that the number of tokens selects, and for the
# alignment of each size.
_SIZES = {"E": (8, 16, 257), "top_k": 8, "I": (128, 384), "K": (128, 2048), "rows": (1, 18, 130, 1026)}


def _8_bits(weights: str) -> Adapter:
    return _experts(partial(prepare_8_bits, weights), supports={"weights": weights, "sizes": _SIZES})


fused_experts = _experts(prepare_dense, supports={"sizes": _SIZES | {"rows": (1, 18, 66, 130, 1026)}})
fp8_tensor_experts, fp8_row_experts = _8_bits("fp8-tensor"), _8_bits("fp8-row")
fp8_block_experts, int8_experts = _8_bits("fp8-block"), _8_bits("int8-row")
w4a16_experts = _experts(
    prepare_4_bits,
    supports={"weights": "int4-group", "weight_only": True, "sizes": _SIZES},
    known_failures=[
        UpstreamFailure("repeatable", "vllm==0.36.*", "with few tokens for each expert, equal calls give other bytes")
    ],
)
cutlass_experts = _experts(prepare_cutlass, supports={"weights": "fp8-row", "sizes": _SIZES}, obstacle=why_not_hopper)
