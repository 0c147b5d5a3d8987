"""A mismatch, and how it is put into words."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from samebits.core.bits.elements import Element, dtype_name


@dataclass(frozen=True)
class Sample:
    index: tuple[int, ...]
    actual: Element
    expected: Element

    def __str__(self) -> str:
        ulps = self.actual.ulps_from(self.expected)
        unit = " ULP" if self.actual.dtype.is_floating_point else ""
        distance = "" if ulps is None else f", {ulps:,}{unit} apart"
        return f"{list(self.index)}: actual {self.actual}, expected {self.expected}{distance}"


@dataclass(frozen=True)
class Difference:
    """Two tensors of one dtype and shape whose bits differ."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    count: int
    samples: tuple[Sample, ...]  # the first few, in row-major order
    patterns: tuple[str, ...]

    def __str__(self) -> str:
        total = math.prod(self.shape)
        lines = [f"{self.count:,} of {total:,} elements differ in {dtype_name(self.dtype)} {list(self.shape)}"]
        if self.patterns:
            lines.append(f"pattern: {'; '.join(self.patterns)}")
        lines += [str(sample) for sample in self.samples]
        if self.count > len(self.samples):
            lines.append(f"and {self.count - len(self.samples):,} more")
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Incomparable:
    """Two tensors that differ before any element is read."""

    what: str
    actual: object
    expected: object

    def __str__(self) -> str:
        return f"{self.what} differs: actual {self.actual}, expected {self.expected}"
