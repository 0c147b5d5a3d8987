"""Adds up the differences of two tensors that arrive piece by piece."""

from __future__ import annotations

import numpy as np
import torch

from samebits.core.bits.difference import Difference, Sample
from samebits.core.bits.elements import Element
from samebits.core.bits.patterns import AxisPattern, ValuePattern
from samebits.core.bits.picture import Sketch
from samebits.core.bits.scan import differing_spans

_SAMPLES = 5
_WORDS_AT_ONCE = 1 << 20


class Tally:
    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self._dtype, self._shape = dtype, shape
        self._words_each = max(1, dtype.itemsize // 8)
        self._count = 0
        self._samples: list[Sample] = []
        self._axes: list[AxisPattern] = []

    def add(self, start: int, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Takes in the next flat, contiguous words of both tensors. `start` is the position of the first."""
        size = actual.element_size()
        for low, high in differing_spans(actual, expected):
            for at in range(low // size, high // size, _WORDS_AT_ONCE):
                part = slice(at, min(at + _WORDS_AT_ONCE, high // size))
                self._examine(
                    (start + at) // self._words_each, actual[part].cpu().numpy(), expected[part].cpu().numpy()
                )

    def _examine(self, start: int, actual: np.ndarray, expected: np.ndarray) -> None:
        unequal = actual != expected
        found = np.flatnonzero(unequal if self._words_each == 1 else unequal.reshape(-1, self._words_each).any(axis=1))
        if not len(found):
            return
        if not self._count:
            self._axes = [AxisPattern(self._shape, axis) for axis in range(len(self._shape))]
            self._sketch = Sketch(self._shape)
            self._values = ValuePattern(self._dtype)
        self._count += len(found)
        for at in found[: _SAMPLES - len(self._samples)].tolist():
            index = tuple(map(int, np.unravel_index(start + at, self._shape)))
            self._samples.append(Sample(index, self._element(actual, at), self._element(expected, at)))
        if not self._values.settled:
            self._values.add(actual[found], expected[found])
        found += start
        self._sketch.add(found)
        for axis in self._axes:
            axis.add(found)

    def _element(self, words: np.ndarray, at: int) -> Element:
        raw = words[at * self._words_each : (at + 1) * self._words_each].tobytes()
        return Element(self._dtype, int.from_bytes(raw, "little"))

    def difference(self) -> Difference | None:
        if not self._count:
            return None
        # A lone element's index says all there is to say about its place.
        places = [axis.describe(self._count) for axis in self._axes] if self._count > 1 else []
        patterns = tuple(filter(None, [*places, self._values.describe()]))
        return Difference(self._dtype, self._shape, self._count, tuple(self._samples), patterns, self._sketch.picture())
