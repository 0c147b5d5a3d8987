"""Holds another implementation against the reference, at those sites that mean the same on both sides."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from samebits.core.verdict import Outcome
from samebits.models.parity.judging import first_parting, judge_rounding
from samebits.models.parity.reference import Reference
from samebits.models.parity.rounding import SiteError
from samebits.models.parity.taps import LOGITS, layer_of
from samebits.models.parity.trace import Trace

_OF_QUERIES_OR_KEYS = re.compile(r".*\.self_attn\.[qk][^.]*")


def hold_against(group: str, reference: Reference, sample: Trace, run: Callable[[Trace], Trace]) -> list[Outcome]:
    """Returns each layer's outcome. `run(feed)` runs the other side, and `sample` is any trace of it."""
    unmatched = {site for site, rows in sample.items() if _has_another_width(site, rows.values, reference)}

    def fed(reference: Reference) -> Trace:
        return run({site: rows for site, rows in reference.feed.items() if site not in unmatched})

    def judged(actual: Trace, reference: Reference) -> list[Outcome]:
        return judge_rounding(group, actual, reference, [site for site in reference.rounded if site in unmatched])

    actual = fed(reference)
    unmatched |= _missing(actual, reference)
    outcomes = judged(actual, reference)
    if first_parting(outcomes) and reference.without:
        unmatched |= _reordered(actual, reference, unmatched)
        if unmatched:
            # The site after an unmatched one has the rounding of both, so it is accused only in a unit that has too.
            reference = reference.without(unmatched)
            outcomes = judged(fed(reference), reference)
    return outcomes


def _has_another_width(site: str, values: torch.Tensor, reference: Reference) -> bool:
    return site != LOGITS and site in reference.rounded and values.shape[1] != reference.rounded[site].values.shape[1]


def _missing(actual: Trace, reference: Reference) -> set[str]:
    """Returns the sites that the other side does not have for every token. The logits are never excused."""
    sites = reference.rounded.items()
    return {site for site, rows in sites if site not in actual or (actual[site].find(rows.places) < 0).any()} - {LOGITS}


def _reordered(actual: Trace, reference: Reference, unmatched: set[str]) -> set[str]:
    """Returns the sites of queries and keys in those layers that have the right values in other channels.

    A loader may pair the rotary channels in its kernel's way, as vLLM does for Llama 4. An error shows in attention.
    """
    sites = [site for site in reference.rounded if _OF_QUERIES_OR_KEYS.fullmatch(site) and site not in unmatched]
    layers = set()
    for site in sites:
        rounded = reference.rounded[site]
        sides = [actual[site].values[actual[site].find(rounded.places)], rounded.values, reference.precise[site].values]
        sides += [trace[site].values for trace in reference.quantized if site in trace]
        as_they_are, in_order = (
            SiteError(first, second, third, others)
            for first, second, third, *others in (sides, [side.sort(dim=1).values for side in sides])
        )
        if as_they_are.figures.whole > 4 * as_they_are.limit and in_order.figures.whole <= in_order.limit:
            layers.add(layer_of(site))
    return {site for site in sites if layer_of(site) in layers}
