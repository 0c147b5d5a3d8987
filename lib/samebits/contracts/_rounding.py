"""Answers for kernels that may round once, at the end, or after each step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from samebits.contracts._options import one_of
from samebits.harness.answers import Answer, OneOf
from samebits.harness.answers.base import Objections
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case
from samebits.harness.values import Snapshot

ROUNDINGS = ("once", "stepwise")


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
