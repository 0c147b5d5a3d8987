"""Judges a running engine on the schedule, and finds which of the schedule's conditions a failure needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from samebits.core.errors import InputError
from samebits.core.halving import needed_for
from samebits.core.verdict import Outcome, Status
from samebits.engine.served.driving import Served, scheduler_of, serve, tokens_to_emit
from samebits.engine.served.layers import LAYERS_GROUP, LayerCheck
from samebits.engine.served.schedule import Condition, Schedule, make_brief_schedule
from samebits.engine.served.settings import Settings, shown_by_counters
from samebits.models.parity.judging import first_parting
from samebits.models.parity.logit_errors import Measured, measure
from samebits.models.parity.rounding import LIMITS
from samebits.models.parity.trace import Rows
from samebits.models.parity.whole_requests import RequestReference

LOGITS_GROUP, BYTES_GROUP = "as served", "alone against in a batch"
_NO_MEASURE = "samebits has no measure for"


class ServedCheck:
    """`llm` is from `serving_engine`, and holds the model in `folder`."""

    def __init__(self, llm: Any, folder: Path, device: str, schedule: Schedule) -> None:
        self.llm, self.schedule, self._folder, self._device = llm, schedule, folder, device
        self.settings = Settings.of(llm)
        self._dtype: torch.dtype = llm.llm_engine.vllm_config.model_config.dtype
        self._reference = RequestReference(folder, device, self._dtype, self.settings.fp8_cache)
        self._requests = [request.tokens for request in schedule.requests]
        self._block_size = scheduler_of(llm).block_size
        text = [token for request in self._requests for token in request]
        # Its blocks are made to fit where the engine's are too large for the schedule. Its counters then say so.
        brief = make_brief_schedule(text, min(self._block_size, max(map(len, self._requests)) // 2))
        self._brief_layers = self._by_layer(brief)

    def outcomes(self) -> list[Outcome]:
        """Runs the schedule, and then each request alone. In that order, it meets what the start left in the cache."""
        served = self._serve(self.settings.conditions)
        changes = self._first_changes(served)
        outcomes = shown_by_counters(self.settings, served.counts, self._block_size)
        in_a_batch, alone = self._judge(served), self._judge(self._alone)
        for number, (outcome, other) in enumerate(zip(in_a_batch, alone, strict=True)):
            facts = outcome.facts | {"rounding_errors_alone": other.facts["rounding_errors"]}
            if outcome.status is Status.PASS and other.status is not Status.PASS:
                outcome = Outcome(other.group, other.name, other.status, f"alone, {other.message}")
            outcome.facts = facts | {"kept_bytes": changes[number] is None}
            outcomes.append(outcome)
        return outcomes + self._bytes_outcomes(changes) + self._fine_outcomes(self.settings.conditions)

    def fails_under(self, conditions: Collection[str]) -> bool:
        if _any_failed(self._fine_outcomes(conditions)):
            return True
        served = self._serve(conditions) if conditions else self._alone
        if _any_failed(self._judge(served)):
            return True
        return self.settings.batch_invariant and _any_failed(self._bytes_outcomes(self._first_changes(served)))

    def needed_conditions(self) -> list[Condition]:
        """Returns the conditions that a failure needs. It has none if a request fails alone."""
        return needed_for(self.fails_under, self.settings.conditions)

    def first_parting(self, conditions: Collection[str]) -> str | None:
        """Returns the first site that departs from the reference. The brief schedule is tried first, to save memory."""
        return first_parting(self._brief_layers.outcomes(conditions)) or first_parting(
            self._by_layer(self.schedule).outcomes(conditions)
        )

    def _by_layer(self, schedule: Schedule) -> LayerCheck:
        return LayerCheck(self.llm, self._folder, self._device, schedule, self.settings.fp8_cache)

    def _bytes_outcomes(self, changes: Sequence[int | None]) -> list[Outcome]:
        if not self.settings.batch_invariant:
            return []
        outcomes = [Outcome(BYTES_GROUP, f"request {number}", Status.PASS) for number in range(len(changes))]
        for outcome, position in zip(outcomes, changes, strict=True):
            if position is not None:
                outcome.message = f"from position {position}, its logits are not the bytes that it got alone, "
                outcome.message += "which the batch-invariant mode promises on a GPU"
                outcome.status = Status.NOT_RUN if self._device == "cpu" else Status.FAIL
        return outcomes

    def _fine_outcomes(self, conditions: Collection[str]) -> list[Outcome]:
        """Returns outcomes by layer if activations are quantized. Their noise could hide a fault in the logits."""
        if not self._reference.quantizes:
            return []
        if self.settings.unmeasured:
            return [Outcome(LAYERS_GROUP, "probes", Status.NOT_RUN, f"{_NO_MEASURE} {self.settings.unmeasured}")]
        try:
            return self._brief_layers.outcomes(conditions)
        except InputError as refusal:
            return [Outcome(LAYERS_GROUP, "probes", Status.NOT_RUN, str(refusal))]

    def _serve(self, conditions: Collection[str]) -> Served:
        return serve(self.llm, self.schedule, conditions, self._reference.columns)

    @cached_property
    def _alone(self) -> Served:
        return self._serve(())

    def _judge(self, served: Served) -> list[Outcome]:
        measured = measure(served.attempts, self._requests, self._reference, self._block_size)
        return [
            self._outcome(number, served, [one for one in measured if one.request == number])
            for number in range(len(self._requests))
        ]

    def _outcome(self, number: int, served: Served, measured: Sequence[Measured]) -> Outcome:
        request, limit = self.schedule.requests[number], LIMITS[self._dtype.itemsize]
        worst = max(measured, key=lambda one: one.figure, default=None)
        facts = {
            "tokens": len(request.tokens), "rounding_errors": round(worst.figure, 2) if worst else 0.0, "limit": limit,
            "router_near_ties": sum(one.near_ties for one in measured),
        }  # fmt: skip
        seen = {position for one in served.attempts if one.request == number for position in one.positions.tolist()}
        status, message = Status.PASS, ""
        if served.emitted.get(number) != tokens_to_emit(request):
            status, message = Status.FAIL, "the engine gave back other tokens than it was told to sample"
        elif worst and worst.figure > limit:
            message = f"{worst.description}\na request may be off by {limit:g}, and one part of it by {2 * limit:g}"
            status = Status.FAIL
            if unmeasured := self._unmeasured(worst):
                status, message = Status.NOT_RUN, f"{_NO_MEASURE} {unmeasured}, so this is no failure: {message}"
        elif missing := set(range(request.prompt_length - 1, len(request.tokens))) - seen:
            status, message = Status.NOT_RUN, f"no step was seen to compute position {min(missing)}"
        return Outcome(LOGITS_GROUP, f"request {number}", status, message, facts=facts)

    def _unmeasured(self, measured: Measured) -> str | None:
        """Returns what keeps the reference from judging this error, such as a rounding that it does not share."""
        if not measured.reference_is_finite:
            return "a request on which transformers' own logits are not finite"
        if self.settings.has_experts and not measured.was_followed:
            return "the near-ties of this router"
        return self.settings.unmeasured

    def _first_changes(self, served: Served) -> list[int | None]:
        """Returns for each request the first position whose logits are not the bytes that it got alone, if any."""
        alone = {one.request: Rows(_places(one.positions), one.logits) for one in self._alone.attempts}
        changed: list[list[int]] = [[] for _ in self._requests]
        for attempt in served.attempts:
            rows = alone[attempt.request]
            theirs = rows.values[rows.find(_places(attempt.positions))]
            differs = (attempt.logits.view(torch.uint8) != theirs.view(torch.uint8)).any(1)
            changed[attempt.request] += attempt.positions[differs].tolist()
        return [min(positions, default=None) for positions in changed]


def _any_failed(outcomes: list[Outcome]) -> bool:
    return any(outcome.status is Status.FAIL for outcome in outcomes)


def _places(positions: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.zeros_like(positions), positions], 1)
