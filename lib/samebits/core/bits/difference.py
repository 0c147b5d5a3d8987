"""A mismatch, and how it is put into words."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from samebits.core.bits.elements import Element, dtype_name
from samebits.core.bits.picture import Picture


@dataclass(frozen=True)
class Sample:
    """One differing element: its index, and its value on each side."""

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
    picture: Picture = field(repr=False)
    name: str = ""  # of the tensors, for the message

    def __str__(self) -> str:
        total = math.prod(self.shape)
        lines = [f"{self.count:,} of {total:,} elements differ in {dtype_name(self.dtype)} {list(self.shape)}"]
        if self.patterns:
            lines.append(f"pattern: {'; '.join(self.patterns)}")
        lines += [str(sample) for sample in self.samples]
        if self.count > len(self.samples):
            lines.append(f"and {self.count - len(self.samples):,} more")
        return f"{self.name}: " * bool(self.name) + "\n  ".join(lines)


@dataclass(frozen=True)
class Incomparable:
    """Two tensors whose dtype, shape or quantization parameters differ, so that no element was compared."""

    what: str
    actual: object
    expected: object
    name: str = ""

    def __str__(self) -> str:
        return (
            f"{self.name}: " * bool(self.name) + f"{self.what} differs: actual {self.actual}, expected {self.expected}"
        )


Mismatch = Difference | Incomparable


class DifferentBits(AssertionError):
    """The failure of a comparison. Its arguments are the lines of its message.

    A Difference among them stays an object, so that the report can draw its picture.
    """

    def __str__(self) -> str:
        return "\n".join(map(str, filter(None, self.args)))


def picture_facts(*evidence: object) -> dict[str, Any]:
    """Returns an outcome's `picture` fact, from the first Difference among `evidence`, or no fact."""
    return next(({"picture": asdict(item.picture)} for item in evidence if isinstance(item, Difference)), {})
