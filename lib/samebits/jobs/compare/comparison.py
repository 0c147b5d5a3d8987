"""Sets receipts side by side, comparing only what is expected to be equal."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from samebits.core.errors import InputError, some_of
from samebits.core.files.documents import parse, read_document, validated
from samebits.core.verdict import Outcome, Result, Status

Receipt = dict[str, Any]
GROUP = "comparison"


@dataclass(frozen=True)
class _Check:
    group: str
    name: str
    status: Literal["pass", "fail", "known-failure", "not-run"]


@dataclass(frozen=True)
class _Required:
    schema: Literal["samebits.receipt/1"]
    verdict: Literal["pass", "fail", "incomplete"]
    command: str
    scope: str
    ended: bool
    checks: tuple[_Check, ...]


def read_receipt(run: Path) -> Receipt:
    path = run / "receipt.json" if run.is_dir() else run
    receipt = parse(dict[str, Any], read_document(path), path)
    try:
        validated(_Required, receipt, "it")
        _stack(receipt), [check.get("facts", {}).get("digest") for check in receipt["checks"]]
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{path} is not a receipt that this samebits knows: {error}") from error
    return receipt


def _stack(receipt: Receipt) -> dict[str, str]:
    """What could make two runs differ. A card's serial number could not."""
    machine = receipt.get("machine") or {}
    card = machine.get("card") or {}
    facts = {"card": card.get("name"), "driver": card.get("driver"), "samebits": receipt.get("samebits")}
    facts |= {key: machine.get(key) for key in ("cuda", "processor", "vector_instructions", "system", "python")}
    facts |= {"threads": (receipt.get("workers") or {}).get("threads_each"), "seed": receipt.get("seed")}
    facts |= machine.get("libraries") or {}
    facts |= {f"{part} of samebits": digest[:12] for part, digest in (receipt.get("source") or {}).items()}
    facts |= {f"source of {name}": str(one.get("source"))[:12] for name, one in (receipt.get("subjects") or {}).items()}
    return {name: str(value) for name, value in facts.items() if value is not None}


def compare(result: Result, receipts: Mapping[str, Receipt], *, digests_only: bool = False) -> None:
    """Adds an outcome for each check that two or more of the runs share, and the sections on runs and stacks."""
    stacks = {name: _stack(receipt) for name, receipt in receipts.items()}
    # Only a frozen digest is the same everywhere. Any other is expected again only on the same stack.
    alike = {
        name: json.dumps({k: v for k, v in stack.items() if k != "system"}, sort_keys=True)
        for name, stack in stacks.items()
    }
    by_check: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, receipt in receipts.items():
        for check in receipt["checks"]:
            if check["status"] != Status.NOT_RUN:
                by_check[f"{check['group']}: {check['name']}"][name] = check

    outvoted: Counter[str] = Counter()
    departures: dict[str, list[tuple[str, str]]] = {name: [] for name in receipts}
    for title, checks in by_check.items():
        classes: dict[str, dict[str, str]] = defaultdict(dict)
        for name, check in checks.items():
            classes["status"][name] = check["status"]
            if digest := (facts := check.get("facts", {})).get("digest"):
                classes[stacks[name].get("fixtures of samebits", "") if "frozen" in facts else alike[name]][name] = (
                    f"digest {str(digest)[:16]}"
                )
        splits = {kind: _by_value(values) for kind, values in classes.items() if len(set(values.values())) > 1}
        for most, *others in splits.values():
            for value, names in others:
                outvoted.update(names if len(most[1]) > sum(len(group) for _, group in others) else [])
                for name in names:
                    departures[name].append((title, value))
        shown = [split for kind, split in splits.items() if not (digests_only and "status" in splits)]
        if shown or (len(checks) > 1 and not digests_only):
            lines = [f"{value}: {some_of(names)}" for split in shown for value, names in split]
            result.outcomes.append(Outcome(GROUP, title, Status.FAIL if shown else Status.PASS, "\n".join(lines)))

    groups = list(dict.fromkeys(tuple(found) for found in sorted(departures.values(), key=len)))
    result.facts["runs"] = [
        {
            "name": name, "verdict": receipt["verdict"], "group": groups.index(tuple(departures[name])) + 1,
            "odd": name in outvoted, "machine": _machine(receipt), "results_digest": receipt.get("results_digest"),
        }
        for name, receipt in receipts.items()
    ]  # fmt: skip
    result.facts["stack_changes"] = _changes(stacks)


def gaps_between(receipts: Mapping[str, Receipt]) -> list[str]:
    """A check that one run has and another of the same scope and suites lacks was not compared."""
    gaps = [f"{name} never ended" for name, receipt in receipts.items() if not receipt["ended"]]
    expected: dict[str, set[str]] = defaultdict(set)
    kinds = {name: json.dumps([one["scope"], _stack(one).get("suites of samebits")]) for name, one in receipts.items()}
    for name, receipt in receipts.items():
        expected[kinds[name]] |= {f"{check['group']}: {check['name']}" for check in receipt["checks"]}
    for name, receipt in receipts.items():
        ran = {f"{check['group']}: {check['name']}" for check in receipt["checks"] if check["status"] != Status.NOT_RUN}
        if lacking := sorted(expected[kinds[name]] - ran):
            gaps.append(f"{name} did not run {some_of(lacking)}")
    return gaps


def _by_value(values: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    """The most common first."""
    return [
        (value, [name for name in values if values[name] == value])
        for value, _ in Counter(values.values()).most_common()
    ]


def _changes(stacks: Mapping[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    changes = {}
    for key in dict.fromkeys(key for stack in stacks.values() for key in stack):
        values = _by_value({name: stack.get(key, "none") for name, stack in stacks.items()})
        if len(values) > 1:
            changes[key] = {some_of(names): value for value, names in values}
    return changes


def _machine(receipt: Receipt) -> str:
    machine = receipt.get("machine") or {}
    card = machine.get("card") or {}
    return " ".join(str(card[key]) for key in ("name", "uuid") if key in card) or str(machine.get("processor", ""))
