"""Lets the official wheel run on a CPU. It lacks the compiled CPU ops, so attention here is plain torch, not vLLM's."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from samebits.engine.cpu_ops import supply_ops


def _write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """Stores keys and values in caches of [blocks, heads, block size, head size]. A negative slot is padding."""
    live, size = (slots >= 0).nonzero().flatten(), keys.shape[2]
    for cache, new in ((keys, key), (values, value)):
        cache[slots[live] // size, :, slots[live] % size] = new[live]


def _attend(
    *, query: torch.Tensor, key_cache: torch.Tensor, value_cache: torch.Tensor, output: torch.Tensor,
    query_start_loc: torch.Tensor, seq_lens: torch.Tensor, block_table: torch.Tensor,
    scale: float, sliding_window: int, softcap: float, **others: Any,
) -> None:  # fmt: skip
    if not others["causal"] or any(others[name] is not None for name in ("alibi_slopes", "s_aux", "dynamic_causal")):
        raise NotImplementedError("samebits' attention for the CPU is causal, with no ALiBi and no sinks")
    size, sharing = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[request])
        asking, window = torch.arange(length - (end - start), length), sliding_window if sliding_window > 0 else length
        seen = torch.arange(max(0, length - (end - start) - window + 1), length)
        keys, values = (
            cache[block_table[request, seen // size], :, seen % size].float().repeat_interleave(sharing, dim=1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        distance = asking[:, None] - seen
        weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(dim=2)
        output[start:end] = torch.einsum("hqk,khd->qhd", weights, values)


ATTENTION_IS_SUPPLIED = not hasattr(torch.ops._C, "cpu_attention_with_kv_cache")
if ATTENTION_IS_SUPPLIED:
    _library = torch.library.Library("_C", "FRAGMENT")
    _library.define("init_cpu_memory_env(int[] nodes) -> ()")
    _library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = _write_cache
    _cpu_ops.cpu_attention_with_kv_cache = _attend
    supply_ops(_library)


class TorchAttentionWorker(CPUWorker):
    supplies_attention = ATTENTION_IS_SUPPLIED
