"""vLLM's n-gram layer, breakable capture, INT4 kernels and rejection sampler."""

from __future__ import annotations

from functools import partial

import torch

from samebits import contracts
from samebits.adapters.vllm import kernels
from samebits.adapters.vllm.attention import flash_attention_3 as flash_attention_3
from samebits.adapters.vllm.attention import triton_attention as triton_attention
from samebits.adapters.vllm.attention import triton_attention_unsplit as triton_attention_unsplit
from samebits.adapters.vllm.cache import cache_writer as cache_writer
from samebits.adapters.vllm.cache import fp8_cache_writer as fp8_cache_writer
from samebits.adapters.vllm.cache import latent_cache_writer as latent_cache_writer
from samebits.adapters.vllm.cache import latent_fp8_cache_writer as latent_fp8_cache_writer
from samebits.adapters.vllm.cache import triton_cache_writer as triton_cache_writer
from samebits.adapters.vllm.cache import triton_fp8_cache_writer as triton_fp8_cache_writer
from samebits.adapters.vllm.experts import cutlass_experts as cutlass_experts
from samebits.adapters.vllm.experts import fp8_block_experts as fp8_block_experts
from samebits.adapters.vllm.experts import fp8_row_experts as fp8_row_experts
from samebits.adapters.vllm.experts import fp8_tensor_experts as fp8_tensor_experts
from samebits.adapters.vllm.experts import fused_experts as fused_experts
from samebits.adapters.vllm.experts import grouped_topk as grouped_topk
from samebits.adapters.vllm.experts import int8_experts as int8_experts
from samebits.adapters.vllm.experts import topk_sigmoid as topk_sigmoid
from samebits.adapters.vllm.experts import topk_softmax as topk_softmax
from samebits.adapters.vllm.experts import w4a16_experts as w4a16_experts
from samebits.adapters.vllm.gemm import cutlass_fp8_block as cutlass_fp8_block
from samebits.adapters.vllm.gemm import cutlass_fp8_row as cutlass_fp8_row
from samebits.adapters.vllm.gemm import cutlass_fp8_tensor as cutlass_fp8_tensor
from samebits.adapters.vllm.gemm import cutlass_int8 as cutlass_int8
from samebits.adapters.vllm.gemm import cutlass_w4a8 as cutlass_w4a8
from samebits.adapters.vllm.gemm import machete_zero_points as machete_zero_points
from samebits.adapters.vllm.gemm import triton_fp8_block as triton_fp8_block
from samebits.adapters.vllm.gemm import triton_fp8_row as triton_fp8_row
from samebits.adapters.vllm.gemm import triton_int8 as triton_int8
from samebits.adapters.vllm.gemm import triton_w4a16 as triton_w4a16
from samebits.adapters.vllm.ngram import our_layer, vllms_layer, whole_layer
from samebits.adapters.vllm.row_by_row import fp8_group_quantizer as fp8_group_quantizer
from samebits.adapters.vllm.row_by_row import fp8_group_ue8m0_quantizer as fp8_group_ue8m0_quantizer
from samebits.adapters.vllm.row_by_row import fp8_row_quantizer as fp8_row_quantizer
from samebits.adapters.vllm.row_by_row import fp8_tensor_quantizer as fp8_tensor_quantizer
from samebits.adapters.vllm.row_by_row import fused_add_rms_norm as fused_add_rms_norm
from samebits.adapters.vllm.row_by_row import gelu as gelu
from samebits.adapters.vllm.row_by_row import gelu_tanh as gelu_tanh
from samebits.adapters.vllm.row_by_row import int8_quantizer as int8_quantizer
from samebits.adapters.vllm.row_by_row import rms_norm as rms_norm
from samebits.adapters.vllm.row_by_row import rotary_adjacent as rotary_adjacent
from samebits.adapters.vllm.row_by_row import rotary_halves as rotary_halves
from samebits.adapters.vllm.row_by_row import silu as silu
from samebits.adapters.vllm.row_by_row import torch_top_k_top_p as torch_top_k_top_p
from samebits.adapters.vllm.row_by_row import triton_top_k_top_p as triton_top_k_top_p
from samebits.engine import VllmCapture, ngram_layer
from samebits.harness.adapter import Adapter, UpstreamFailure
from samebits.harness.known_failures import KnownFailure

_GPU = ["cuda"]
_adapter = partial(Adapter, requires=["vllm"])

_IGNORES_STRIDES = UpstreamFailure(
    "sliced-inputs",
    "vllm==0.36.*",
    "the hash's Triton kernel takes no strides, so it misreads a sliced input",
    devices=_GPU,
)
_NOT_TRACEABLE = KnownFailure(
    "the hash's launcher calls a cached function that Dynamo cannot trace",
    raises="Unsupported: can't handle functions not implemented in python",
)
_SCALE_UNROUNDED = "Inductor drops the rounding of the scale to bfloat16, so the compiled layer scales in float32"
_SPLITS_K = UpstreamFailure(
    "batch-invariant",
    "vllm>=0.26,<0.37",
    "the kernel splits K differently as the batch grows, which changes the order of summation",
)

ngram_hash = _adapter(
    contracts.ngram_ids,
    lambda config, device: ngram_layer.build_layer(config, "disk", device).compute_ngram_ids,
    supports_on={"cpu": {"max_rows": 1025}},  # its CPU path takes requests times tokens
    claims={"graph"},
    known_failures=[_IGNORES_STRIDES],
)
device_table = _adapter(contracts.fp8_lookup, partial(ngram_layer.open_table, "device"))
disk_table = _adapter(contracts.fp8_lookup, partial(ngram_layer.open_table, "disk"))
pinned_table = _adapter(contracts.fp8_lookup, partial(ngram_layer.open_table, "pinned"), devices=_GPU)

device_layer = _adapter(
    whole_layer,
    partial(vllms_layer, "device"),
    claims={"compile", "graph"},
    known_failures=[
        _IGNORES_STRIDES,
        UpstreamFailure("compile", "vllm==0.36.*", _NOT_TRACEABLE, devices=_GPU),
        UpstreamFailure("compile", "vllm>=0.34,<0.37", _SCALE_UNROUNDED, devices=["cpu"]),
    ],
)
disk_layer = _adapter(whole_layer, partial(vllms_layer, "disk"), claims={"graph"}, known_failures=[_IGNORES_STRIDES])
pinned_layer = _adapter(
    whole_layer,
    partial(vllms_layer, "pinned"),
    devices=_GPU,
    supports={"capture": VllmCapture},
    claims={"graph"},
    known_failures=[_IGNORES_STRIDES],
)
breakable_capture = _adapter(whole_layer, our_layer, devices=_GPU, supports={"capture": VllmCapture}, claims={"graph"})

# Triton's interpreter runs 20 of its rounds a second, and the contract needs millions.
sampler = _adapter(contracts.rejection_sampler, kernels.verify_drafts, devices=_GPU)

_int4 = partial(
    _adapter, contracts.int4_linear, devices=_GPU, claims={"batch-invariant", "graph"}, known_failures=[_SPLITS_K]
)
_16_BITS = (torch.bfloat16, torch.float16)
marlin = _int4(
    kernels.marlin,
    obstacle=lambda device: kernels.why_unloadable("marlin"),
    supports={"dtypes": _16_BITS, "multiple_of": (64, 128)},
)
machete = _int4(
    kernels.machete,
    obstacle=lambda device: kernels.why_unloadable("machete"),
    supports={"dtypes": _16_BITS, "group_sizes": (128,), "multiple_of": (128, 128)},
)
