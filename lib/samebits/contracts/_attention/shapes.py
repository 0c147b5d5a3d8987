"""The lengths and heads at which attention is tried."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import TypeVar

from samebits.contracts._attention.paging import Lengths, Shape
from samebits.core.bits.seeded import Seeded
from samebits.harness.problem import Problem

NamedShapes = Iterator[tuple[str, Shape]]

# The most keys of each request of an ordinary batch, in turn, and the queries of a mixed one.
_CAPACITIES, _CAPACITIES_FOR_ORDER = (300, 40, 17, 70, 33, 130, 20, 9), (1100, 300, 2100, 70, 530, 130, 40, 260)
_MIXED, _MIXED_FOR_ORDER = (1, 19, 4, 1, 1, 2, 1, 9), (1, 131, 1, 70, 1, 4, 1, 1)
_TILE_EDGES = (16, 512, 1920, 4096)  # 1,920 is a multiple of the tiles of 48, 80, 96, 160, 192 and 384 keys
_SPLIT_EDGES = (8192, 7680, 6144, 3584, 2000)  # between them, multiples of most sizes of a split
_LONGEST_PREFILLED_WINDOW = (1024, 4096)  # on a CPU and on a GPU
_FIND_KEYS = ("needle", "census")  # at any length; the other recipes weigh them
_MOST_REQUESTS_IN_PARTS = 24  # a larger batch is there for its size, and not for its lengths
_LATENT_QUERIES, _LATENT_TOKENS = 33, 257  # each of its tokens has the outputs of a dozen ordinary ones
_ROW_BLOCKS, _EDGE_OF_TILES = (16, 32, 64, 128), 384  # the second is a multiple of 16, 48, 96, 128 and 192
_DRAWN_BATCHES, _DRAWN_QUERIES = 18, (1, 9, 100)  # the most queries of a request: decode, drafts and chunks
_DRAWN_KEYS = 7000  # the most in a request, over all its key heads

Choice = TypeVar("Choice")


def _pick(bits: Seeded, choices: Sequence[Choice]) -> Choice:
    return choices[int(bits.integers(0, len(choices) - 1, ()))]


def _of_any_size(bits: Seeded, least: int, most: int) -> int:
    """Returns a number for which each count of binary digits is as likely as any other."""
    digits = int(bits.integers(least.bit_length(), max(least, most).bit_length(), ()))
    return int(bits.integers(max(least, 1 << digits >> 1), max(least, min(most, (1 << digits) - 1)), ()))


def _around(*edges: int) -> list[int]:
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)} - {0})


def _decode(keys: Sequence[int]) -> Lengths:
    return [(1, count) for count in keys]


@dataclass(frozen=True)
class Domain:
    """What a kernel supports besides its variants. The first heads and the first window are the usual ones."""

    heads: Sequence[tuple[int, int]]
    windows: Sequence[int]
    max_query_length: int
    max_kv_length: int

    def ordinary(self, problem: Problem, rows: int, bits: Seeded) -> Shape:
        """Returns a batch whose tensors' shapes depend on `rows` alone: a decode, drafts or a mixed batch."""
        capacities: Sequence[int]
        queries: Sequence[int]
        if problem.recipe.shows_order:
            # Only the first requests are long, since every call copies the whole cache.
            capacities, queries = _CAPACITIES_FOR_ORDER + _CAPACITIES * 32, _MIXED_FOR_ORDER + _MIXED * 32
        else:
            capacities, queries = _CAPACITIES, ((3,), (1,), _MIXED)[rows % 3]
        largest = [(queries[at % len(queries)], capacities[at % len(capacities)]) for at in range(rows)]
        shape = self._shape(problem, [largest[at] for at in bits.permutation(rows).tolist()])
        least = 6 if problem.recipe.shows_order else 0  # eighths of the capacity
        eighths = bits.integers(least << 8, 8 << 8, (rows,)).tolist()
        lengths = [(q, max(q, most * share >> 11)) for (q, most), share in zip(shape.lengths, eighths, strict=True)]
        return replace(shape, lengths=lengths, capacities=[most for _, most in shape.lengths])

    def in_parts(self, problem: Problem, batches: NamedShapes) -> NamedShapes:
        """Yields the batches, in parts if the kernel takes fewer requests, and without repeats."""
        seen = []
        for name, whole in batches:
            rows = problem.nearest_rows(len(whole.lengths))
            starts = range(0, min(len(whole.lengths), _MOST_REQUESTS_IN_PARTS), rows)
            for start in starts:
                shape = replace(whole, lengths=list(islice(cycle(whole.lengths), start, start + rows)))
                if shape not in seen:
                    seen.append(shape)
                    yield name + f"-from-{start}" * (start > 0), shape

    def of_each_kind(self, problem: Problem) -> NamedShapes:
        """Yields a small batch for each path that kernels commonly keep apart."""
        batches = {
            "mixed": [(20, 20), (1, 530), (12, 300)],
            "decode": _decode([70, 1100, 9]),
            "drafts": [(4, 140), (4, 600), (4, 9)],
            "prefill": [(140, 140), (1, 40), (40, 570)],
        }
        return self.in_parts(problem, ((name, self._shape(problem, lengths)) for name, lengths in batches.items()))

    def for_ramps(self, problem: Problem) -> NamedShapes:
        longest, widest = 2100 if problem.latent else 8200, max(self.windows)
        batches = {
            "decode": _decode([longest, 1100, 130]),
            "mixed": [(4, longest), (20, longest), (20, 1100), (70, 70)],
        }
        for name, lengths in batches.items():
            yield f"ramp-{name}", replace(self._shape(problem, lengths, window=widest), shares_most=True)

    def special(self, problem: Problem) -> NamedShapes:
        """Yields the batches that every recipe fills."""
        windows = self.windows if problem.window else ()
        for name, lengths in _short_batches(problem):
            yield name, self._shape(problem, lengths)
        for name, step in (("rising", 1), ("falling", -1)) if problem.recipe.name in _FIND_KEYS else ():
            for kind, counts in (("decode", (1,)), ("mixed", (1, 20, 130, 4, 1, 260))):
                lengths = list(zip(cycle(counts), (70, 130, 140, 200, 1100, 270, 40, 100, 130)))
                shape = self._shape(problem, lengths, window=max(self.windows))
                yield f"{name}-pages-{kind}", replace(shape, page_step=step)
        for kind, lengths in {"decode": _decode([5, 600, 130]), "mixed": [(4, 20), (20, 600), (1, 70)]}.items():
            shape = self._shape(problem, lengths)
            if problem.recipe.name in _FIND_KEYS and problem.nearest_rows(3) == 3:
                capacities = [min(4100, self.max_kv_length), *(keys for _, keys in shape.lengths[1:])]
                yield f"loose-bound-{kind}", replace(shape, capacities=capacities)
        for window in windows:
            near = [(queries, max(keys, queries)) for queries in (1, 4) for keys in _around(window)]
            yield (
                f"window{window}-decode",
                self._shape(problem, _decode(_around(window, 2 * window + 17)), window=window),
            )
            yield f"window{window}-mixed", self._shape(problem, [*near, (67, window + 80)], window=window)
            chunks = [(130, window + 200), (70, window * 3 // 2 + 70), (4, window * 5 // 4 + 4)]
            yield f"window{window}-chunks", self._shape(problem, chunks, window=window)
            # So many queries are not split by keys, which can hide a fault in the masks of tiles.
            if problem.recipe.name == "needle" and window <= _LONGEST_PREFILLED_WINDOW[problem.device.type == "cuda"]:
                yield f"window{window}-prefill", self._shape(problem, [(2 * window, 2 * window)], window=window)
            # The first key that the first query sees lies on either side of an edge.
            edges = _around(*(_TILE_EDGES if window == windows[0] else _TILE_EDGES[:2]))
            for name, queries in (("decode", 1), ("drafts", 4)) if problem.recipe.name in _FIND_KEYS else ():
                shape = self._shape(problem, [(queries, edge + window + queries - 1) for edge in edges], window=window)
                yield f"window{window}-starts-{name}", replace(shape, shares_most=True)
        yield from self._with_other_heads(problem)
        yield from self._drawn(problem)
        widest = sorted(windows, reverse=True)[:2]
        for turn, (name, lengths) in enumerate(_long_batches(problem)):
            wide = widest[turn % len(widest)] if widest else None
            shape = self._shape(problem, lengths, window=wide)
            yield f"window{wide}-" * bool(wide) + name, replace(shape, shares_most=True)

    def _with_other_heads(self, problem: Problem) -> NamedShapes:
        for heads, window in zip(self._heads(problem)[1:], cycle(sorted(self.windows, reverse=True)[:2])):
            name = "heads{}x{}".format(*heads)
            yield f"{name}-decode", self._shape(problem, _decode([530 if heads[1] <= 4 else 130, 17]), heads)
            yield f"{name}-mixed", self._shape(problem, [(18, 18), (1, 40), (3, 66)], heads)
            if problem.recipe.name == "census" and problem.turn[0] == 0:
                yield f"{name}-67-decodes", self._shape(problem, _decode([1 + at % 16 for at in range(67)]), heads)
                yield f"{name}-chunks", self._with_blocks_on_the_edge_of_a_tile(problem, heads)
            if problem.recipe.name == "needle" and problem.turn[0] == 0:
                for kind, queries in (("decode", 1), ("drafts", 4)):
                    shape = self._shape(problem, [(queries, 2100), (queries, 700)], heads, window)
                    yield f"{name}-long-{kind}", replace(shape, shares_most=True)

    def _with_blocks_on_the_edge_of_a_tile(self, problem: Problem, heads: tuple[int, int]) -> Shape:
        """Returns chunks in which the token between two blocks of rows sees just one key of a tile.

        Kernels pack a group's heads into those blocks, and bound the keys once for each block. With a window, that key
        is the token's first, and else its own.
        """
        group = heads[0] // heads[1]
        period = group // math.gcd(group, max(_ROW_BLOCKS))
        # Large blocks are for long chunks, so a chunk has more queries than its block has rows.
        queries = {block * count // group: block + 2 for block in _ROW_BLOCKS for count in range(1, period + 1)}
        position = _EDGE_OF_TILES + (self.windows[0] - 2) * problem.window
        lengths = [(count, position - token + count) for token, count in queries.items()]
        return replace(self._shape(problem, lengths, heads), shares_most=True)

    def _drawn(self, problem: Problem) -> NamedShapes:
        """Yields batches whose heads, window and lengths are drawn apart, so that they meet in ways no list foresaw."""
        count = _DRAWN_BATCHES // (1 + (problem.recipe.name not in _FIND_KEYS)) // (1 + 2 * (problem.turn[0] > 0))
        for number, most_queries in enumerate(islice(cycle(_DRAWN_QUERIES), count)):
            bits = problem.bits(f"sizes-{number}")
            heads, window = _pick(bits, self._heads(problem)), _pick(bits, self.windows)
            most_keys = _DRAWN_KEYS // heads[1] // (1 + 3 * problem.latent)
            requests = _of_any_size(bits, 2, 12 if most_queries < 20 else 3)
            queries = [_of_any_size(bits, most_queries // 8 + 1, most_queries) for _ in range(requests)]
            if number // len(_DRAWN_QUERIES) % 2:
                queries = queries[:1] * requests
            lengths = [(count, count - 1 + _of_any_size(bits, 1, most_keys)) for count in queries]
            lengths[0] = (queries[0], queries[0] + _of_any_size(bits, most_keys // 8 + 1, most_keys))
            lengths = [lengths[at] for at in bits.permutation(requests).tolist()]
            yield f"drawn-{number}", self._shape(problem, lengths, heads, window)

    def _heads(self, problem: Problem) -> list[tuple[int, int]]:
        return [pair for pair in self.heads if pair[1] == 1] or [(16, 1)] if problem.latent else list(self.heads)

    def _shape(
        self, problem: Problem, lengths: Lengths, heads: tuple[int, int] | None = None, window: int | None = None
    ) -> Shape:
        """Returns the batch, with its lengths cut down to what the kernel supports."""
        most = min(self.max_query_length, self.max_kv_length)
        if problem.latent:
            most = min(most, max(_LATENT_QUERIES, _LATENT_TOKENS // len(lengths)))
        return Shape(
            [(min(queries, most), min(keys, self.max_kv_length)) for queries, keys in lengths],
            *(heads or self._heads(problem)[0]),
            (window or self.windows[0]) if problem.window else None,
        )


def _short_batches(problem: Problem) -> Iterator[tuple[str, Lengths]]:
    page = problem.page
    yield "one-token", [(1, 1)]
    yield "decode-to-129", _decode(_around(2, 8, 16, 32, 48, 64, 96, 128))
    yield (
        "page-edges",
        [(queries, max(keys, queries)) for queries in (1, 2) for keys in _around(page, 2 * page, 3 * page)],
    )
    yield "prefill-to-65", [(count, count) for count in (2, *_around(16, 32, 64))]
    yield "drafts-of-4", [(4, keys) for keys in (4, 5, 17, 18, 19, 33, 34, 35, 36, 65, 67, 129, 130, 257, 258, 515)]
    yield (
        "drafts-of-2-to-9",
        [(queries, 2**power + 1) for queries, power in zip(range(2, 10), (9, 8, 7, 6, 5, 4, 8, 7), strict=True)],
    )
    for least, most, step in ((10, 16, 1), (17, 32, 1), (34, 64, 3)) if problem.recipe.name == "census" else ():
        yield f"queries-to-{most}", [(count, 100 + count * 7 % 64) for count in range(least, most + 1, step)]
    yield "prefill-129", [(129, 129)]
    yield "decode-to-1025", _decode(_around(192, 256, 512, 1024))
    yield "every-kind", [(3, 9), (130, 130), (1, 40), (8, 130), (40, 300)]
    # Ragged batches that a kernel could take for uniform, by their totals, their ends or their keys.
    yield "mean-of-4-queries", [(4, 70), (2, 33), (6, 107), (4, 70)]
    yield "equal-keys", [(2, 65), (1, 65), (3, 65)]
    yield "mixed", [(5, 1030), (33, 97), (1, 1), (64, 320), (1, 40), (17, 49), (16, 16)]


def _long_batches(problem: Problem) -> Iterator[tuple[str, Lengths]]:
    """For each set of features, the first format gets them all. The other formats share out the costly ones."""
    on_gpu, recipe, (number, variants) = problem.device.type == "cuda", problem.recipe.name, problem.turn
    finds_keys = recipe in _FIND_KEYS
    longest = (17 if on_gpu else 15) - 2 * (not finds_keys) - 2 * problem.latent
    yield "empty-splits", [(1, 2049), (1, 1), (1, 2), (1, 33)]
    costly: list[tuple[str, Lengths]] = [
        (
            "many-decodes",
            _decode([1 + at * 7 % 40 for at in range(1025 if recipe == "census" or (on_gpu and finds_keys) else 129)]),
        ),
        ("48-decodes", _decode([600 + at * 7 % 40 for at in range(48)])),
        ("many-mixed", [(1 + at % 3, 3 + at * 7 % 40) for at in range(257 if finds_keys else 65)]),
        ("prefill-to-257", [(count, count) for count in (127, 128, 255, 256, 257)]),
        ("chunk-of-513", [(513, 1100)]),
        ("decode-around-1920", _decode(_around(1920))),
        ("drafts-at-4097", [(4, 4097), (8, 2050), (4, 33)]),
    ]
    if finds_keys:
        costly += [(f"prefill-{count}", [(count, count)]) for count in (1025, 2049, *[4097] * on_gpu)]
        costly += [("prefill-8193", [(8193, 8193)])] * (on_gpu and recipe == "needle")
        costly += [("every-kind-beside-1000", [(3, 9), (1000, 1000), (1, 40), (20, 100)])]
        costly += [("drafts-at-the-longest", [(2, 2**longest), (17, 2**longest - 5)])]
        costly += [("drafts-across-splits", [(5, edge + 2) for edge in _SPLIT_EDGES])]
        costly += [("chunk-of-a-long-prompt", [(1, 40), (130, 2 ** (longest - 2) + 67)])]
    if recipe == "census" and not problem.latent:
        costly += [("70-prefills", [(60 + at % 8, 60 + at % 8) for at in range(70)])]
        costly += [("130-decodes", _decode([1100 + at * 7 % 40 for at in range(130)]))]
        # The earlier keys are a prime number, so that no count of splits or passes divides them.
        for queries, cached in ((1, 20011), (4, 12007), (70, 17011), (300, 4999)):
            costly += [(f"{queries}-queries-after-{cached}", [(queries, queries + cached)])]
        costly += [("decode-131072", _decode([1 << 17]))] * (not on_gpu)
    for power in range(11, longest + 1):
        keys = [count for count in _around(2**power) if count <= 1 << 17]
        if recipe == "census" or power <= 12:
            costly.append((f"decode-around-{2**power}", _decode([*keys, 3])))
        if power > 12 or finds_keys:
            costly.append((f"decode-{keys[-1]}", _decode(keys[-1:])))
    yield from costly if number == 0 else costly[(number - 1) % (step := min(4, max(2, variants - 1))) :: step]
