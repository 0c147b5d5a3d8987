"""What a check learns besides its verdict. It becomes the facts of its outcome."""

from __future__ import annotations

import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_REFUSALS_KEPT = 8
_CASES_NAMED = 5


def summary_of(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:2000]


@dataclass
class Findings:
    case: str = ""  # the one now running
    counts: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, list[str]] = field(default_factory=dict)  # the cases in which the subject raised each error
    margin: dict[str, Any] = field(default_factory=dict)  # of the case that came nearest to a formula's limits
    conventions: dict[str, list[str]] = field(default_factory=dict)  # for each question, those that fit every case
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # of each case's inputs and outputs
    obstacle: str | None = None  # why the check cannot pass, although it went on looking for faults

    def refused(self, error: BaseException) -> None:
        self.counts["refused"] += 1
        if (summary := summary_of(error).partition("\n")[0][:200]) in self.refusals or len(
            self.refusals
        ) < _REFUSALS_KEPT:
            cases = self.refusals.setdefault(summary, [])
            cases += [self.case] * (self.case not in cases[-1:])

    def observed(self, question: str, fitting: list[str], otherwise: str) -> None:
        """Keeps the conventions that have fitted every case, or else `otherwise`. Unlike OneOf, it demands none."""
        so_far = self.conventions.get(question, fitting)
        self.conventions[question] = [name for name in so_far if name in fitting] or [otherwise]

    def as_facts(self) -> dict[str, Any]:
        refusals = [
            {"error": error, "count": len(cases), "cases": cases[:_CASES_NAMED]}
            for error, cases in self.refusals.items()
        ]
        details = {"refusals": refusals, "margin": self.margin, "conventions": dict(self.conventions)}
        return dict(+self.counts) | {key: value for key, value in details.items() if value}
