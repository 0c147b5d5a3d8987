"""The contract of a kernel that stores keys and values in a paged cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from samebits.contracts._options import one_of, weight_dtypes
from samebits.contracts._pools import HUGE_POOL, PADDING, in_its_pool, shuffled_slots
from samebits.contracts._rounding import allowed_roundings, by_rounding
from samebits.contracts._rows import every_value, rows_for_every_value
from samebits.core.bits.difference import Difference
from samebits.core.bits.elements import as_words
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.answers import Answer, Between, Exact
from samebits.harness.answers.exact import rounded_once
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe, positive_ints
from samebits.harness.scenario import Argument, Case, Function, NamedCases
from samebits.harness.subject import Subject

Pair = Sequence[torch.Tensor]  # something of the keys, and the same of the values
Slots = Callable[[int, int, int, Seeded], torch.Tensor]  # from the tokens, the pages and the page size

_FP8 = torch.float8_e4m3fn
_CACHES = ("k_cache", "v_cache")
_HAIR = 2.0**-21  # a float32 division may be a product with the reciprocal
_LARGE_CACHE_SLOTS, _LARGE_CACHE_ELEMENTS = 3 << 15, 1 << 23  # whichever is less
_POINTS: list[dict[str, Any]] = [
    *({"H": heads, "D": width} for heads, width in ((8, 128), (32, 80), (40, 128), (4, 96), (8, 256), (1, 576))),
    {"H": 1, "D": 8, "rows": (8193, 65537)},
    {"H": 1, "D": 64, "rows": (65,), **HUGE_POOL},
]


def cache_write(
    write: Function,
    page_sizes: Sequence[int] = (16,),
    features: Collection[str] = (),
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    rounding: str | None = None,
    **options: Any,
) -> Subject:
    """`write(k, v, k_cache, v_cache, slots)` stores `[T, H, D]` keys and values in `[pages, page_size, H, D]` caches.

    A slot is page * page_size + offset, and -1 is padding. With the feature `"fp8-cache"` the caches are E4M3, and it
    divides by the keywords `k_scale` and `v_scale` first. The other options are those of every contract.
    """
    for feature in (features := [features] if isinstance(features, str) else list(features)):
        one_of("a feature", feature, "fp8-cache")
    formats = product(weight_dtypes(dtypes), positive_ints("page_sizes", page_sizes))
    settings = {"fp8": bool(features), "roundings": allowed_roundings(rounding)}
    contract = Contract(
        "cache_write",
        [
            "k",
            "v",
            *(Argument(name, written=True, shared=True, constrained=True) for name in _CACHES),
            "slots",
            *(Argument(name, shared=True, constrained=True) for name in ("k_scale", "v_scale") if features),
        ],
        [Recipe("scattered", partial(_draw, _scattered)), Recipe("requests", partial(_draw, _in_requests))],
        axes={"H": Axis(2, 128), "D": Axis(32, 576)},
        variants=[{"dtype": dtype, "page": page, **settings} for dtype, page in formats],
        points=_POINTS,
        build=_build,
        special_cases=_special_cases,
        most_work=(1 << 18, 1 << 20),
        one_right_answer=not features,
        timed=lambda device: {"H": 8, "D": 128, "rows": 1025},
        padding_index=PADDING,
    )
    return contract(write, **options)


def _build(write: Function, problem: Problem) -> Function:
    def call(*inputs: torch.Tensor) -> None:
        write(*inputs[:5], **dict(zip(("k_scale", "v_scale"), inputs[5:], strict=False)))

    return in_its_pool(call, problem, pools=(2, 3), slots=4, per_entry=problem.page)


def _scattered(rows: int, pages: int, page: int, bits: Seeded) -> torch.Tensor:
    """Returns the slots of a decode step, with padding anywhere among them."""
    is_padding = bits.permutation(rows) < (rows + 1) // 4
    return shuffled_slots(pages * page, bits)[:rows][bits.permutation(rows)].masked_fill(is_padding, PADDING)


def _in_requests(rows: int, pages: int, page: int, bits: Seeded) -> torch.Tensor:
    """Returns runs of slots that start anywhere in a page and go on in another. Some batches end in padding."""
    slots = (shuffled_slots(pages, bits)[:, None] * page + torch.arange(page)).flatten()
    skips = bits.integers(0, page, (rows,)) * (bits.integers(0, 3 * page, (rows,)) == 0)
    skips[0] = bits.integers(0, 1, ()) * bits.integers(0, page - 1, ())
    places = torch.arange(rows) + skips.cumsum(0).clamp(max=len(slots) - rows)
    live = rows - int(bits.integers(0, 1, ()) * bits.integers(0, rows // 2, ()))
    return slots[places].masked_fill(torch.arange(rows) >= live, PADDING)


def _special_cases(problem: Problem) -> NamedCases:
    if not problem.is_usual:
        return
    row, rows = problem.H * problem.D, problem.nearest_rows(2 * problem.page + 3)
    patterns: dict[str, Slots] = {
        "consecutive": lambda rows, pages, page, bits: torch.arange(rows) + page - 1,
        "consecutive-at-the-ends": lambda rows, pages, page, bits: _shuffled_inside(rows, bits),
        "to-the-last-slot": lambda rows, pages, page, bits: torch.arange(pages * page - rows, pages * page),
        "padding-first": lambda rows, pages, page, bits: torch.arange(rows) - 1,
        "all-padding": lambda rows, pages, page, bits: torch.full((rows,), PADDING),
    }
    for (name, pattern), count in product(patterns.items(), sorted({problem.nearest_rows(1), rows})):
        yield f"rows={count}-{name}", partial(_draw, pattern, problem, count, problem.bits(name))
    for layout in ("pages-interleaved", "heads-first"):
        yield f"rows={rows}-{layout}", partial(_as_an_engine_lays_it_out, layout, problem, rows)
    pages = min(_LARGE_CACHE_SLOTS, _LARGE_CACHE_ELEMENTS // row) // problem.page
    yield f"rows={rows}-large-cache", partial(_draw, _scattered, problem, rows, problem.bits("large"), pages)
    for number in range(6 if problem.fp8 else 1):  # each with other scales
        draw = partial(_draw, patterns["consecutive"], problem, rows_for_every_value(problem, row))
        yield f"every-value-{number}", partial(draw, problem.bits("every", number), of_every_value=True)


def _as_an_engine_lays_it_out(layout: str, problem: Problem, rows: int) -> Case:
    """Returns a case in which the keys are a slice of a fused projection, and both caches are views."""
    case = _draw(_in_requests, problem, rows, problem.bits(layout))
    k, v, *caches = case.inputs[:4]
    if layout == "heads-first":
        views = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
    else:
        views = list(torch.stack(caches, dim=1).unbind(dim=1))
    sliced = torch.cat([v, k, v], dim=1)[:, problem.H : 2 * problem.H]
    return Case((sliced, v, *views, *case.inputs[4:]), case.answer, may_refuse=True)


def _shuffled_inside(rows: int, bits: Seeded) -> torch.Tensor:
    slots = torch.arange(rows)
    slots[1:-1] = bits.permutation(max(0, rows - 2)) + 1
    return slots


def _draw(
    pattern: Slots, problem: Problem, rows: int, bits: Seeded, pages: int = 0, of_every_value: bool = False
) -> Case:
    pages, shape = max(pages, (rows + rows // 2) // problem.page + 3), (rows, problem.H, problem.D)
    slots = pattern(rows, pages, problem.page, bits)
    caches = [bits.words((pages, problem.page, *shape[1:]), _FP8 if problem.fp8 else problem.dtype) for _ in _CACHES]
    scales = [_scale(bits) for _ in _CACHES if problem.fp8]
    if of_every_value:
        tokens = [every_value(shape, problem.dtype, bits) for _ in _CACHES]
    elif scales:  # from below the least subnormal to beyond the largest value
        tokens = [(bits.floats(shape, torch.float32, (-11, 9)) * scale).to(problem.dtype) for scale in scales]
    else:
        tokens = [bits.words(shape, problem.dtype).nan_to_num(0, 0, 0) for _ in _CACHES]
        tokens = [tensor * (bits.words(shape, torch.uint8) >= 8) for tensor in tokens]  # zeros of both signs
    if scales:
        tokens = [tensor.nan_to_num() for tensor in tokens]
    for tensor in tokens:
        tensor[(slots == PADDING).nonzero()[1::2, 0]] = torch.nan
    if scales:
        answer = by_rounding(problem.roundings, partial(_quantized, tokens, caches, slots, scales))
    else:
        answer = Exact(**_after_storing(tokens, caches, slots), any_nan_payload=True)
    return Case((*tokens, *caches, slots, *scales), answer)


def _scale(bits: Seeded) -> torch.Tensor:
    """Returns 1, another power of two, or more often a scale with a full mantissa."""
    kinds = [torch.ones(1), powers_of_two(bits.integers(-9, 4, (1,))), bits.floats((1,), torch.float32, (-9, 4)).abs()]
    return kinds[min(2, int(bits.integers(0, 4, ())))].float()


def _quantized(tokens: Pair, caches: Pair, slots: torch.Tensor, scales: Pair, rounding: str) -> Answer:
    def stored(side: int, tensor: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        hair = 0 if scale.frexp().mantissa == 0.5 else side * _HAIR
        quotient = (tensor.double() / scale.double() * (1 + hair)).clamp(-448, 448)
        return rounded_once(rounded_once(quotient, tensor.dtype).double() if rounding == "stepwise" else quotient, _FP8)

    low, high = (_after_storing([*map(partial(stored, side), tokens, scales)], caches, slots) for side in (-1, 1))
    return Between(**low, other=Exact(**high), any_zero_sign=True, any_nan_payload=True)


def _after_storing(tokens: Pair, caches: Pair, slots: torch.Tensor) -> dict[str, Any]:
    """Returns the arguments of the answer that demands these tokens in their slots."""
    written, live = {name: cache.clone() for name, cache in zip(_CACHES, caches, strict=True)}, slots != PADDING
    for cache, tensor in zip(written.values(), tokens, strict=True):
        as_words(cache).flatten(0, 1)[slots[live]] = as_words(tensor)[live]
    return {"written": written, "explain": partial(_explain, tokens, caches, slots)}


def _explain(tokens: Pair, before: Pair, slots: torch.Tensor, difference: Difference, actual: torch.Tensor) -> str:
    """Says whose the first wrong slot is, and what it holds."""
    (page, offset, head, _), which = difference.samples[0].index, _CACHES.index(difference.name)
    slot, found, kinds = page * actual.shape[1] + offset, as_words(actual[page, offset, head].cpu()), ("key", "value")
    owners, place = (slots == slot).nonzero()[:, 0].tolist(), f"slot {slot} (page {page}, offset {offset}), head {head}"
    wanted = f"should hold the {kinds[which]} of token {owners[0]}" if owners else "is no token's, and must not change"
    if found.equal(as_words(before[which][page, offset, head])):
        return f"{place} {wanted}, but was not written"
    for kind, tensor in zip(kinds, tokens, strict=True):
        for token, its_head in (as_words(tensor) == found).all(dim=2).nonzero()[:1].tolist():
            whose = "which is padding" if slots[token] == PADDING else f"whose slot is {int(slots[token])}"
            return f"{place} {wanted}, but holds the {kind} of head {its_head} of token {token}, {whose}"
    return f"{place} {wanted}"
