"""Lays the requests of one call out in a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from samebits.core.bits.seeded import Seeded

Lengths = Sequence[tuple[int, int]]  # each request's numbers of queries and of keys

_UNUSED_PAGES = 3


@dataclass(frozen=True)
class Shape:
    """The sizes of one call."""

    lengths: Lengths
    heads: int
    kv_heads: int
    window: int | None
    # The most keys that each request could have. It fixes the tensors' shapes, as an engine does for a CUDA graph.
    capacities: Sequence[int] | None = None
    shares_most: bool = False  # each request shares all the pages that it can, which keeps a long case small
    page_step: int = 0  # 1 or -1 lays each request's pages out in a rising or a falling run, as in a fresh pool


class Paging:
    """Pages are shuffled, and some requests begin with the pages of an earlier one, as with prefix caching.

    A slot is page * page_size + offset. Requests that share pages form a family.
    """

    def __init__(self, shape: Shape, page_size: int, bits: Seeded) -> None:
        self.shape, self.page_size = shape, page_size
        self.query_lengths, self.kv_lengths = torch.tensor(shape.lengths).unbind(1)
        self.query_starts = F.pad(self.query_lengths.cumsum(0), (1, 0))
        self.max_kv_length = max(shape.capacities or self.kv_lengths.tolist())
        self._assign_pages(bits)
        # For each query token:
        self.request = torch.arange(len(shape.lengths)).repeat_interleave(self.query_lengths)
        self.last = torch.arange(len(self.request)) + (self.kv_lengths - self.query_starts[1:])[self.request]
        self.first = (self.last + 1 - (shape.window or self.max_kv_length)).clamp(min=0)
        self.kv_head = torch.arange(shape.heads) // (shape.heads // shape.kv_heads)  # for each query head

    def _assign_pages(self, bits: Seeded) -> None:
        size, lengths = self.page_size, self.shape.lengths
        draws = bits.integers(0, 1 << 30, (len(lengths), 3)).tolist()
        tables: list[list[int]] = []
        # For each page, before they are shuffled: its place in a request, its family and the page before it.
        places, families, earlier = list[int](), list[int](), list[int]()
        for request, (queries, keys) in enumerate(lengths):
            whether, with_whom, how_many = draws[request]
            source = request - 1 if self.shape.shares_most else with_whom % max(request, 1)
            # Only full pages are shared. As in vLLM, the other request may be filling them in this same step.
            shared = min(keys - queries, lengths[source][1]) // size if request else 0
            if not self.shape.shares_most:
                shared = (shared, how_many % (shared + 1), 0, 0, 0)[whether % 5]
            own = range(shared, -(-keys // size))
            table = (tables[source][:shared] if shared else []) + list(range(len(places), len(places) + len(own)))
            families += [families[table[0]] if shared else request] * len(own)
            earlier += [-1, *table][shared:-1]
            places += own
            tables.append(table)
        needed = sum(-(-keys // size) for keys in self.shape.capacities) if self.shape.capacities else len(places)
        unused = needed + _UNUSED_PAGES - len(places)
        self.pages, width = len(places) + unused, -(-self.max_kv_length // size)
        moved_to = self._in_broken_runs(tables, bits) if self.shape.page_step else bits.permutation(self.pages)
        # The entries past a request's last page name an unused one.
        self.table = moved_to[torch.tensor([table + [-1] * (width - len(table)) for table in tables])]
        per_page = torch.tensor([places + [0] * unused, families + [0] * unused, earlier + [-1] * unused])
        place, family, before = per_page[:, moved_to.argsort()]
        # For each slot, stale and unused ones included:
        self.position = (place[:, None] * size + torch.arange(size)).flatten()
        self.family = family.repeat_interleave(size)
        self.previous_slot = torch.arange(self.pages * size) - 1
        self.previous_slot[::size] = (moved_to[before] + 1) * size - 1

    def _in_broken_runs(self, tables: list[list[int]], bits: Seeded) -> torch.Tensor:
        """Returns where each page goes. Of three requests, one is in order, one has a stray page and one a swap."""
        moved_to = torch.arange(self.pages) if self.shape.page_step > 0 else torch.arange(self.pages).flip(0)
        for request, table in enumerate(tables):
            if request % 3 and len(table) > 3:
                at = int(bits.integers(1, len(table) - 3, ()))
                pair = [table[at], self.pages - 1 if request % 3 == 1 else table[at + 1]]
                moved_to[pair] = moved_to[pair[::-1]]
        return moved_to

    def slots(self, request: torch.Tensor | int, position: torch.Tensor) -> torch.Tensor:
        return self.table[request, position // self.page_size] * self.page_size + position % self.page_size

    def describe_query(self, token: int, head: int) -> str:
        request = int(self.request[token])
        queries, keys = self.shape.lengths[request]
        return (
            f"request {request} of {len(self.shape.lengths)} ({queries:,} of its {keys:,} tokens are queries), "
            f"head {head}, the query at position {int(self.last[token]):,}, "
            f"which sees keys {int(self.first[token]):,} to {int(self.last[token]):,}"
        )

    def describe_slot(self, slot: int, token: int) -> str:
        """Returns what a slot holds, as seen from a query token."""
        page, position, request = slot // self.page_size, int(self.position[slot]), int(self.request[token])
        place = position // self.page_size
        owners = ((self.table[:, place] == page) & (place * self.page_size < self.kv_lengths)).nonzero()[:, 0].tolist()
        where = f"page {page}, offset {slot % self.page_size}"
        if not owners:
            return f"a slot of an unused page ({where})"
        owner = request if request in owners else owners[0]
        if position >= self.kv_lengths[owner]:
            return f"a stale slot past the end of request {owner} ({where})"
        if owner != request:
            return f"key {position:,} of request {owner} ({where})"
        why_hidden = "; it is in the future" if position > self.last[token] else ""
        why_hidden += "; it is outside the window" if position < self.first[token] else ""
        return f"key {position:,} ({where}{why_hidden})"
