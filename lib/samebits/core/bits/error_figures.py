"""Sums up how far a matrix is from its precise value, in a unit of error that was measured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

NOT_FINITE = 1e9  # stands for an error that is infinite or NaN, since JSON has neither

# Gives the unit of the whole matrix (None), of each row (1) or of each column (0).
Unit = Callable[[int | None], torch.Tensor | float]


def rms(matrix: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    return matrix.square().mean(dim).sqrt()


@dataclass(frozen=True)
class ErrorFigures:
    """The root mean square of the error over its unit: in the whole matrix, its worst row and its worst column."""

    whole: float
    row: float
    column: float
    worst_row: int
    worst_column: int

    @classmethod
    def of(cls, error: torch.Tensor, unit: Unit = lambda dim: 1.0) -> ErrorFigures:
        whole, rows, columns = (
            (rms(error, dim) / unit(dim)).nan_to_num(NOT_FINITE, NOT_FINITE) for dim in (None, 1, 0)
        )
        return cls(float(whole), float(rows.max()), float(columns.max()), int(rows.argmax()), int(columns.argmax()))
