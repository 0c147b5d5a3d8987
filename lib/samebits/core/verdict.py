"""The one result type that every judging command returns."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from samebits.core.text import one_line, printable

OUTSIDE_SCOPE = "outside the scope: "  # begins the reason of a skip that leaves no gap
REFUSED = "refused: "  # and of one that stands for bad input


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCOMPLETE = "incomplete"

    @property
    def exit_code(self) -> int:
        return {Verdict.PASS: 0, Verdict.FAIL: 1, Verdict.INCOMPLETE: 3}[self]


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    KNOWN_FAILURE = "known-failure"
    NOT_RUN = "not-run"


@dataclass
class Outcome:
    """How one check ended. `group` is the suite, subject or file that it belongs to."""

    group: str
    name: str
    status: Status
    message: str = ""
    rerun: str = ""
    seconds: float = 0.0
    facts: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.status = Status(self.status)

    def __str__(self) -> str:
        lines = [one_line(f"{self.status.upper()} {self.group}: {self.name}"), *printable(self.message).splitlines()]
        if self.rerun:
            lines.append(one_line(f"rerun: {self.rerun}"))
        return "\n  ".join(lines)


def verdict_of(outcomes: Iterable[Outcome], *, whole_scope_ran: bool = True) -> Verdict:
    statuses = {outcome.status for outcome in outcomes}
    if Status.FAIL in statuses:
        return Verdict.FAIL
    if Status.PASS not in statuses or Status.NOT_RUN in statuses or not whole_scope_ran:
        return Verdict.INCOMPLETE
    return Verdict.PASS


@dataclass(repr=False)
class Result:
    """A verdict with its evidence. It is true only for `pass`, so `assert result` is safe."""

    command: str
    scope: str
    outcomes: list[Outcome] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # why part of the scope did not run
    facts: dict[str, Any] = field(default_factory=dict)  # further sections of the receipt
    notes: list[str] = field(default_factory=list)  # what ran, for the reader

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.outcomes, whole_scope_ran=not self.gaps)

    @property
    def checks(self) -> dict[str, Outcome]:
        """Returns the outcomes of one subject, by check."""
        return {outcome.name: outcome for outcome in self.outcomes}

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status is Status.FAIL]

    @property
    def notable(self) -> list[Outcome]:
        """Returns the outcomes to print, failures first. Checks that one cause stopped are a line of its outcome."""
        followers = defaultdict(list)
        for outcome in self.outcomes:
            followers[outcome.group, outcome.facts.get("follows")].append(outcome.name)
        shown = [one for one in self.outcomes if one.status is not Status.PASS and "follows" not in one.facts]
        return [
            replace(one, message=f"{one.message}\nthe same cause stopped {', '.join(stopped)}")
            if (stopped := followers.get((one.group, one.name)))
            else one
            for one in sorted(shown, key=lambda one: one.status is not Status.FAIL)
        ]

    @property
    def headline(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        labels = {Status.FAIL: "failed", Status.KNOWN_FAILURE: "known to fail", Status.NOT_RUN: "not run"}
        tally = [f"{counts[Status.PASS]} check{'s' * (counts[Status.PASS] != 1)} passed"]
        tally += [f"{counts[status]} {label}" for status, label in labels.items() if counts[status]]
        return f"{self.verdict}: {', '.join(tally)} (scope: {self.scope})"

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS

    def __repr__(self) -> str:
        lines = [*self.notes, *(f"INCOMPLETE {gap}" for gap in self.gaps), self.headline]
        return "\n".join([*map(str, self.notable), *map(one_line, lines)])
