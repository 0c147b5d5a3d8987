"""Measures one site's error in units of the reference's own. A row is a token, and a column is a channel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samebits.core.bits.error_figures import ErrorFigures, rms

# How many of the reference's rounding errors a whole site may be off; one token or channel, twice as many.
# In 16 bits, a site is a few roundings of a wider sum. In float32, the order of summation itself shows.
LIMITS = {2: 3.0, 4: 16.0}
# Quantizing is a single, known rounding, so its error varies far less between sound engines, and gets less room.
_QUANTIZING_LIMIT = 1.5
_GAIN_DEVIATIONS = 6


@dataclass(frozen=True)
class Gain:
    """The part of an error that is in proportion to the values, as that of a wrong scale is."""

    figure: float  # in the same units as the limit
    factor: float
    row: int | None = None  # both are None for the whole site
    column: int | None = None


class SiteError:
    """The error of `values`, where `rounded` and each of `quantized` show what a sound implementation's may be."""

    def __init__(
        self, values: torch.Tensor, rounded: torch.Tensor, precise: torch.Tensor, quantized: Sequence[torch.Tensor] = ()
    ) -> None:
        self.limit, self._eps = LIMITS[rounded.itemsize], torch.finfo(rounded.dtype).eps
        size = rms(precise, 1)[:, None].clamp(min=max(torch.finfo(rounded.dtype).tiny, 1e-18))
        self._precise = precise / size
        self._ours, rounding, *self._quantizing = (
            (side.to(precise.dtype) - precise) / size for side in (values, rounded, *quantized)
        )
        self._theirs = [rounding + _QUANTIZING_LIMIT / self.limit * error for error in self._quantizing] or [rounding]
        self.figures = ErrorFigures.of(self._ours, self._unit)

    @property
    def figure(self) -> float:
        return max(self.figures.whole, self.figures.row / 2, self.figures.column / 2)

    def rows_beyond_the_limit(self) -> torch.Tensor:
        return rms(self._ours, 1) > self.limit * self._unit(1)

    def _unit(self, dim: int | None) -> torch.Tensor:
        # The reference may be lucky, so the unit is never less than what one rounding can do.
        one_rounding = (self._eps / 4 * rms(self._precise, 0)).clamp(min=self._eps / 8)
        least: dict[int | None, Any] = {None: self._eps / 8, 1: self._eps / 4, 0: one_rounding}
        units = torch.stack([rms(error, dim).maximum(rms(error)) for error in self._theirs])
        return units.amax(dim=0).clamp(min=least[dim])

    def worst_gain(self) -> Gain:
        """Returns the least plausible gain of the whole site, of a token or of a channel.

        Quantizing is coarse enough to hide a scale that is wrong by a few percent. But its error hardly leans toward
        the values or away from them, and over many values a wrong scale does.
        """
        if not self._quantizing:
            return Gain(0, 1)
        gains = []
        for dim in (None, 1, 0):
            length = self._precise.square().sum(dim).sqrt().clamp(min=1e-18)
            ours, *theirs = ((error * self._precise).sum(dim) / length for error in (self._ours, *self._quantizing))
            excess = (ours.abs() - torch.stack(theirs).abs().amax(dim=0)).clamp(min=0)
            room = _GAIN_DEVIATIONS * self._deviation(dim) + self.limit * self._eps / 4 * length * (
                1 + (dim is not None)
            )
            figures = (self.limit * excess / room).flatten()
            worst = int(figures.argmax())
            factor = 1 + float((ours / length).flatten()[worst])
            gains.append(Gain(float(figures[worst]), factor, worst if dim == 1 else None, worst if dim == 0 else None))
        return gains[0] if gains[0].figure > self.limit else max(gains, key=lambda gain: gain.figure)

    def _deviation(self, dim: int | None) -> torch.Tensor:
        """Returns how far the error of quantizing leans by chance: as measured, or as independent errors would."""
        error, along = self._quantizing[0], 1 if dim is None else dim
        leans = (error * self._precise).sum(along) / self._precise.square().sum(along).sqrt().clamp(min=1e-18)
        return rms(leans - leans.mean()).maximum(rms(error, dim)).maximum(rms(error))
