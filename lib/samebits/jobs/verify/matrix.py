"""Checks one quantized matrix against its source."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from samebits.core.verdict import Outcome, Status
from samebits.inference.checkpoints.experts import Stored
from samebits.inference.checkpoints.grids import FP4
from samebits.inference.checkpoints.weight import DecodedRows, ImportedWeight
from samebits.jobs.verify.misreadings import RESCALED, Cause, Diagnosis, recognizer
from samebits.jobs.verify.outcomes import AGAINST
from samebits.jobs.verify.steps import Errors, Source, measure, spread_over

UNKNOWN_WIRING = "samebits cannot tell what should undo that in this architecture"
_CALIBRATION_STEPS = 0.75  # a tensor within this is no outlier, whatever the others are like
_PROBED_ROWS = 16
_CERTAIN = 5  # standard errors


@dataclass(frozen=True)
class Expectation:
    """How a source weight should have been rescaled."""

    columns: torch.Tensor | None = None
    origin: str = ""  # what the column factors were read from
    origin_is_damaged: bool = False  # so any column factors will do
    free_rows: torch.Tensor | None = None  # the rows that feed another layer, which is then held to their factors
    unknown_dims: tuple[int, ...] = ()  # those of [N, K] along which samebits does not know the wiring


class MatrixCheck:
    """Compares one quantized matrix at a time with its source. `weights` are all of the source's, by module."""

    def __init__(self, weights: Mapping[str, Stored], word_dim: int) -> None:
        self._word_dim, self._recognize = word_dim, recognizer(weights)

    def __call__(
        self, module: str, weight: ImportedWeight, source: Source, expected: Expectation
    ) -> tuple[Outcome, torch.Tensor | None]:
        """Returns the outcome, and what each row of the source was multiplied by: None if no row was rescaled."""
        source, rows, free_dim = replace(source, columns=expected.columns), None, None
        if expected.origin_is_damaged:
            errors, free_dim = measure(weight, _with_fitted_columns(weight, source)), 1
        elif expected.free_rows is None:
            errors = measure(weight, source)
        else:
            (errors, rows), free_dim = _measure_with_free_rows(weight, source, expected.free_rows), 0

        damage, cause = errors.damage(), None
        if damage is None and expected.columns is not None:
            for column in (errors.misscaled_columns & (expected.columns != 1)).nonzero().flatten()[:1].tolist():
                damage = f"column {column} is not rescaled as {expected.origin} requires"
        if damage or rows is not None or not errors.is_rounded_throughout:
            diagnosis = Diagnosis(weight, source, errors, free_dim)
            cause = diagnosis.subtle_cause(is_damaged=bool(damage), took_factors=rows is not None)
            if damage or errors.typical > _CALIBRATION_STEPS:
                cause = cause or diagnosis.gross_cause(self._word_dim, partial(self._recognize, module))

        outcome = Outcome(AGAINST, module, Status.PASS, facts=errors.facts())
        may_be_rescaled = expected.unknown_dims and (cause[0] == RESCALED if cause else damage)
        if may_be_rescaled and _fits_once_rescaled(weight, replace(source, rows=rows), expected):
            return Outcome(AGAINST, module, Status.NOT_RUN, f"its channels are rescaled, and {UNKNOWN_WIRING}"), rows
        if damage or cause:
            damage = damage or f"it is {errors.rms:.2f} steps from its source, and another reading fits better"
            _fail(outcome, damage, cause)
            if cause and cause[0] == RESCALED and expected.origin:
                outcome.message += f" (it is fed by {expected.origin})"
        return outcome, rows


def fail_outliers(outcomes: list[Outcome]) -> None:
    """Fails the tensors that lie much farther from their source than the median tensor does."""
    usual = statistics.median([outcome.facts["typical_steps"] for outcome in outcomes] or [0])
    for outcome in outcomes:
        steps = outcome.facts["typical_steps"]
        if outcome.status is Status.PASS and steps > max(_CALIBRATION_STEPS, 2 * usual):
            _fail(outcome, f"it is typically {steps:.2f} steps from its source, and the median tensor {usual:.2f}")


def _fail(outcome: Outcome, damage: str, cause: Cause | None = None) -> None:
    outcome.status, outcome.message = Status.FAIL, damage
    if cause:
        outcome.facts["cause"] = cause[0]
        outcome.message += f"\nlikely cause: {cause[0]}: {cause[1]}"


