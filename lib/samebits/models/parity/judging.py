"""Judges one trace against another, site by site. There is one outcome for each layer."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import Difference, picture_facts
from samebits.core.bits.error_figures import NOT_FINITE, ErrorFigures, rms
from samebits.core.verdict import Outcome, Status
from samebits.models.parity.reference import Reference
from samebits.models.parity.taps import LOGITS, layer_of
from samebits.models.parity.trace import Trace

# How many of the reference's rounding errors a whole site may be off; one token or channel, twice as many.
# In 16 bits, a site is a few roundings of a wider sum. In float32, the order of summation itself shows.
_LIMITS = {2: 3.0, 4: 16.0}


@dataclass(frozen=True)
class _Finding:
    figure: float  # in rounding errors, or in differing elements
    problem: str = ""
    difference: Difference | None = None


def judge_bytes(group: str, actual: Trace, expected: Trace) -> list[Outcome]:
    def judge(site: str, values: torch.Tensor) -> _Finding:
        wanted = expected[site]
        if not (difference := find_difference(values, wanted.values)):
            return _Finding(0, "" if values.isfinite().all() else "both sides agree, on values that are not finite")
        if not isinstance(difference, Difference):
            return _Finding(values.numel(), str(difference))
        request, position = wanted.places[difference.samples[0].index[0]].tolist()
        return _Finding(difference.count, f"first at request {request}, position {position}\n{difference}", difference)

    return _by_layer(group, actual, expected, judge, "differing elements")


def judge_rounding(group: str, actual: Trace, reference: Reference) -> list[Outcome]:
    """Returns each layer's outcome. `actual` was fed the reference's values, so a site shows only its own error."""

    def judge(site: str, values: torch.Tensor) -> _Finding:
        rounded, precise = reference.rounded[site], reference.precise[site].values
        if values.shape != precise.shape:
            return _Finding(NOT_FINITE, f"it is {values.shape[1]} wide, and the reference's {precise.shape[1]}")
        if not values.isfinite().all():
            return _Finding(
                NOT_FINITE, "it is not finite" + ", and neither is the reference" * (not precise.isfinite().all())
            )
        figures, limit = _error_figures(values, rounded.values, precise), _LIMITS[rounded.values.itemsize]
        if (figure := max(figures.whole, figures.row / 2, figures.column / 2)) <= limit:
            return _Finding(figure)
        request, position = rounded.places[figures.worst_row].tolist()
        return _Finding(
            figure,
            f"its error is {figures.whole:.3g} times the reference's own rounding error, where {limit:g} is allowed\n"
            f"at request {request}, position {position} it is {figures.row:.3g} times, and in channel "
            f"{figures.worst_column} {figures.column:.3g} times, where {2 * limit:g} is allowed",
        )

    outcomes = _by_layer(group, actual, reference.rounded, judge, "rounding errors")
    if LOGITS in actual and outcomes[-1].status is Status.PASS:
        precise = reference.precise[LOGITS]
        chosen = actual[LOGITS].values[actual[LOGITS].find(precise.places)].argmax(dim=1)
        # The logits are within rounding, so another top token can only be a near-tie.
        outcomes[-1].facts["near_ties"] = int((chosen != precise.values.argmax(dim=1)).sum())
    return outcomes


def _error_figures(values: torch.Tensor, rounded: torch.Tensor, precise: torch.Tensor) -> ErrorFigures:
    """Returns the error of `values` over that of `rounded`. A row is a token, and a column is a channel."""
    limits = torch.finfo(rounded.dtype)
    size = rms(precise, 1)[:, None].clamp(min=max(limits.tiny, 1e-18))
    ours, theirs = ((side.to(precise.dtype) - precise) / size for side in (values, rounded))
    # The reference may be lucky, so the unit is never less than what one rounding can do.
    one_rounding = (limits.eps / 4 * rms(precise / size, 0)).clamp(min=limits.eps / 8)
    least: dict[int | None, Any] = {None: limits.eps / 8, 1: limits.eps / 4, 0: one_rounding}
    return ErrorFigures.of(ours, lambda dim: rms(theirs, dim).maximum(rms(theirs)).clamp(min=least[dim]))


def _by_layer(
    group: str, actual: Trace, expected: Trace, judge: Callable[[str, torch.Tensor], _Finding], unit: str
) -> list[Outcome]:
    outcomes: dict[str, Outcome] = {}
    for site in expected:
        layer = layer_of(site) if site != LOGITS else LOGITS
        outcome = outcomes.setdefault(layer, Outcome(group, layer, Status.PASS, facts={"unit": unit, "sites": {}}))
        rows = actual[site].find(expected[site].places) if site in actual else None
        if rows is None or (rows < 0).any():
            if outcome.status is Status.PASS:
                outcome.status, outcome.message = Status.NOT_RUN, f"one side never reached {site} for some token"
            continue
        finding = judge(site, actual[site].values[rows])
        outcome.facts["sites"][re.sub(r"^(loop_\d+\.)?(layers\.\d+\.)?", "", site)] = round(finding.figure, 2)
        if finding.problem and outcome.status is not Status.FAIL:
            outcome.status, outcome.message = Status.FAIL, f"the sides part at {site}: {finding.problem}"
            outcome.facts |= {"parts_at": site, **picture_facts(finding.difference)}
    return list(outcomes.values())


def first_parting(outcomes: list[Outcome]) -> str | None:
    return next((outcome.facts["parts_at"] for outcome in outcomes if "parts_at" in outcome.facts), None)
