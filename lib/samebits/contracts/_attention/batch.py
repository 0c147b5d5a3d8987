"""What an attention kernel is given, and attention in plain torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch

LATENT_KEY_SIZE, LATENT_VALUE_SIZE = 576, 512


@dataclass(frozen=True)
class AttentionBatch:
    """R requests with T query tokens in all. A request's queries are its last tokens, whose keys are in the cache."""

    q: torch.Tensor  # [T, H, D]
    k_cache: torch.Tensor  # [pages, page_size, Hkv, D]
    v_cache: torch.Tensor  # [pages, page_size, Hkv, Dv]
    page_table: torch.Tensor  # int32 [R, most pages]
    query_starts: torch.Tensor  # int32 [R + 1]
    kv_lengths: torch.Tensor  # int32 [R]
    max_query_length: int
    max_kv_length: int
    scale: float
    window: int | None = None  # counts the query's own key
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # float32 [H]
    k_scale: torch.Tensor | None = None  # float32 scalars, which an FP8 cache is multiplied by
    v_scale: torch.Tensor | None = None

    def requests(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Yields each request's q [queries, H, D], k [keys, Hkv, D] and v [keys, Hkv, Dv], all in q's dtype."""
        starts, page_size = self.query_starts.tolist(), self.k_cache.shape[1]

        def gathered(cache: torch.Tensor, scale: torch.Tensor | None, pages: torch.Tensor) -> torch.Tensor:
            tokens = cache.index_select(0, pages).flatten(0, 1)
            return tokens if scale is None else (tokens.float() * scale).to(self.q.dtype)

        for request, length in enumerate(self.kv_lengths.tolist()):
            pages = self.page_table[request, : -(-length // page_size)]
            k, v = gathered(self.k_cache, self.k_scale, pages), gathered(self.v_cache, self.v_scale, pages)
            yield self.q[starts[request] : starts[request + 1]], k[:length], v[:length]

    def visible(self, queries: int, keys: int) -> torch.Tensor:
        """Returns bool [queries, keys]: which keys each query of such a request sees."""
        mask = torch.ones(queries, keys, dtype=torch.bool, device=self.q.device).tril_(keys - queries)
        return mask if self.window is None else mask.triu_(keys - queries - self.window + 1)


FIELDS = [field.name for field in fields(AttentionBatch)]


def as_inputs(batch: AttentionBatch) -> tuple[Any, ...]:
    """Returns the fields as a contract's arguments. A latent cache's values are left out, since they are its keys."""
    is_latent = batch.k_cache.shape[-1] != batch.v_cache.shape[-1]
    return tuple(None if is_latent and name == "v_cache" else getattr(batch, name) for name in FIELDS)


def as_batch(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor | None, *others: Any) -> AttentionBatch:
    return AttentionBatch(q, k_cache, k_cache[..., :LATENT_VALUE_SIZE] if v_cache is None else v_cache, *others)


def formula(*inputs: Any) -> torch.Tensor:
    batch, outputs = as_batch(*inputs), []
    for q, k, v in batch.requests():
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k).flatten(0, 1) * batch.scale
        if batch.softcap is not None:
            scores = batch.softcap * torch.tanh(scores / batch.softcap)
        scores = scores.masked_fill(~batch.visible(len(q), len(k)), -torch.inf)
        if batch.sinks is not None:
            scores = torch.cat([scores, batch.sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
        weights = scores.softmax(dim=2)[..., : len(k)].unflatten(0, (k.shape[1], -1))
        outputs.append(torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2))
    return torch.cat(outputs)
