"""vLLM's FlashAttention 3 and its Triton attention, called as its back ends call them."""

from __future__ import annotations

from functools import partial

import torch

from samebits import contracts
from samebits.contracts import AttentionBatch
from samebits.engine.launch import import_vllm
from samebits.harness.adapter import Adapter, UpstreamFailure

_SEGMENTS = 16  # into which the Triton kernel splits the keys of a small batch
_SPLIT_BELOW = 128  # requests times key heads


def _window(batch: AttentionBatch) -> list[int]:
    return [-1, -1] if batch.window is None else [batch.window - 1, 0]


def flash_attention(batch: AttentionBatch) -> torch.Tensor:
    import_vllm("cuda")
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    q, k, q_v, value_size = batch.q, batch.k_cache, None, batch.v_cache.shape[-1]
    if value_size < q.shape[-1]:  # a latent cache: the values are the first part of the keys
        q, k, q_v = q[..., value_size:], k[..., value_size:], q[..., :value_size]
    return flash_attn_varlen_func(
        q, k, batch.v_cache, batch.max_query_length, batch.query_starts, batch.max_kv_length,
        seqused_k=batch.kv_lengths, q_v=q_v, softmax_scale=batch.scale, causal=True, window_size=_window(batch),
        softcap=batch.softcap or 0.0, block_table=batch.page_table, fa_version=3,
        s_aux=None if batch.sinks is None else batch.sinks.to(q.dtype),
    )  # fmt: skip


def unified_attention(batch: AttentionBatch, splits: bool = True) -> torch.Tensor:
    import_vllm(batch.q.device.type)
    from vllm.v1.attention.ops import triton_unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    q, output, scratch = batch.q, batch.q.new_empty(batch.q.shape), {}
    if splits:
        most = _SPLIT_BELOW // batch.k_cache.shape[2]
        empty = partial(torch.empty, most, q.shape[1], _SEGMENTS, device=q.device)
        scratch = {
            "seq_threshold_3D": most,
            "num_par_softmax_segments": _SEGMENTS,
            "softmax_segm_output": empty(1 << (q.shape[2] - 1).bit_length()),
            "softmax_segm_max": empty(),
            "softmax_segm_expsum": empty(),
        }
    # It takes no strides for these, and with misread ones it would leave its buffers.
    starts, lengths, table = (one.contiguous() for one in (batch.query_starts, batch.kv_lengths, batch.page_table))
    triton_unified_attention.unified_attention(
        q, batch.k_cache, batch.v_cache, output, starts, batch.max_query_length, lengths,
        batch.max_kv_length, batch.scale, True, _window(batch), table, batch.softcap or 0.0,
        None, batch.k_scale, batch.v_scale, sinks=None if batch.sinks is None else batch.sinks.contiguous(),
        kv_quant_mode=KVQuantMode.NONE if batch.k_scale is None else KVQuantMode.FP8_PER_TENSOR, **scratch,
    )  # fmt: skip
    return output


def _why_no_flash_attention_3(device: str) -> str | None:
    import_vllm(device)
    from vllm.vllm_flash_attn.flash_attn_interface import fa_version_unsupported_reason

    return fa_version_unsupported_reason(3)


def _why_no_fp8(device: str) -> str | None:
    return "its FP8 cache needs compute capability 8.9" if torch.cuda.get_device_capability() < (8, 9) else None


_CLAIMS = {"batch-invariant", "chunk-invariant", "graph"}
_adapter = partial(Adapter, contracts.attention, requires=["vllm"], devices=["cuda"], claims=_CLAIMS)


def _known(case: str, reason: str) -> UpstreamFailure:
    return UpstreamFailure(case, "vllm==0.36.*", reason)


_SPLITS = [
    _known(
        "batch-invariant", "it splits the keys differently as the batch changes, and with that the order of summation"
    ),
    _known("chunk-invariant", "it splits the keys differently for few queries, and with that the order of summation"),
]
_DENSE_HEADS = [
    _known(f"sliced-inputs/*-input0-{view}", "it takes no stride for the last axis of q, and does not check it")
    for view in ("every-second-column", "*transposed")
]
_SEES_THE_FUTURE = "in a long prefill with a window of 1,000, some queries see later keys"
_SINK_OVERFLOWS = "the output is zero when a sink leads all the scores of the first split by far"

flash_attention_3 = _adapter(
    flash_attention,
    obstacle=_why_no_flash_attention_3,
    supports={"head_sizes": (128,), "features": ("window", "softcap", "sinks", "latent"), "windows": (37, 1000)},
    known_failures=[
        *_SPLITS,
        _known("reference/*/window1000-prefill*", _SEES_THE_FUTURE),
        _known("reference/*-page16-sinks-needle/*", _SINK_OVERFLOWS),
    ],
)
# Triton compiles it anew for each size, number of heads and window.
triton_attention = _adapter(
    unified_attention,
    obstacle=_why_no_fp8,
    supports={
        "head_sizes": (128,),
        "features": ("window", "softcap", "sinks", "fp8-cache"),
        "heads": [(6, 2)],
        "windows": [37],
        "max_rows": 17,
    },
    known_failures=[*_SPLITS, *_DENSE_HEADS],
)
triton_attention_unsplit = _adapter(
    partial(unified_attention, splits=False),
    supports={"head_sizes": (64,), "heads": [(4, 2)]},
    known_failures=_DENSE_HEADS,
)
