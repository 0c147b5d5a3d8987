"""The cases of attention beyond the planner's: every special batch, and special values on each kind of batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from samebits.contracts._attention import recipes
from samebits.contracts._attention.batch import AttentionBatch, as_batch, as_inputs
from samebits.contracts._attention.draw import Draw
from samebits.contracts._attention.paging import Shape
from samebits.contracts._attention.recipes import Fill
from samebits.contracts._attention.shapes import Domain
from samebits.harness.problem import Problem
from samebits.harness.scenario import Case, NamedCases

NamedFills = Iterator[tuple[str, Fill]]

# Without a maximum, exp overflows float16 at 12, a sum of them overflows float32 at 86, and exp is subnormal at -100.
_COMMON_SCORES = (12, 86, -20, -100)
_PLATEAU = 2048  # float16 has no fraction left there, and float32 has 12 bits
_STEEP_GAP = 1 << 14  # a hidden key leads by more than a mask that adds -10,000


def special_cases(domain: Domain, problem: Problem) -> NamedCases:
    def named(name: str, fill: Fill, shape: Shape) -> tuple[str, Callable[[], Case]]:
        return name, lambda: fill(Draw(problem, shape, problem.bits(name)))

    if "huge-cache" in problem.fields:
        return
    for name, shape in domain.in_parts(problem, domain.special(problem)):
        yield named(name, recipes.FILLS[problem.recipe.name], shape)
    for number, (kind, shape) in enumerate(domain.of_each_kind(problem)):
        if number == 0 or problem.turn[0] == 0:
            yield from (named(f"{name}-{kind}", fill, shape) for name, fill in _special_values(problem))
    for name, shape in domain.in_parts(problem, domain.for_ramps(problem)) if problem.recipe.name == "graded" else ():
        # A softcap that is worked out in 16 bits errs too much on the larger scores of the steep ramp.
        for slope, scale in [("gentle", 1 / 256), *[("steep", 1 / 64)] * (not problem.softcap)]:
            yield named(f"{name}-{slope}", partial(recipes.ramp, scale=scale), shape)
        if not problem.sinks and not problem.softcap:
            yield named(f"{name}-plateau", partial(recipes.plateau, score=_PLATEAU), shape)


def _special_values(problem: Problem) -> NamedFills:
    match problem.recipe.name:
        case "needle":
            yield "after-other-lengths", partial(_after, _with_requests_reversed)
            yield "after-other-pages", partial(_after, _with_other_pages)
            yield from _around_a_layer_without_the_feature(problem)
            if problem.dtype is not torch.float16 and not (problem.fp8 or problem.softcap or problem.sinks):
                yield "steep", partial(recipes.needle, gap=_STEEP_GAP)
            if problem.fp8:
                yield "long-scale", recipes.needle_with_a_long_scale
            elif problem.sinks:
                yield "long-sinks", recipes.needle_with_long_sinks
        case "census" if not problem.sinks and not problem.softcap:
            yield from ((f"scores-at-{score}", partial(recipes.census, score=score)) for score in _COMMON_SCORES)
        case "graded":
            yield "after-other-settings", partial(_after, _with_other_settings)
            yield "few-lead", partial(recipes.graded, few_lead=True)
            if not problem.latent:  # its keys are its values
                yield from _keys_of_other_sizes(problem)
            if not problem.fp8:  # with an FP8 cache, correct kernels may round q and the weights to FP8 too
                yield "formula", recipes.near_formula
            elif not problem.softcap and not problem.latent:
                yield "long-queries", partial(recipes.graded, long_queries=True)
        case "hostile" if problem.softcap and not problem.fp8 and not problem.latent:
            yield "near-the-cap", partial(recipes.near_the_cap, sign=1)
            yield "near-minus-the-cap", partial(recipes.near_the_cap, sign=-1)


def _keys_of_other_sizes(problem: Problem) -> NamedFills:
    """The keys lie at either end of the cache's range. In E4M3 the small ones are subnormal."""

    def graded(factor: float, draw: Draw) -> Case:
        draw.key_factor = factor
        return recipes.graded(draw)

    small, large = (-9, 6) if problem.fp8 else (-11, 11) if problem.dtype is torch.float16 else (-30, 30)
    yield "small-keys", partial(graded, 2.0**small)
    yield "large-keys", partial(graded, 2.0**large)


def _around_a_layer_without_the_feature(problem: Problem) -> NamedFills:
    """A model's layers share one step's lengths and pages, and may differ in their features."""

    def without_a_window(draw: Draw) -> Case:
        whole = Draw(problem, replace(draw.paging.shape, window=None), draw.bits)
        return _after(partial(replace, window=draw.paging.shape.window), whole)

    features = [name for name in ("window", "softcap", "sinks", "fp8", "latent") if problem.fields[name]]
    if features in (["window"], ["softcap"], ["sinks"]):
        yield f"after-no-{features[0]}", partial(_after, partial(replace, **dict.fromkeys(features)))
    if features == ["window"]:
        yield "after-a-window", without_a_window


def _after(changed: Callable[[AttentionBatch], AttentionBatch], draw: Draw) -> Case:
    """Returns a case that follows a call with the same shapes and totals, by which a kernel might keep its plan."""
    case = recipes.FILLS[draw.problem.recipe.name](draw)
    return replace(case, comes_after=as_inputs(changed(as_batch(*case.inputs))))


def _with_requests_reversed(batch: AttentionBatch) -> AttentionBatch:
    starts = F.pad(batch.query_starts.diff().flip(0).cumsum(0), (1, 0)).int()
    return replace(batch, query_starts=starts, kv_lengths=batch.kv_lengths.flip(0), page_table=batch.page_table.flip(0))


def _with_other_pages(batch: AttentionBatch) -> AttentionBatch:
    return replace(batch, page_table=(batch.page_table + 1) % len(batch.k_cache))


def _with_other_settings(batch: AttentionBatch) -> AttentionBatch:
    """The window and the softcap stay, since kernels are compiled for each."""
    settings = {name: getattr(batch, name) for name in ("scale", "sinks", "k_scale", "v_scale")}
    return replace(batch, **{name: value * 2 for name, value in settings.items() if value is not None})
