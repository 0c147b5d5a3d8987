"""The contract of causal attention over a paged cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F

from samebits.contracts._attention import recipes
from samebits.contracts._attention.batch import FIELDS, LATENT_KEY_SIZE, AttentionBatch, as_batch, as_inputs
from samebits.contracts._attention.draw import Draw
from samebits.contracts._attention.shapes import Domain
from samebits.contracts._attention.special import special_cases
from samebits.contracts._options import one_of, weight_dtypes
from samebits.core.bits.seeded import Seeded
from samebits.core.errors import InputError
from samebits.harness.contract import Contract
from samebits.harness.problem import Problem, Recipe, positive_ints
from samebits.harness.scenario import Argument, Case, Chunks, Function, Inputs
from samebits.harness.subject import Subject
from samebits.harness.values import LeftOut

Attend = Callable[[AttentionBatch], torch.Tensor]

_SETTING_OF_FEATURE = {
    "window": "window",
    "softcap": "softcap",
    "sinks": "sinks",
    "fp8-cache": "fp8",
    "latent": "latent",
}
_SMALLEST_HEAD = 32  # a needle's code must fit, and a census needs columns enough to miss nothing
_ORDINARY_ROWS = 17  # the special cases have the large batches
_HUGE_CACHE, _HUGE_CACHE_ON_A_CPU = 1 << 31, 1 << 27  # elements
_PAGES_OF_16_BITS = 1 << 16


def attention(
    attend: Attend,
    head_sizes: Sequence[int] = (64, 128),
    page_sizes: Sequence[int] = (16,),
    features: Collection[str] = (),
    *,
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    heads: Sequence[tuple[int, int]] = ((4, 2), (3, 3), (8, 1), (14, 2), (12, 4), (32, 8), (40, 1)),
    windows: Sequence[int] = (37, 1, 16, 128, 1000, 4096),
    max_query_length: int = 8193,
    max_kv_length: int = 1 << 17,
    rounding: str | None = None,
    **options: Any,
) -> Subject:
    """`attend(batch)` gives `[T, H, Dv]` for an AttentionBatch. Query head h reads key head `h // (H / Hkv)`.

    `features` are among "window", "softcap", "sinks", "fp8-cache" and "latent". `heads` lists pairs (H, Hkv). A kernel
    that only decodes states `max_query_length=1`. `rounding="once"` refuses a kernel that rounds on the way.
    The other options are those of every contract, and a row is a request.
    """
    features = [features] if isinstance(features, str) else features
    for feature in features:
        one_of("a feature", feature, *_SETTING_OF_FEATURE)
    if rounding is not None:
        one_of("rounding", rounding, "once")
    sizes = () if "latent" in features and not head_sizes else positive_ints("head_sizes", head_sizes)
    if any(size < _SMALLEST_HEAD for size in sizes):
        raise InputError(f"head_sizes must be at least {_SMALLEST_HEAD}, not {head_sizes!r}")
    domain = Domain(
        _head_counts(heads),
        positive_ints("windows", windows),
        *positive_ints("max_query_length and max_kv_length", (max_query_length, max_kv_length)),
    )
    variants = _variants(weight_dtypes(dtypes), sizes, positive_ints("page_sizes", page_sizes), features)
    draw = partial(_draw, domain)
    contract = Contract(
        "attention",
        [Argument(name, shared=name.endswith("_cache")) for name in FIELDS],
        [
            Recipe("needle", draw, max_rows=_ORDINARY_ROWS),
            *(Recipe(name, draw, at_every_size=False, max_rows=4) for name in ("census", "graded", "hostile")),
            Recipe("random", draw, shows_order=True),
        ],
        variants=[
            variant
            | {"turn": _turn(variant, variants), "roundings": [rounding] if rounding else ["once", "on the way"]}
            for variant in variants
        ],
        points=[{"huge-cache": True, "rows": (1, 2)}],
        build=_build,
        special_cases=partial(special_cases, domain),
        most_work=(33, 257),  # requests
        timed=lambda device: {"rows": 64},
        chunks=Chunks(lambda *inputs: as_batch(*inputs).query_starts, _cut),
        rebatched=_rebatched,
    )
    return contract(attend, **options)


def _head_counts(heads: Any) -> list[tuple[int, int]]:
    pairs = [positive_ints("heads", pair) for pair in heads] if isinstance(heads, Collection) else []
    if not pairs or any(len(pair) != 2 or pair[0] % pair[1] for pair in pairs):
        raise InputError(f"heads must list pairs (H, Hkv) in which Hkv divides H, such as [(32, 8)], not {heads!r}")
    return [(pair[0], pair[1]) for pair in pairs]


def _variants(
    dtypes: Sequence[torch.dtype], sizes: Sequence[int], pages: Sequence[int], features: Collection[str]
) -> list[dict[str, Any]]:
    """Returns every format without features, each feature alone in one format, and then all together at each size."""
    off = dict.fromkeys(_SETTING_OF_FEATURE.values(), False)
    plain = [{"dtype": dtype, "D": size, "page": page} | off for dtype, page, size in product(dtypes, pages, sizes)]
    latent = [
        {"dtype": dtype, "D": LATENT_KEY_SIZE, "page": page} | off | {"latent": True}
        for dtype, page in product(dtypes, pages)
        if "latent" in features
    ]
    others = [setting for name, setting in _SETTING_OF_FEATURE.items() if name in features and name != "latent"]
    formats = plain or latent
    alone = [formats[at % len(formats)] | {setting: True} for at, setting in enumerate(others)]
    together = [fields | dict.fromkeys(others, True) for fields in formats[-max(1, len(sizes)) :]]
    latent_fp8 = [fields | {"fp8": True} for fields in latent[:1] if "fp8" in others]
    every = [*plain, *latent, *latent_fp8, *alone, *together]
    return [fields for at, fields in enumerate(every) if fields not in every[:at]]


def _turn(variant: dict[str, Any], variants: list[dict[str, Any]]) -> tuple[int, int]:
    """Returns the variant's place among those with the same features, and how many those are."""
    alike = [other for other in variants if all(other[name] == variant[name] for name in _SETTING_OF_FEATURE.values())]
    return alike.index(variant), len(alike)