def _measure_with_free_rows(
    weight: ImportedWeight, source: Source, free: torch.Tensor
) -> tuple[Errors, torch.Tensor | None]:
    """Returns the errors and the rows' factors. Those cost a pass, so a few rows must first show that there are any."""

    def any_rescaled(rows: torch.Tensor) -> bool:
        slopes, certainty = _fit_rows(weight.rows(rows), source[rows])
        # Slight factors show only when many rows are taken together.
        return bool(certainty.max() > _CERTAIN or (certainty.mean() > 2 and (slopes - 1).abs().mean() > 0.015))

    free = free.to(weight.codes.device).unique()
    if not any_rescaled(free[spread_over(len(free), _PROBED_ROWS, free.device)]):
        errors = measure(weight, source)
        worst = free[errors.by_row[free].topk(min(len(free), _PROBED_ROWS)).indices]
        if errors.is_rounded_throughout or not any_rescaled(worst):
            return errors, None
    rows = torch.ones(weight.shape[0], device=free.device)
    fits = [_fit_rows(band, source[part]) for part, band in weight.bands()]
    slopes, certainty = (torch.cat(parts)[free] for parts in zip(*fits, strict=True))
    # A quantizer that rescales does so to every row. If few rows show a factor, the others' fits are noise.
    rows[free] = slopes if certainty.median() > 1.5 else slopes.where(certainty > _CERTAIN, 1)
    return measure(weight, replace(source, rows=rows)), rows


def _fits_once_rescaled(weight: ImportedWeight, source: Source, expected: Expectation) -> bool:
    """Returns whether free factors for the columns or rows whose wiring is unknown explain the whole error."""
    by_rows = 0 in expected.unknown_dims or expected.free_rows is not None
    for _ in range(4 if by_rows and 1 in expected.unknown_dims else 1):  # each fit improves the other
        if 1 in expected.unknown_dims:
            source = _with_fitted_columns(weight, source)
        if by_rows:
            source = replace(source, rows=_slopes(weight, replace(source, rows=None), dim=0))
    return measure(weight, source).damage() is None


def _with_fitted_columns(weight: ImportedWeight, source: Source) -> Source:
    return replace(source, columns=_slopes(weight, replace(source, columns=None), dim=1))


def _slopes(weight: ImportedWeight, source: Source, dim: int) -> torch.Tensor:
    """Returns the positive factor for each row (`dim` 0) or column of the source that brings it nearest the weight."""
    sums = torch.zeros(2, weight.shape[dim], device=weight.codes.device)
    for rows, band in weight.bands():
        dense = source[rows]
        sums[:, rows if dim == 0 else slice(None)] += torch.stack([band.values() * dense, dense * dense]).sum(2 - dim)
    slopes = (sums[0] / sums[1]).nan_to_num(1, 1, 1)
    return slopes.where(slopes > 0, 1)


def _fit_rows(band: DecodedRows, dense: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns what each row of the source was multiplied by, and by how many standard errors that differs from 1."""
    grid, levels = band.weight.grid, band.levels()
    centred = levels if band.zeros is None else grid.levels(band.codes)  # as if the zero point lay in the middle
    (low, high), target = grid.ends, band.grouped(dense).div_(band.spread(band.scales)).flatten(1).nan_to_num_(0, 0, 0)
    # Small values round to zero and clipped ones stop short, so neither says much about the factor.
    weights = levels.abs().sub_(1).clamp_(0.01, 1) * torch.where((centred > low) & (centred < high), 1, 0.01)
    rough = (weights * levels.square()).sum(dim=1) / (weights * levels * target).sum(dim=1)
    # The second fit chooses its elements by the source, since choosing by the codes would favour their noise.
    predicted = rough[:, None] * target
    telling = (predicted.abs() > 0.75) & (
        (predicted + centred - levels - (low + high) / 2).abs() < (high - low + 1) / 2
    )
    weights = telling / grid.steps(predicted.nan_to_num(0, 0, 0)) if grid.is_float else telling
    levels, target = levels * weights, target * weights
    length = target.norm(dim=1)
    slope = (levels * target).sum(dim=1) / length.square()
    noise = ((levels - slope[:, None] * target).norm(dim=1) / telling.sum(dim=1).sqrt()).clamp(min=0.25)
    # FP4's uneven steps lean the fit by themselves, by up to about a per cent.
    certainty = ((slope - 1).abs() - 0.01 * (grid is FP4)).clamp(min=0) * length / noise
    fits = (noise < 0.8) & (slope > 1e-6) & slope.isfinite()
    return slope.where(fits, 1), certainty.where(fits, 0)
