"""Answers for kernels that may round once, at the end, or after each step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from samebits.contracts._options import one_of
from samebits.core.bits.difference import Difference
from samebits.harness.answers import Answer, Between, Exact, OneOf
from samebits.harness.answers.base import Objections
from samebits.harness.answers.exact import rounded_once
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case
from samebits.harness.values import Snapshot

ROUNDINGS = ("once", "stepwise")
TINY = 2.0**-126  # float32's least normal number


@dataclass(frozen=True)
class Bounds:
    """For each element, two float64 values from one to the other of which a correct kernel's may lie."""

    one: torch.Tensor
    other: torch.Tensor

    @classmethod
    def near(cls, precise: torch.Tensor, hair: float, slack: torch.Tensor | float = 0.0) -> Bounds:
        """Returns the values within `hair` of these, relative to their size, and `slack` more."""
        error = precise.abs() * hair + slack
        return cls(precise - error, precise + error)

    def map(self, monotonic: Callable[[torch.Tensor], torch.Tensor]) -> Bounds:
        return Bounds(monotonic(self.one), monotonic(self.other))

    def joined(self, other: Bounds) -> Bounds:
        ends = torch.stack([self.one, self.other, other.one, other.other])
        return Bounds(ends.amin(dim=0), ends.amax(dim=0))

    def rounded(self, dtype: torch.dtype) -> Bounds:
        return self.map(lambda values: rounded_once(values, dtype).double())

    def answer(self, dtype: torch.dtype, explain: Callable[[tuple[int, ...]], str], *exact: torch.Tensor) -> Answer:
        """Returns the demand for these values rounded to `dtype`, and for any further outputs that are `exact`.

        `explain` describes an element's inputs. GPUs flush float32's subnormals, so those may be zero.
        """

        def line(difference: Difference, actual: torch.Tensor) -> str:
            return explain(difference.samples[0].index)

        low, high = self.one.minimum(self.other), self.one.maximum(self.other)
        low, high = low.masked_fill((low > 0) & (low < TINY), 0), high.masked_fill((high < 0) & (high > -TINY), 0)
        ours, theirs = (
            (end, *exact) if exact else end for end in (rounded_once(low, dtype), rounded_once(high, dtype))
        )
        return Between(ours, other=Exact(theirs), explain=line, any_zero_sign=True)


def allowed_roundings(rounding: str | None) -> tuple[str, ...]:
    """Returns the roundings that the user's option admits."""
    if rounding is None:
        return ROUNDINGS
    one_of("rounding", rounding, *ROUNDINGS)
    return (rounding,)


def by_rounding(allowed: tuple[str, ...], answer_for: Callable[[str], Answer]) -> Answer:
    """Returns the answer that admits any of these roundings, if the kernel keeps to one."""
    conventions = {rounding: _Deferred(cache(partial(answer_for, rounding))) for rounding in allowed}
    return OneOf("rounding", conventions, any_zero_sign=True, any_nan_payload=True)


@dataclass(frozen=True)
class _Deferred(Answer):
    """An answer that is worked out only if it is needed. Once a kernel's rounding is known, the other seldom is."""

    work_out: Callable[[], Answer]

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        return self.work_out().objections(actual, case, rig)
