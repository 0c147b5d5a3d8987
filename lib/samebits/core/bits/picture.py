"""Where in a tensor the bits differ, as a small grid for the report."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

_MOST_CELLS = (32, 64)
_LEVELS = 9


@dataclass(frozen=True)
class Picture:
    """The tensor as a matrix, whose rows are all axes but the last.

    Each line is a row of cells. A digit is a cell's share of differing elements: 0 for none, and 9 for all.
    """

    rows: int
    columns: int
    lines: tuple[str, ...]


class Sketch:
    """Counts the differing elements in each cell of a Picture, as they are found."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._sides = (math.prod(shape[:-1]), shape[-1] if shape else 1)
        self._spans = [-(-side // most) for side, most in zip(self._sides, _MOST_CELLS, strict=True)]
        self._counts = np.zeros([-(-side // span) for side, span in zip(self._sides, self._spans, strict=True)], int)

    def add(self, places: np.ndarray) -> None:
        """Takes in the row-major positions of more differing elements."""
        rows, columns = np.divmod(places, self._sides[1])
        cells = rows // self._spans[0] * self._counts.shape[1] + columns // self._spans[1]
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)

    def picture(self) -> Picture:
        heights, widths = (
            np.diff([*range(0, side, span), side]) for side, span in zip(self._sides, self._spans, strict=True)
        )
        levels = (-(-self._counts * _LEVELS // np.outer(heights, widths)) + ord("0")).astype(np.uint8)
        return Picture(*self._sides, tuple(line.tobytes().decode() for line in levels))
