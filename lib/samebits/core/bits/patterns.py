"""Regularities among differing elements: where they lie, and what kind of values they hold."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from samebits.core.bits.elements import as_words, is_sign_magnitude

_ENOUGH_FOR_A_STEP = 8  # fewer elements than this may be evenly spaced by chance


class AxisPattern:
    """The range and common step of the differing coordinates along one axis."""

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        self._size, self._stride = shape[axis], math.prod(shape[axis + 1 :])
        self._outermost = math.prod(shape[:axis]) == 1
        names = {len(shape) - 1: "column", len(shape) - 2: "row"} if len(shape) > 1 else {0: "element"}
        self._noun, self._suffix = (names[axis], "") if axis in names else ("slice", f" of axis {axis}")
        self._low, self._high, self._step = self._size, -1, 0

    def add(self, positions: np.ndarray) -> None:
        """Takes in the row-major positions of more differing elements, in ascending order."""
        if self._step == 1 and self._outermost:
            positions = positions[-1:]
        elif self._size == 1 or (self._step, self._low, self._high) == (1, 0, self._size - 1):
            return
        if len(positions) == 1:  # numpy's reductions would cost more than the rest of a one-bit explanation
            low = high = int(positions[0]) // self._stride % self._size
            step = 0
        else:
            coordinates = positions // self._stride % self._size
            low, high = int(coordinates.min()), int(coordinates.max())
            step = 1 if self._step == 1 else int(np.gcd.reduce(coordinates - low))
        self._step = math.gcd(self._step, step, low - self._low if self._high >= 0 else 0)
        self._low, self._high = min(self._low, low), max(self._high, high)

    def describe(self, count: int) -> str | None:
        """Returns words such as "only the last row", or None if the `count` elements show no pattern."""
        low, high, step, noun, last = self._low, self._high, self._step, self._noun, self._size - 1
        if self._size == 1:
            return None
        if low == high:
            where = f"the last {noun}" if low == last else f"the first {noun}" if low == 0 else f"{noun} {low}"
        elif step > 1 and (count >= _ENOUGH_FOR_A_STEP or (low < step and high + step > last and count > step)):
            if high - low == step and (low >= step or high + step <= last):
                where = f"{noun}s {low} and {high}"
            else:
                where = f"every {_ordinal(step)} {noun}, from {low} to {high}"
        elif high - low + 1 > count or high - low >= self._size * 3 // 4 or (low, high) == (0, last):
            return None
        elif high == last:
            where = f"within the last {high - low + 1} {noun}s"
        else:
            where = f"within the first {high + 1} {noun}s" if low == 0 else f"within {noun}s {low} to {high}"
        return f"only {where}{self._suffix}"


def _ordinal(number: int) -> str:
    ending = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return {2: "second", 3: "third", 4: "fourth"}.get(number, f"{number}{ending}")


class ValuePattern:
    """Finds the most specific statement, such as "only signs", that holds for every differing pair."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._still_true = _float_traits(dtype) if is_sign_magnitude(dtype) else {}

    @property
    def settled(self) -> bool:
        """Returns True once every statement has been ruled out, so that more pairs change nothing."""
        return not self._still_true

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        """Takes in more differing pairs, as integer words."""
        self._still_true = {text: holds for text, holds in self._still_true.items() if holds(actual, expected).all()}

    def describe(self) -> str | None:
        return next(iter(self._still_true), None)


@cache
def _float_traits(dtype: torch.dtype) -> dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]]:
    """Returns each statement with its test of actual and expected words, the most specific first."""
    magnitude, unsigned_zero = (1 << (8 * dtype.itemsize - 1)) - 1, str(dtype).endswith("fnuz")
    # Past the largest finite magnitude comes infinity, in the types that have one, and then the NaNs.
    last_number = int(as_words(torch.tensor(torch.finfo(dtype).max, dtype=torch.float64).to(dtype)))
    last_number += "fn" not in str(dtype)

    def is_nan(words: np.ndarray) -> np.ndarray:
        return words == ~magnitude if unsigned_zero else (words & magnitude) > last_number

    def is_zero(words: np.ndarray) -> np.ndarray:
        return words == 0 if unsigned_zero else (words & magnitude) == 0

    return {
        "only signs of zero": lambda a, e: is_zero(a) & is_zero(e),
        "only NaN payloads": lambda a, e: is_nan(a) & is_nan(e),
        "actual is NaN wherever they differ": lambda a, e: is_nan(a),
        "actual is zero wherever they differ": lambda a, e: is_zero(a),
        "only signs": lambda a, e: ((a ^ e) & magnitude) == 0,
        "never more than 1 ULP": lambda a, e: ((a - e == 1) | (e - a == 1)) & ((a ^ e) >= 0) & ~is_nan(e),
    }
