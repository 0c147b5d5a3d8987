"""Judges one trace against another, site by site. There is one outcome for each layer."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import Difference, picture_facts
from samebits.core.bits.error_figures import NOT_FINITE
from samebits.core.errors import some_of
from samebits.core.verdict import Outcome, Status
from samebits.models.parity.reference import Reference
from samebits.models.parity.rounding import SiteError
from samebits.models.parity.routing import EXPERTS, OWN_ROUTING, ROUTER, ROUTING
from samebits.models.parity.taps import LOGITS, layer_of
from samebits.models.parity.trace import Rows, Trace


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
        first = _place(wanted, difference.samples[0].index[0])
        return _Finding(difference.count, f"first at {first}\n{difference}", difference)

    return _by_layer(group, actual, expected, judge, "differing elements")


def judge_rounding(group: str, actual: Trace, reference: Reference, unmatched: Collection[str] = ()) -> list[Outcome]:
    """Returns each layer's outcome. `actual` was fed the reference's values, so a site shows only its own error.

    The `unmatched` sites are named, and not judged. They were not fed either, so the next site answers for their work.
    """

    def judge(site: str, values: torch.Tensor) -> _Finding:
        precise = reference.precise[site].values
        if values.shape != precise.shape:
            return _Finding(NOT_FINITE, f"it is {values.shape[1]} wide, and the reference's {precise.shape[1]}")
        if not values.isfinite().all():
            return _Finding(
                NOT_FINITE, "it is not finite" + ", and neither is the reference" * (not precise.isfinite().all())
            )
        return (_judge_routing if site.endswith(ROUTING) else _judge_values)(site, values, reference)

    expected = {site: rows for site, rows in reference.rounded.items() if site not in unmatched}
    outcomes = {one.name: one for one in _by_layer(group, actual, expected, judge, "rounding errors")}
    for site in unmatched:
        layer = layer_of(site)
        outcomes.setdefault(layer, Outcome(group, layer, Status.NOT_RUN, "the engine has none of this layer's sites"))
        outcomes[layer].facts.setdefault("unmatched", []).append(_within_layer(site))
    for site in [*expected, *unmatched]:
        if site.endswith(EXPERTS):
            _account_for_routing(outcomes[layer_of(site)], site.removesuffix(EXPERTS), actual, reference)
    if LOGITS in actual and outcomes[LOGITS].status is Status.PASS:
        precise = reference.precise[LOGITS]
        chosen = actual[LOGITS].values[actual[LOGITS].find(precise.places)].argmax(dim=1)
        # The logits are within rounding, so another top token can only be a near-tie.
        outcomes[LOGITS].facts["near_ties"] = int((chosen != precise.values.argmax(dim=1)).sum())
    return list(outcomes.values())


def _judge_values(site: str, values: torch.Tensor, reference: Reference) -> _Finding:
    rounded = reference.rounded[site]
    quantized = [trace[site].values for trace in reference.quantized if site in trace]
    error = SiteError(values, rounded.values, reference.precise[site].values, quantized)
    figures, limit, gain = error.figures, error.limit, error.worst_gain()
    lines = []
    if error.figure > limit:
        lines += [
            f"its error is {figures.whole:.3g} times the reference's own rounding error, where {limit:g} is allowed",
            f"at {_place(rounded, figures.worst_row)} it is {figures.row:.3g} times, and in channel "
            f"{figures.worst_column} {figures.column:.3g} times, where {2 * limit:g} is allowed",
        ]
    if gain.figure > limit:
        where = f"in channel {gain.column} " if gain.column is not None else ""
        where += f"at {_place(rounded, gain.row)} " if gain.row is not None else ""
        lines.append(f"{where}it is {gain.factor:.3f} times the reference, which quantizing does not explain")
    if lines and site.endswith(EXPERTS) and (routing := reference.rounded.get(site.removesuffix(EXPERTS) + ROUTING)):
        lines += _suspected_experts(routing.values > 0, error.rows_beyond_the_limit())
    return _Finding(max(error.figure, gain.figure), "\n".join(lines))


def _suspected_experts(goes_to: torch.Tensor, is_wrong: torch.Tensor) -> list[str]:
    """Returns a line that names the experts whose tokens are all wrong, if they account for every wrong token."""
    never_right = goes_to.any(dim=0) & ~goes_to[~is_wrong].any(dim=0)
    if is_wrong.all() or not is_wrong.any() or not goes_to[is_wrong][:, never_right].any(dim=1).all():
        return []
    suspects = never_right.nonzero().flatten().tolist()
    return [f"the wrong tokens are those that go to expert {' or '.join(map(str, suspects))}"]


def _judge_routing(site: str, values: torch.Tensor, reference: Reference) -> _Finding:
    wanted = reference.rounded[site]
    if not len(wrong := (values != wanted.values).any(dim=1).nonzero().flatten()):
        return _Finding(0)
    ours, theirs = (side[wrong[0]].nonzero().flatten().tolist() for side in (values, wanted.values))
    return _Finding(
        NOT_FINITE,
        f"{len(wrong)} of {len(values)} tokens go to other experts, from the same logits and with no near-tie\n"
        f"at {_place(wanted, int(wrong[0]))} they are {ours}, and the reference's {theirs}",
    )


def _account_for_routing(outcome: Outcome, prefix: str, actual: Trace, reference: Reference) -> None:
    """Counts a layer's near-ties. It is not tested if they could not be followed, or if an expert stayed idle."""
    rounded, precise = (trace.get(prefix + ROUTING) for trace in (reference.rounded, reference.precise))
    if outcome.facts.get("parts_at") not in (None, prefix + ROUTING, prefix + EXPERTS):
        return
    if rounded is None or precise is None or prefix + ROUTER not in actual:
        _leave_untested(outcome, "the router's logits cannot be reached, so a near-tie cannot be told from a fault")
    elif (rounded.values != precise.values).any():
        _leave_untested(outcome, "the reference's own choice of experts depends on its precision")
    elif outcome.status is Status.PASS:
        if (own := actual.get(prefix + OWN_ROUTING)) and (theirs := reference.feed.get(prefix + ROUTING)):
            # Both were chosen before the logits were steered. Those are within rounding, and the router is sound.
            outcome.facts["near_ties"] = int((own.values[own.find(theirs.places)] != theirs.values).any(dim=1).sum())
        if idle := [str(expert) for expert in (rounded.values.sum(dim=0) == 0).nonzero().flatten().tolist()]:
            _leave_untested(outcome, f"no token went to expert {some_of(idle)}: more --tokens would reach more of them")


def _leave_untested(outcome: Outcome, reason: str) -> None:
    outcome.status, outcome.message = Status.NOT_RUN, reason
    outcome.facts.pop("parts_at", None)


def _place(rows: Rows, row: int) -> str:
    request, position = rows.places[row].tolist()
    return f"request {request}, position {position}"


def _within_layer(site: str) -> str:
    return re.sub(r"^(loop_\d+\.)?(layers\.\d+\.)?", "", site)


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
        outcome.facts["sites"][_within_layer(site)] = round(finding.figure, 2)
        if finding.problem and outcome.status is not Status.FAIL:
            outcome.status, outcome.message = Status.FAIL, f"the sides part at {site}: {finding.problem}"
            outcome.facts |= {"parts_at": site, **picture_facts(finding.difference)}
    return list(outcomes.values())


def first_parting(outcomes: list[Outcome]) -> str | None:
    return next((outcome.facts["parts_at"] for outcome in outcomes if "parts_at" in outcome.facts), None)
