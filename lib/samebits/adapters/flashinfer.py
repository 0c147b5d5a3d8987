"""FlashInfer's paged prefill and decode. It builds each variant with nvcc on first use, in about a minute."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from samebits import contracts
from samebits.contracts import AttentionBatch
from samebits.harness.adapter import Adapter, UpstreamFailure

_WORKSPACE_BYTES = 256 << 20
_ALIGNMENT = 8  # elements


@cache
def _wrapper(kind: str, device: torch.device) -> Any:
    import flashinfer

    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    return getattr(flashinfer, f"Batch{kind}WithPagedKVCacheWrapper")(workspace, "NHD", backend="fa2")


def _attend(kind: str, batch: AttentionBatch) -> torch.Tensor:
    if any(stride % _ALIGNMENT for stride in batch.q.stride()[:2]):
        raise ValueError("the heads of q must start on 16 bytes, or FlashInfer poisons the CUDA context")
    (_, heads, size), (_, page_size, kv_heads, _) = batch.q.shape, batch.k_cache.shape
    pages = (batch.kv_lengths + page_size - 1) // page_size
    own_pages = batch.page_table[torch.arange(batch.page_table.shape[1], device=pages.device) < pages[:, None]]
    paging = F.pad(pages.cumsum(0), (1, 0)).int(), own_pages, batch.kv_lengths - (pages - 1) * page_size
    wrapper = _wrapper(kind, batch.q.device)
    plan = wrapper.plan if kind == "Decode" else partial(wrapper.plan, batch.query_starts.contiguous(), causal=True)
    plan(
        *paging, heads, kv_heads, size, page_size, sm_scale=batch.scale, q_data_type=batch.q.dtype,
        window_left=(batch.window or 0) - 1, logits_soft_cap=batch.softcap,
    )  # fmt: skip
    # Caches with unequal strides would need another build.
    return wrapper.run(batch.q, (batch.k_cache.contiguous(), batch.v_cache.contiguous()))


_DENSE_HEADS = UpstreamFailure(
    "sliced-inputs/*-input0-every-second-column",
    "flashinfer-python==0.7.*",
    "it takes no stride for the last axis of q, and does not check it",
)
_adapter = partial(
    Adapter, contracts.attention, requires=["flashinfer-python==0.7.*"], devices=["cuda"], known_failures=[_DENSE_HEADS]
)

paged_prefill = _adapter(partial(_attend, "Prefill"), supports={"head_sizes": (128,), "features": ("window",)})
paged_decode = _adapter(
    partial(_attend, "Decode"),
    supports={"head_sizes": (128,), "max_query_length": 1, "heads": [(4, 2), (3, 3), (8, 1), (12, 4), (32, 8)]},
)
