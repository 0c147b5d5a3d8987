"""torch's back ends of scaled_dot_product_attention, and flex_attention."""

from __future__ import annotations

import warnings
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits import contracts
from samebits.contracts import AttentionBatch
from samebits.harness.adapter import Adapter
from samebits.harness.scenario import Function

_FLEX_BLOCK = 128
_CUDNN_LENGTHS = (1, 512, 4096, 1 << 17)


def sdpa(backend: SDPBackend, batch: AttentionBatch) -> torch.Tensor:
    """Calls one back end for each request, with no mask where the request needs none."""
    outputs = []
    with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):  # it warns at length before it refuses a view
        for request in batch.requests():
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in request)
            queries, keys = q.shape[2], k.shape[2]
            if backend == SDPBackend.EFFICIENT_ATTENTION:  # which takes no grouped heads
                k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
            attend = partial(F.scaled_dot_product_attention, q, k, v, scale=batch.scale, enable_gqa=True)
            if batch.window is None and queries in (1, keys):
                outputs.append(attend(is_causal=queries > 1))
            elif backend == SDPBackend.FLASH_ATTENTION and q.is_cuda:
                # It takes no mask. This is what `causal_lower_right` calls, whose class cannot be made under guards.
                flash = torch.ops.aten._scaled_dot_product_flash_attention
                outputs.append(flash(q, k, v, is_causal=True, scale=batch.scale)[0])
            else:
                outputs.append(attend(attn_mask=batch.visible(queries, keys)))
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


def cudnn(batch: AttentionBatch) -> torch.Tensor:
    """Pads each request to one of a few lengths, since cuDNN builds a kernel for every shape."""

    def padding(length: int, least: int) -> int:
        return next(padded for padded in _CUDNN_LENGTHS if padded >= max(length, least)) - length

    outputs = []
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for q, k, v in batch.requests():
            queries, more_queries, more_keys = len(q), padding(len(q), 1), padding(len(k), 2)
            mask = F.pad(F.pad(batch.visible(queries, len(k)), (0, more_keys)), (0, 0, 0, more_queries), value=True)
            q, k, v = (
                F.pad(tensor, (0, 0, 0, 0, 0, more)).contiguous().transpose(0, 1)[None]
                for tensor, more in ((q, more_queries), (k, more_keys), (v, more_keys))
            )
            output = F.scaled_dot_product_attention(q, k, v, mask, scale=batch.scale, enable_gqa=True)
            outputs.append(output[0, :, :queries])
    return torch.cat(outputs, dim=1).transpose(0, 1)


@cache
def _compiled_flex() -> Function:
    from torch.nn.attention.flex_attention import flex_attention

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: torch.Tensor, blocks: Any) -> torch.Tensor:
        return flex_attention(q, k, v, lambda score, *_: score * scale, blocks, scale=1.0, enable_gqa=True)

    return torch.compile(attend, dynamic=True, fullgraph=True)


def flex(batch: AttentionBatch) -> torch.Tensor:
    """Packs all requests into one sequence, under a block mask.

    It is compiled only once for each number of heads, since the scale is a tensor and both lengths are padded.
    """
    from torch.fx.experimental import _config
    from torch.nn.attention.flex_attention import BlockMask

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        """Repeats the last token, up to a multiple of the block."""
        length = max(2, -(-len(tensor) // _FLEX_BLOCK)) * _FLEX_BLOCK
        return tensor[torch.arange(length, device=tensor.device).clamp_(max=len(tensor) - 1)]

    q, k, v = (
        padded(torch.cat(parts)).transpose(0, 1).contiguous()[None] for parts in zip(*batch.requests(), strict=True)
    )
    queries, ends = batch.query_starts.diff(), batch.kv_lengths.cumsum(0)
    last = (ends - batch.query_starts[1:]).repeat_interleave(queries) + torch.arange(len(batch.q), device=q.device)
    first = (ends - batch.kv_lengths).repeat_interleave(queries)
    first, last = padded(first if batch.window is None else first.maximum(last - batch.window + 1)), padded(last)
    lowest, highest = first[::_FLEX_BLOCK] // _FLEX_BLOCK, last[_FLEX_BLOCK - 1 :: _FLEX_BLOCK] // _FLEX_BLOCK
    key_blocks = k.shape[2] // _FLEX_BLOCK
    blocks = BlockMask.from_kv_blocks(
        (highest - lowest + 1).int()[None, None],
        ((lowest[:, None] + torch.arange(key_blocks, device=q.device)) % key_blocks).int()[None, None],
        mask_mod=lambda _, head, query, key: (first[query] <= key) & (key <= last[query]),
        compute_q_blocks=False,
    )
    # With duck shapes, sizes that happen to be equal are compiled as one.
    with _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        output = _compiled_flex()(q, k, v, torch.tensor(batch.scale, device=q.device), blocks)
    return output[0, :, : len(batch.q)].transpose(0, 1)


_ONE_SIZE = {"head_sizes": (128,), "max_rows": 9}
_SMALL_ON_A_CPU = {"cpu": {"head_sizes": (32,), "max_rows": 3, "max_kv_length": 4097, "max_query_length": 257}}
_sdpa = partial(Adapter, contracts.attention, supports=_ONE_SIZE)
_WITH_WINDOWS = _ONE_SIZE | {"features": ("window",)}

sdpa_math = _sdpa(partial(sdpa, SDPBackend.MATH), supports_on=_SMALL_ON_A_CPU)
sdpa_flash = _sdpa(partial(sdpa, SDPBackend.FLASH_ATTENTION), supports_on=_SMALL_ON_A_CPU)
sdpa_efficient = _sdpa(partial(sdpa, SDPBackend.EFFICIENT_ATTENTION), devices=["cuda"], supports=_WITH_WINDOWS)
sdpa_cudnn = _sdpa(cudnn, devices=["cuda"], supports=_ONE_SIZE | {"heads": [(4, 2)], "max_query_length": 4096})
flex_attention = Adapter(contracts.attention, flex, devices=["cuda"], supports=_WITH_WINDOWS | {"heads": [(4, 2)]})
