"""The error of one output against a formula, in units of what rounding does to that formula."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.elements import as_words, dtype_name
from samebits.core.bits.error_figures import NOT_FINITE, ErrorFigures, rms
from samebits.harness.answers.base import Objections
from samebits.harness.answers.rounding_noise import Precision

# The limits in units. An average over few elements scatters more, so its limit rises towards that of one element.
_WHOLE_LIMIT, _LINE_LIMIT, _ELEMENT_LIMIT = 2.5, 3.5, 6.0
_JUMP = 6  # a noisy run that moves an element by this many units for each rounding has crossed a tie
_MASK_VALUE = 9000.0  # masks such as -1e4 and -1e9 say nothing about the size of a row's other values


@dataclass(frozen=True)
class Assessment:
    figures: dict[str, float]  # the error in units: of the whole output, and of its worst row, column and element
    limits: dict[str, float]
    places: dict[str, int]

    @property
    def share(self) -> float:
        """Returns the largest figure over its limit. Above 1, the output is wrong."""
        return max(self.figures[kind] / self.limits[kind] for kind in self.figures)

    def as_facts(self) -> dict[str, Any]:
        return {"share_of_limit": round(self.share, 3)} | {kind: round(one, 2) for kind, one in self.figures.items()}


class OutputError:
    """Works on float64 matrices whose columns are the last axis. `given` is a written argument's first value."""

    def __init__(
        self, name: str, actual: torch.Tensor, precise: torch.Tensor, working: torch.dtype, given: torch.Tensor | None
    ) -> None:
        self.name, self._output, self._working = name, actual, working
        self._actual, self._precise = self._matrix(actual), self._matrix(precise)
        self._is_integer = not (actual.is_floating_point() or actual.is_complex())
        # float64 cannot tell large integers apart.
        both_integers = self._is_integer and not precise.is_floating_point()
        self._unequal = (
            self._matrix(actual.long() != precise.long().to(actual.device)).bool() if both_integers else None
        )
        # Rows of a written argument that the formula leaves alone, such as the other slots of a cache, must not change.
        self._untouched = None if given is None else _same(self._matrix(given), self._precise).all(dim=1, keepdim=True)
        self._lowest = self._highest = self._precise
        self._variance, self._plain_runs = torch.zeros_like(self._precise), 0
        self._steepest = torch.zeros_like(self._precise)
        self._assessment: Assessment | None = None

    def _matrix(self, tensor: torch.Tensor) -> torch.Tensor:
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        return real.to(self._output.device).double().reshape(-1, real.numel() // max(1, tensor.shape[:-1].numel()))

    @property
    def is_finite(self) -> bool:
        return bool((self._actual.isfinite() | ~self._precise.isfinite()).all())

    def description(self) -> dict[str, str]:
        """Returns the output's name and dtype, and the dtype whose rounding is the unit."""
        return {"output": self.name, "dtype": dtype_name(self._output.dtype), "unit": dtype_name(self._working)}

    def add_noisy_run(self, output: torch.Tensor, strength: float) -> None:
        """Takes in what the formula gave with `strength` roundings of noise in each step."""
        if output.shape != self._output.shape:  # its size depends on the values, as that of a selection may
            return
        noisy = self._matrix(output)
        moved = torch.where(_same(noisy, self._precise), 0, noisy - self._precise).nan_to_num_(
            math.inf, math.inf, math.inf
        )
        self._lowest, self._highest = self._lowest.fmin(noisy), self._highest.fmax(noisy)
        self._steepest = self._steepest.maximum(moved.abs() / strength)
        if strength == 1:
            self._variance += moved.nan_to_num(0, 0, 0).square()
            self._plain_runs += 1
        self._assessment = None

    def assessment(self) -> Assessment:
        self._assessment = self._assessment or self._assess(self._actual)
        return self._assessment

    def zeros_would_pass(self) -> bool:
        """Returns whether the unit is so large that the outputs' values were not really checked."""
        unanswered = self._precise.isnan() if self._untouched is None else self._precise.isnan() | self._untouched
        if self._precise.isnan().any() and unanswered.all():
            return True
        is_tight = not self._plain_runs or bool(_same(self._actual, self._precise).all())
        return not is_tight and self._assess(torch.zeros_like(self._actual)).share <= 1

    def _assess(self, actual: torch.Tensor) -> Assessment:
        units = self._in_units(actual)
        found, (rows, columns) = ErrorFigures.of(units), units.shape

        def limit(of_many: float, count: int) -> float:
            return of_many + (_ELEMENT_LIMIT - of_many) / math.sqrt(count)

        return Assessment(
            {"whole": found.whole, "row": found.row, "column": found.column, "element": float(units.max())},
            {
                "whole": limit(_WHOLE_LIMIT, rows * columns), "row": limit(_LINE_LIMIT, columns),
                "column": limit(_LINE_LIMIT, rows), "element": _ELEMENT_LIMIT,
            },
            {"row": found.worst_row, "column": found.worst_column, "element": int(units.argmax())},
        )  # fmt: skip

    def _in_units(self, actual: torch.Tensor) -> torch.Tensor:
        precise = self._precise
        if self._is_integer:
            lowest, highest = self._lowest.round(), self._highest.round()
            reach = highest - lowest  # a few runs do not meet every index of a wide tie
            is_right = (lowest - reach <= actual) & (actual <= highest + reach) | precise.isnan()
            if self._unequal is not None and actual is self._actual:
                is_right &= ~self._unequal | (self._lowest < self._highest)
            units = (~is_right).double() * NOT_FINITE
        else:
            stored, unit = Precision.of(self._output.dtype.to_real()), self._unit()
            units = ((actual - precise).abs() / unit).nan_to_num_(NOT_FINITE, NOT_FINITE).clamp_(max=NOT_FINITE)
            # Where the formula is NaN it gives no answer, and beyond the type's range stacks saturate or overflow.
            beyond = (precise.abs() * (1 + _ELEMENT_LIMIT * stored.rounding) > stored.largest) & precise.isfinite()
            overflows = beyond & (~actual.isfinite() | (actual * precise.sign() >= stored.largest))
            units.masked_fill_((actual == precise) | precise.isnan() | overflows, 0)
            if self._plain_runs:
                reach = 2 * (self._highest - self._lowest) + _ELEMENT_LIMIT * unit
                is_near = ((actual - precise).abs() <= reach) | self._steepest.isinf()
                units.masked_fill_((self._steepest > _JUMP * unit) & is_near, 0)
        return (
            units
            if self._untouched is None
            else torch.where(self._untouched, ~_same(actual, precise) * NOT_FINITE, units)
        )

    def _unit(self) -> torch.Tensor:
        stored, size = Precision.of(self._output.dtype.to_real()), self._precise.abs().nan_to_num(0, 0, 0)
        rounding = size.clamp(min=stored.smallest_normal) * (stored.rounding / math.sqrt(3))
        if self._output.dtype.to_real() in (torch.bfloat16, torch.float32):  # GPUs flush their subnormals
            rounding.clamp_(min=stored.smallest_normal)
        unit = (self._variance / max(1, self._plain_runs) + rounding.square()).sqrt_().clamp_(min=1e-300)
        # Approximations such as a fast tanh err by an absolute amount, so no unit is less than its row's usual one.
        usual = unit * (size < _MASK_VALUE)
        for _ in range(2):  # an outlier must not raise it for the others
            usual = usual.minimum(3 * rms(usual, 1)[:, None])
        least = rms(usual, 1)[:, None]
        if self._output.element_size() == 1:  # FP8's own rounding is relative, and far coarser than any approximation
            least *= Precision.of(self._working).rounding / stored.rounding
        return unit.maximum(least)

    def objections(self) -> Objections:
        found, shape = self.assessment(), tuple(self._output.shape)
        row, column = divmod(found.places["element"], self._actual.shape[1])
        index = np.unravel_index(found.places["element"] // (1 + self._output.is_complex()), shape)
        values = f"actual {float(self._actual[row, column]):.6g}, formula {float(self._precise[row, column]):.6g}"
        output = f"{self.name}, {dtype_name(self._output.dtype)} {list(shape)}"
        lines: Objections = [f"{output}, is worst at {list(map(int, index))}: {values}"]
        if found.figures["element"] >= NOT_FINITE:
            untouched = self._untouched is not None and bool(self._untouched[row])
            lines.append("the formula leaves that row as it was" if untouched else "no rounding error explains that")
        else:
            where = {"whole": "the whole", "element": "that element"} | {
                kind: f"{kind} {found.places[kind]}" for kind in ("row", "column")
            }
            figures = [
                f"{where[kind]} {one:.3g} (limit {found.limits[kind]:.2g})" for kind, one in found.figures.items()
            ]
            unit = f"what rounding to {dtype_name(self._working)} does to the formula"
            lines.append(f"its error, in units of {unit}: {', '.join(figures)}")
        if self._output.is_complex():
            return lines
        # The comparator says where the far elements lie, and draws their picture.
        is_far = (self._in_units(self._actual) > _WHOLE_LIMIT).view(shape)
        expected = torch.where(
            is_far, as_words(self._precise.view(shape).to(self._output.dtype)), as_words(self._output)
        )
        difference = find_difference(self._output, expected.view(self._output.dtype))
        return [*lines, difference and replace(difference, name=f"beyond {_WHOLE_LIMIT} units")]


def _same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left == right) | (left.isnan() & right.isnan())
