"""The outcome of comparing one result across runs, with who sided with whom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from samebits.core.errors import some_of
from samebits.core.verdict import Outcome

GROUP = "comparison"
Split = list[tuple[str, list[str]]]  # each value with the runs that have it, the most common first


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    splits: list[Split] = field(default_factory=list)  # one for each set of runs that should agree, and does not


def by_value(values: Mapping[str, str]) -> Split:
    """Returns each value with the runs that have it, from each run's value."""
    runs = defaultdict(list)
    for name, value in values.items():
        runs[value].append(name)
    return sorted(runs.items(), key=lambda item: -len(item[1]))


def disagreements(values: Mapping[str, str], kinds: Mapping[str, str]) -> list[Split]:
    """Returns a split for each kind of run whose runs have more than one value."""
    peers = (names for _, names in by_value({name: kinds[name] for name in values}))
    return [split for names in peers if len(split := by_value({name: values[name] for name in names})) > 1]


def lines_of(splits: list[Split]) -> list[str]:
    return [f"{value}: {some_of(names)}" for split in splits for value, names in split]