def _draw(domain: Domain, problem: Problem, rows: int, bits: Seeded) -> Case:
    return recipes.FILLS[problem.recipe.name](Draw(problem, domain.ordinary(problem, rows, bits), bits))


def _build(attend: Attend, problem: Problem) -> Function:
    if "huge-cache" in problem.fields:
        return partial(_at_the_end_of_a_huge_cache, attend)
    return lambda *inputs: attend(as_batch(*inputs))


def _at_the_end_of_a_huge_cache(attend: Attend, q: torch.Tensor, *inputs: Any) -> torch.Tensor:
    """Moves the pages to where their offsets need more than 31 bits or, on a CPU, their numbers more than 15."""
    k_cache, v_cache, page_table, *others = inputs
    skipped = min(_HUGE_CACHE_ON_A_CPU // k_cache[0].numel(), _PAGES_OF_16_BITS) + 1
    no_room = LeftOut("a cache of 2^31 elements, for which the GPU has too little free memory")
    if q.is_cuda:
        skipped = _HUGE_CACHE // k_cache[0].numel() + 1
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 3 * _HUGE_CACHE * k_cache.element_size():
            raise no_room

    def extended(cache: torch.Tensor) -> torch.Tensor:
        huge = cache.new_zeros(skipped + len(cache), *cache.shape[1:])
        huge[skipped:] = cache
        return huge

    try:
        values = None if v_cache is None else extended(v_cache)
        return attend(as_batch(q, extended(k_cache), values, page_table + skipped, *others))
    except torch.OutOfMemoryError as error:  # another process came first, or the kernel converts the whole cache
        raise no_room from error
    finally:
        torch.cuda.empty_cache()


def _cut(
    inputs: Inputs, requests: torch.Tensor, tokens: torch.Tensor, first: torch.Tensor, stop: torch.Tensor
) -> Inputs:
    """The keys of later chunks stay in the cache, as stale slots."""
    batch = as_batch(*inputs)
    cached = (batch.kv_lengths - batch.query_starts.diff())[requests]
    chunk = replace(
        batch,
        q=batch.q[tokens],
        page_table=batch.page_table[requests],
        query_starts=F.pad((stop - first).cumsum(0), (1, 0)).int(),
        kv_lengths=(cached + stop).int(),
    )
    return _rebatched(as_inputs(chunk))


def _rebatched(inputs: Inputs) -> Inputs:
    """Returns the batch with its own greatest lengths, from which kernels choose their splits."""
    batch = as_batch(*inputs)
    queries, keys = int(batch.query_starts.diff().max()), int(batch.kv_lengths.max())
    table = batch.page_table[:, : -(-keys // batch.k_cache.shape[1])].clone(memory_format=torch.contiguous_format)
    return as_inputs(replace(batch, page_table=table, max_query_length=queries, max_kv_length=keys))
