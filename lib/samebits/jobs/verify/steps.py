"""How far a quantized weight lies from its source, in quantization steps, and whether a quantizer could explain that.

Error compensation, as in GPTQ, leaves single rows and columns many steps from their source, so no limit holds for one
of them. Plain rounding is recognized, and held to a limit for every element.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from samebits.core.errors import InputError
from samebits.inference.checkpoints.grids import FP4, INT8, Grid
from samebits.inference.checkpoints.weight import BAND_ROWS, DecodedRows, ImportedWeight, Selection
from samebits.inference.packed.weight import WEIGHT_DTYPES

FAR = 2.0  # errors count as no more than this in `typical`, and garbage has most of its elements beyond it
_TILE = (BAND_ROWS, 8)  # eight columns share a word, so damage to a file covers eight at once
_LOST_ROWS = 4
_SYSTEMATIC = 0.12  # in steps
_LEAST_FACTOR = 0.01  # a 16-bit scale or norm is good to 0.4%, which is half a step at the end of INT8's range
_NEGLIGIBLE = 2e-5  # quantizers keep their scales above about this, so smaller weights may round to zero
_SAMPLED_ROWS = 512  # enough for the averages; whatever concerns single rows or elements is measured on all


@dataclass(frozen=True)
class Source:
    """A dense matrix, with the factors by which its columns and rows should have been rescaled."""

    name: str
    matrix: torch.Tensor  # in the dtype in which it is stored
    columns: torch.Tensor | None = None
    rows: torch.Tensor | None = None

    def __post_init__(self) -> None:
        if self.matrix.dtype not in WEIGHT_DTYPES:
            raise self.unusable()

    def __getitem__(self, chosen: Selection) -> torch.Tensor:
        """Returns a float32 copy of some rows, rescaled."""
        part = self.matrix[chosen].to(torch.float32, copy=True)
        if self.columns is not None:
            part *= self.columns
        return part if self.rows is None else part.mul_(self.rows[chosen, None])

    def first_columns(self, count: int) -> Source:
        columns = None if self.columns is None else self.columns[:count]
        return replace(self, matrix=self.matrix[:, :count], columns=columns)

    def unusable(self) -> InputError:
        return InputError(f"{self.name} is not a finite 16 or 32-bit weight, so it is no source")


@dataclass(frozen=True)
class Errors:
    grid: Grid
    rescaled: bool
    rms: float
    typical: float
    relative: float  # the error's norm over the source's
    by_row: torch.Tensor  # the rms
    largest_by_row: torch.Tensor
    lost_rows: torch.Tensor  # most elements are more than a step off
    lost_tile: tuple[int, int] | None  # where the first tile begins of which most elements are far off
    wrapped_share: float  # of the rows or of the columns, whichever is less, with a code at the wrong end of its range
    clipped: float  # the norm of what lies beyond the range, over the source's
    misscaled_columns: torch.Tensor  # off by a factor, by more than error compensation ever makes of one column
    leaning_share: float  # of the columns: off by a factor, by more than chance
    factor: float  # by which the whole is off; 1 where that is within chance
    offset: float  # in steps, likewise

    @property
    def limits(self) -> tuple[float, float]:
        """Half a step and a whole one, with room for 16-bit arithmetic, of which INT8 needs more."""
        return (0.8, 3.1 if self.rescaled else 1.6) if self.grid is INT8 else (0.6, 1.1)

    @property
    def largest(self) -> float:
        return float(self.largest_by_row.max())

    @property
    def is_plain_rounding(self) -> bool:
        return bool((self.largest_by_row <= self.limits[0]).float().mean() >= 0.75)

    @property
    def is_rounded_throughout(self) -> bool:
        return self.largest <= self.limits[0]

    def facts(self) -> dict[str, object]:
        steps = {"rms_steps": self.rms, "typical_steps": self.typical, "largest_steps": self.largest}
        rounded = {name: round(value, 3) for name, value in steps.items()}
        return rounded | {"rounded": self.is_plain_rounding, "rescaled": self.rescaled}

    def damage(self) -> str | None:
        """Describes an error that no quantizer makes, however it was calibrated, or returns None."""
        if self.typical > 1 or self.relative > 0.5:
            return f"it is typically {self.typical:.2f} steps from its source, {self.relative:.0%} of the source's norm"
        if self.offset:
            return f"its values are {self.offset:+.2f} steps off on average, as when codes are truncated"
        if self.factor != 1:
            return f"its values are too {'large' if self.factor > 1 else 'small'} throughout"
        if self.wrapped_share > 0.1:
            return "all over it, codes lie at the wrong end of their range, as when they wrap for want of a clamp"
        if self.grid.bits == 8 and self.clipped > 0.1:
            return f"its scales are too small: {self.clipped:.0%} of the source's norm lies beyond their range"
        if self.leaning_share > 0.25:
            return f"{self.leaning_share:.0%} of its columns are off by a factor"
        if self.largest > self.limits[1] and self.is_plain_rounding:
            row = int(self.largest_by_row.argmax())
            return f"it is plainly rounded, and yet an element of row {row} is {self.largest:.1f} steps from its source"
        if len(self.lost_rows) >= _LOST_ROWS and (runs := self.lost_rows.unfold(0, _LOST_ROWS, 1).all(dim=1)).any():
            return f"at least {_LOST_ROWS} rows from row {int(runs.nonzero()[0])} on do not follow their source"
        if self.lost_tile:
            return (
                f"the {_TILE[0]} rows and {_TILE[1]} columns from {list(self.lost_tile)} on do not follow their source"
            )
        return None


def measure(weight: ImportedWeight, source: Source) -> Errors:
    """Returns the errors of a weight, after the source is clipped to each group's range."""
    (height, width), grid, device = weight.shape, weight.grid, weight.codes.device
    norms, largest = torch.empty(2, height, device=device)
    lost_rows, lost_tile = torch.zeros(height, dtype=torch.bool, device=device), None
    wrapped_columns, wrap = torch.zeros(width, dtype=torch.bool, device=device), _wrapped_error(grid)
    averages = _Averages(width, device)
    sampled = slice(None, None, height // _SAMPLED_ROWS | 1)  # an odd stride meets every place in a word or a tile
    for rows, band in weight.bands():
        dense = source[rows]
        reach = torch.maximum(dense.amax(dim=1, keepdim=True), dense.amin(dim=1, keepdim=True).neg_())
        if not reach.max() < torch.inf:
            raise source.unusable()
        error, target, steps = _error_in_steps(band, dense, reach)
        averages.add(error[sampled], target[sampled] if steps is None else target[sampled] / steps[sampled])
        norms[rows] = torch.linalg.vector_norm(error, dim=1)
        largest[rows] = error.abs_().amax(dim=1)
        if (worst := float(largest[rows].max())) <= 1:
            continue
        # Half of a row's elements can be more than a step off only if its mean square is over a half.
        if len(doubtful := (norms[rows] > (width / 2) ** 0.5).nonzero().flatten()):
            lost_rows[rows.start + doubtful] = (error[doubtful] > 1).sum(dim=1) > width / 2
        if worst > wrap:
            wrapped_columns |= error.amax(dim=0) > wrap
        if lost_tile is None and (found := _lost_tile(band, error, worst)):
            lost_tile = (rows.start + found[0], found[1])

    relative, clipped = _unclipped_errors(weight, source)
    return Errors(
        grid=grid,
        rescaled=source.columns is not None or source.rows is not None,
        rms=float(norms.double().square().mean() / width) ** 0.5,
        relative=relative,
        clipped=clipped,
        by_row=norms / width**0.5,
        largest_by_row=largest,
        lost_rows=lost_rows,
        lost_tile=lost_tile,
        wrapped_share=min(float((largest > wrap).float().mean()), float(wrapped_columns.float().mean())),
        **averages.findings(grid),
    )


def spread_over(size: int, count: int, device: torch.device) -> torch.Tensor:
    """Returns up to `count` indices below `size`, evenly spaced."""
    return torch.linspace(0, size - 1, min(size, count), device=device).round().long()


def _unclipped_errors(weight: ImportedWeight, source: Source) -> tuple[float, float]:
    """Returns the norms of the error and of the source beyond the range, over the source's, in a sample of rows."""
    rows = spread_over(weight.shape[0], BAND_ROWS, weight.codes.device)
    sample, dense = weight.rows(rows), source[rows]
    floor = max(_least_scale(weight) * weight.grid.finest, _NEGLIGIBLE) * dense.numel() ** 0.5
    size, error, beyond = max(float(dense.norm()), floor), float(sample.values().sub_(dense).norm()), 0.0
    if weight.grid.bits == 8 and sample.zeros is None:
        ends = sample.spread(sample.scales.abs() * -weight.grid.ends[0])
        beyond = float(sample.grouped(dense.abs_()).sub_(ends).clamp_(min=0).norm())
    return min(error / size, 1e6), beyond / size


def _wrapped_error(grid: Grid) -> float:
    return torch.inf if grid.is_float else 13 / 16 * 2**grid.bits


def _least_scale(weight: ImportedWeight) -> float:
    """Returns the scale below which the scales' own dtype is too coarse."""
    limits = torch.finfo(weight.scale_dtype)
    return max((16 if limits.bits == 8 else 8) * limits.tiny * limits.eps * (weight.global_scale or 1), 1e-30)


def _error_in_steps(
    band: DecodedRows, dense: torch.Tensor, reach: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Returns the error in steps, the clipped source in levels, and a float grid's steps. It overwrites `dense`.

    `reach` is each row's largest magnitude in the source.
    """
    grid, least = band.weight.grid, _least_scale(band.weight)
    sizes = units = band.scales.abs().clamp_(min=least)
    if band.weight.block[0] == 1:
        # An absurd scale would round everything to zero within half a step, so the source caps the step.
        units = sizes.minimum((reach / 5).clamp_(min=max(_NEGLIGIBLE, least * grid.finest)) / grid.finest)
    units = units.copysign(band.scales)
    target, levels = band.grouped(dense).div_(band.spread(units)), band.grouped(band.levels())
    if (is_usual := torch.equal(units, band.scales)) and band.zeros is None:
        target.clamp_(*grid.ends)
    else:
        shift, stretch = 0 if band.zeros is None else grid.middle - band.zeros, (sizes / units.abs()).clamp_(max=1e6)
        low, high = (band.spread((end + shift) * stretch) for end in grid.ends)
        torch.minimum(torch.maximum(target, low, out=target), high, out=target)
        if not is_usual:
            levels *= band.spread((band.scales / units).clamp_(max=1e6))
    target, error = target.flatten(1), levels.sub_(target).flatten(1)
    steps = grid.steps(target) if grid.is_float else None
    return error if steps is None else error.div_(steps), target, steps


def _lost_tile(band: DecodedRows, sizes: torch.Tensor, largest: float) -> tuple[int, int] | None:
    """Returns where the first tile begins of which most errors are large. `sizes` are the errors' magnitudes."""

    def by_tile(matrix: torch.Tensor) -> torch.Tensor:
        short = (0, -matrix.shape[1] % _TILE[1], 0, -len(matrix) % _TILE[0])
        padded = F.pad(matrix, short) if any(short) else matrix
        return padded.unflatten(0, (-1, _TILE[0])).sum(dim=1).unflatten(1, (-1, _TILE[1])).sum(dim=2)

    # FP4 has so few steps that garbage lies nearer.
    far, most = 1.25 if band.weight.grid is FP4 else FAR, 0.55 * _TILE[0] * _TILE[1]
    if largest <= far or by_tile(sizes).max() <= far * most:
        return None
    # GPTQ zeroes the columns whose input is always zero.
    found = (by_tile(((sizes > far) & (band.levels() != 0)).float()) > most).nonzero()
    return (int(found[0, 0]) * _TILE[0], int(found[0, 1]) * _TILE[1]) if len(found) else None


class _Averages:
    """Sums over a sample of rows, which show errors that lean one way."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._rows, self._by_column = 0, torch.zeros(5, width, device=device)

    def add(self, error: torch.Tensor, target: torch.Tensor) -> None:
        """Both are in steps."""
        square = error * error
        parts = (error, square, error * target, target * target, square.clamp(max=FAR**2))
        self._by_column += torch.stack([part.sum(dim=0) for part in parts])
        self._rows += len(error)

    def findings(self, grid: Grid) -> dict[str, Any]:
        mean, total, along_target, target_squares, capped = self._by_column / self._rows
        is_zeroed = total + 2 * along_target + target_squares <= 1e-4 * target_squares  # the values' mean square
        size = target_squares.sqrt().clamp(min=1e-20)
        systematic = along_target.abs() / size
        noise = (total - systematic.square()).clamp(min=0).sqrt()
        chance = 6 * noise.clamp(min=0.2) / self._rows**0.5  # a few rows may show less noise than rounding has
        # Values near zero round to it, and GPTQ's zeroed columns are no sign of a factor either.
        telling = (target_squares > 1) & ~is_zeroed
        reach, along = float(target_squares[telling].mean()) ** 0.5, float(along_target[telling].mean())
        luck = 6 * float(total.mean().sqrt()) / max(1, self._rows * int(telling.sum())) ** 0.5
        least = max(_SYSTEMATIC / 2 if grid is FP4 else _SYSTEMATIC, _LEAST_FACTOR * reach) + luck
        offset = float(mean.mean())
        leaning = systematic > (_LEAST_FACTOR * size).clamp(min=_SYSTEMATIC) + chance
        return {
            "factor": 1 + along / reach**2 if abs(along) / reach > least else 1,
            "offset": offset if abs(offset) > 2 * (_SYSTEMATIC + luck) else 0,
            "typical": float(capped.mean()) ** 0.5,
            "misscaled_columns": (systematic > (3 * _LEAST_FACTOR * size).clamp(min=0.35) + noise + chance)
            & ~is_zeroed,
            "leaning_share": float((leaning & telling).float().mean()),
        }
