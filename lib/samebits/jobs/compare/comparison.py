"""Sets receipts side by side, comparing only what is expected to be equal."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from samebits.core.errors import some_of
from samebits.core.files.documents import validated
from samebits.core.verdict import Outcome, Result, Status, Verdict

GROUP = "comparison"


@dataclass(frozen=True)
class Check:
    group: str
    name: str
    status: Status
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Machine:
    card: dict[str, Any] | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    cuda: str | None = None
    processor: str | None = None
    vector_instructions: str | None = None
    system: str | None = None
    python: str | None = None


@dataclass(frozen=True)
class Receipt:
    """The parts of a receipt that are compared."""

    schema: Literal["samebits.receipt/1"]
    verdict: Verdict
    command: str
    scope: str
    ended: bool
    checks: tuple[Check, ...]
    samebits: str | None = None
    results_digest: str | None = None
    seed: int | None = None
    machine: Machine = Machine()
    workers: dict[str, Any] = field(default_factory=dict)
    source: dict[str, str] = field(default_factory=dict)
    subjects: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def stack(self) -> dict[str, str]:
        """Returns what could make two runs differ. A GPU's serial number could not."""
        machine, gpu = self.machine, self.machine.card or {}
        facts = {"card": gpu.get("name"), "driver": gpu.get("driver"), "samebits": self.samebits}
        facts |= {key: value for key, value in vars(machine).items() if isinstance(value, str)}
        facts |= {"threads": self.workers.get("threads_each"), "seed": self.seed} | machine.libraries
        facts |= {f"{part} of samebits": digest[:12] for part, digest in self.source.items()}
        facts |= {f"source of {name}": str(one.get("source"))[:12] for name, one in self.subjects.items()}
        return {name: str(value) for name, value in facts.items() if value is not None}

    @property
    def ran(self) -> dict[str, Check]:
        """Returns the checks that ran, by title."""
        return {f"{check.group}: {check.name}": check for check in self.checks if check.status is not Status.NOT_RUN}


def compare(result: Result, documents: Mapping[str, Any], *, digests_only: bool = False) -> None:
    """Adds an outcome for each check that two or more of the runs share, and the sections on runs and stacks."""
    receipts = {name: validated(Receipt, document, name) for name, document in documents.items()}
    stacks = {name: receipt.stack for name, receipt in receipts.items()}
    # Only a frozen digest is the same everywhere. Any other is expected again only on the same stack.
    alike = {name: repr(sorted((stack | {"system": ""}).items())) for name, stack in stacks.items()}
    by_check: dict[str, dict[str, Check]] = defaultdict(dict)
    for name, receipt in receipts.items():
        for title, check in receipt.ran.items():
            by_check[title][name] = check

    outvoted: set[str] = set()
    departures: dict[str, list[tuple[str, str]]] = {name: [] for name in receipts}
    for title, checks in by_check.items():
        classes: dict[str, dict[str, str]] = defaultdict(dict)
        for name, check in checks.items():
            classes["status"][name] = check.status
            if digest := check.facts.get("digest"):
                peers = stacks[name].get("fixtures of samebits", "") if "frozen" in check.facts else alike[name]
                classes[peers][name] = f"digest {str(digest)[:16]}"
        splits = {kind: _by_value(values) for kind, values in classes.items() if len(set(values.values())) > 1}
        for most, *others in splits.values():
            for value, names in others:
                outvoted.update(names if len(most[1]) > sum(len(group) for _, group in others) else [])
                for name in names:
                    departures[name].append((title, value))
        shown = [] if digests_only and "status" in splits else list(splits.values())
        if shown or (len(checks) > 1 and not digests_only):
            lines = [f"{value}: {some_of(names)}" for split in shown for value, names in split]
            result.outcomes.append(Outcome(GROUP, title, Status.FAIL if shown else Status.PASS, "\n".join(lines)))

    groups = list(dict.fromkeys(tuple(found) for found in sorted(departures.values(), key=len)))
    result.facts["runs"] = [
        {
            "name": name, "verdict": receipt.verdict, "group": groups.index(tuple(departures[name])) + 1,
            "odd": name in outvoted, "machine": _device_name(receipt.machine), "results_digest": receipt.results_digest,
        }
        for name, receipt in receipts.items()
    ]  # fmt: skip
    result.facts["stack_changes"] = _changes(stacks)


def gaps_between(receipts: Mapping[str, Receipt]) -> list[str]:
    """Returns a gap for each run that never ended, or that lacks a check of another with its scope and suites."""
    gaps = [f"{name} never ended" for name, receipt in receipts.items() if not receipt.ended]
    for name, receipt in receipts.items():
        kind = receipt.scope, receipt.source.get("suites")
        peers = [one for one in receipts.values() if (one.scope, one.source.get("suites")) == kind]
        expected = {f"{check.group}: {check.name}" for peer in peers for check in peer.checks}
        if lacking := sorted(expected - receipt.ran.keys()):
            gaps.append(f"{name} did not run {some_of(lacking)}")
    return gaps


def _by_value(values: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    """Returns each value with the runs that have it, the most common first."""
    commonest = Counter(values.values()).most_common()
    return [(value, [name for name in values if values[name] == value]) for value, _ in commonest]


def _changes(stacks: Mapping[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    changes = {}
    for key in dict.fromkeys(key for stack in stacks.values() for key in stack):
        values = _by_value({name: stack.get(key, "none") for name, stack in stacks.items()})
        if len(values) > 1:
            changes[key] = {some_of(names): value for value, names in values}
    return changes


def _device_name(machine: Machine) -> str:
    gpu = machine.card or {}
    return " ".join(str(gpu[key]) for key in ("name", "uuid") if key in gpu) or machine.processor or ""
