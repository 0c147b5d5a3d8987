"""Checks one quantized matrix against its source."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from functools import partial

import torch

from samebits.core.errors import InputError
from samebits.core.files.model_files import ModelFiles
from samebits.core.verdict import Outcome, Status
from samebits.inference.packed.weight import WEIGHT_DTYPES
from samebits.jobs.verify import rescaling
from samebits.jobs.verify.misreadings import RESCALED, Cause, Diagnosis, recognizer
from samebits.jobs.verify.steps import Reading, measure

GROUP = "against the source"
_CALIBRATION_STEPS = 0.75  # a tensor within this is no outlier, whatever the others are like


@dataclass(frozen=True)
class Expectation:
    """How a source weight should have been rescaled."""

    columns: torch.Tensor | None = None
    origin: str = ""  # what the column factors were read from
    columns_unknown: bool = False  # their origin is itself damaged
    free_rows: torch.Tensor | None = None  # the rows that feed another layer


class MatrixCheck:
    """Compares one quantized matrix at a time with the weights of `model`."""

    def __init__(self, model: ModelFiles, word_dim: int, device: str) -> None:
        self._model, self._word_dim, self._device, self._recognize = model, word_dim, device, recognizer(model)

    def source(self, module: str) -> torch.Tensor:
        stored = self._model.tensors[f"{module}.weight"]
        source = stored.read().to(self._device).float()
        if stored.dtype not in WEIGHT_DTYPES or not source.sum().isfinite():
            raise InputError(f"{module} of {self._model.name} is not a finite 16 or 32-bit weight, so it is no source")
        return source

    def __call__(
        self, module: str, reading: Reading, source: torch.Tensor, expected: Expectation
    ) -> tuple[Outcome, torch.Tensor | None]:
        """Returns the outcome, and what each row of the source was multiplied by: None if no row was rescaled."""
        if expected.columns is not None:
            source = source * expected.columns
        rows, fitted, free_dim = None, source, 0 if expected.free_rows is not None else None
        if expected.columns_unknown:
            values, free_dim = reading.values(), 1
            fitted = source * ((values * source).sum(dim=0) / source.square().sum(dim=0)).nan_to_num(1, 1, 1)
        elif expected.free_rows is not None:
            rows = torch.ones(len(source), device=source.device)
            rows[expected.free_rows] = rescaling.row_factors(reading, source)[expected.free_rows]
            rows, fitted = (None, source) if (rows == 1).all() else (rows, source * rows[:, None])

        errors = measure(reading, fitted)
        damage = errors.damage()
        if damage is None and expected.columns is not None:
            for column in (errors.misscaled_columns & (expected.columns != 1)).nonzero().flatten()[:1].tolist():
                damage = f"column {column} is not rescaled as {expected.origin} requires"
        diagnosis = Diagnosis(reading, source, errors, free_dim)
        cause = diagnosis.subtle_cause()
        if damage or errors.typical > _CALIBRATION_STEPS:
            cause = cause or diagnosis.gross_cause(self._word_dim, partial(self._recognize, module))

        facts = errors.facts() | {"rescaled": expected.columns is not None or rows is not None}
        outcome = Outcome(GROUP, module, Status.PASS, facts=facts)
        if damage or cause:
            damage = damage or f"it is {errors.rms:.2f} steps from its source, and another reading fits better"
            _fail(outcome, damage, cause)
            if cause and cause[0] == RESCALED and expected.origin:
                outcome.message += f" (it is fed by {expected.origin})"
        return outcome, rows


def _fail(outcome: Outcome, damage: str, cause: Cause | None = None) -> None:
    outcome.status, outcome.message = Status.FAIL, damage
    if cause:
        outcome.facts["cause"] = cause[0]
        outcome.message += f"\nlikely cause: {cause[0]}: {cause[1]}"


def fail_outliers(outcomes: list[Outcome]) -> None:
    """Fails the tensors that lie much farther from their source than the median tensor does."""
    usual = statistics.median([outcome.facts["typical_steps"] for outcome in outcomes] or [0])
    for outcome in outcomes:
        steps = outcome.facts["typical_steps"]
        if outcome.status is Status.PASS and steps > max(_CALIBRATION_STEPS, 2 * usual):
            _fail(outcome, f"it is typically {steps:.2f} steps from its source, and the median tensor {usual:.2f}")
