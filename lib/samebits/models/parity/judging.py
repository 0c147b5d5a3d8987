"""Judges one trace against another, site by site. There is one outcome for each layer."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import Difference, picture_facts
from samebits.core.verdict import Outcome, Status
from samebits.models.parity.reference import Reference
from samebits.models.parity.taps import LOGITS, layer_of
from samebits.models.parity.trace import Trace

# How many yardsticks of error a whole site may have; a single token or channel may have twice that.
# In 16 bits, a site is a few roundings of a wider sum. In float32, the order of summation itself shows.
_LIMITS = {2: 3.0, 4: 16.0}


@dataclass(frozen=True)
class _Finding:
    figure: float  # in yardsticks, or in differing elements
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
    """`actual` was fed the reference's values, so each site shows its own error alone."""

    def judge(site: str, values: torch.Tensor) -> _Finding:
        rounded, precise = reference.rounded[site], reference.precise[site].values
        if values.shape != precise.shape:
            return _Finding(1e9, f"it is {values.shape[1]} wide, and the reference's {precise.shape[1]}")
        if not values.isfinite().all():
            return _Finding(1e9, "it is not finite" + ", and neither is the reference" * (not precise.isfinite().all()))
        whole, by_token, by_channel = _yardsticks(values, rounded.values, precise)
        limit, figure = (
            _LIMITS[rounded.values.itemsize],
            max(whole, float(by_token.max()) / 2, float(by_channel.max()) / 2),
        )
        if figure <= limit:
            return _Finding(figure)
        request, position = rounded.places[by_token.argmax()].tolist()
        return _Finding(
            figure,
            f"its error is {whole:.3g} times the reference's own rounding error, where {limit:g} is allowed\n"
            f"at request {request}, position {position} it is {float(by_token.max()):.3g} times, and in channel "
            f"{int(by_channel.argmax())} {float(by_channel.max()):.3g} times, where {2 * limit:g} is allowed",
        )

    outcomes = _by_layer(group, actual, reference.rounded, judge, "yardsticks")
    if LOGITS in actual and outcomes[-1].status is Status.PASS:
        precise = reference.precise[LOGITS]
        chosen = actual[LOGITS].values[actual[LOGITS].find(precise.places)].argmax(dim=1)
        # The logits are within rounding, so another top token can only be a near-tie.
        outcomes[-1].facts["near_ties"] = int((chosen != precise.values.argmax(dim=1)).sum())
    return outcomes


def _yardsticks(
    values: torch.Tensor, rounded: torch.Tensor, precise: torch.Tensor
) -> tuple[float, torch.Tensor, torch.Tensor]:
    """The error over the reference's: of the whole, of each token and of each channel."""

    def rms(tensor: torch.Tensor, dim: int | None = None) -> torch.Tensor:
        return tensor.square().mean(dim).sqrt()

    limits = torch.finfo(rounded.dtype)
    size = rms(precise, 1)[:, None].clamp(min=max(limits.tiny, 1e-18))
    ours, theirs = ((side.to(precise.dtype) - precise) / size for side in (values, rounded))
    # The reference may be lucky, so the yardstick is never less than what one rounding can do.
    whole = rms(ours) / rms(theirs).clamp(min=limits.eps / 8)
    by_token = rms(ours, 1) / rms(theirs, 1).maximum(rms(theirs)).clamp(min=limits.eps / 4)
    one_rounding = (limits.eps / 4 * rms(precise / size, 0)).clamp(min=limits.eps / 8)
    by_channel = rms(ours, 0) / rms(theirs, 0).maximum(rms(theirs)).maximum(one_rounding)
    return float(whole.nan_to_num(1e9)), by_token.nan_to_num(1e9), by_channel.nan_to_num(1e9)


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
