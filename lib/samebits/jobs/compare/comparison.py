"""Sets receipts side by side, comparing only what is expected to be equal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from samebits.core.errors import some_of
from samebits.core.files.documents import validated
from samebits.core.verdict import Outcome, Result, Status
from samebits.jobs.compare.arithmetic import compare_arithmetic
from samebits.jobs.compare.findings import GROUP, Finding, by_value, disagreements, lines_of
from samebits.jobs.compare.outputs import compare_outputs
from samebits.jobs.compare.receipts import Machine, Receipt, StoredCheck
from samebits.jobs.compare.stacks import stack_changes


def compare(result: Result, documents: Mapping[str, Any], *, digests_only: bool = False) -> None:
    """Adds an outcome for each result that two or more of the runs share, and the sections on runs and stacks.

    `documents` are receipts by the names of their runs. With `digests_only`, only differing digests and
    arithmetic become outcomes.
    """
    receipts = {name: validated(Receipt, document, name) for name, document in documents.items()}
    outvoted: set[str] = set()
    departures: dict[str, list[tuple[str, str]]] = {name: [] for name in receipts}
    of_kernels = [*compare_arithmetic(receipts), *compare_outputs(receipts)]
    for finding, of_status in [*((one, False) for one in of_kernels), *_compare_checks(receipts)]:
        if not digests_only or (finding.splits and not of_status):
            result.outcomes.append(finding.outcome)
        for (_, most), *others in finding.splits:
            minority = {name: value for value, names in others for name in names}
            outvoted.update(minority if len(most) > len(minority) else [])
            for name, value in minority.items():
                departures[name].append((finding.outcome.name, value))

    groups = list(dict.fromkeys(tuple(found) for found in sorted(departures.values(), key=len)))
    result.facts["runs"] = [
        {
            "name": name, "verdict": receipt.verdict, "group": groups.index(tuple(departures[name])) + 1,
            "odd": name in outvoted, "machine": _device_name(receipt.machine), "results_digest": receipt.results_digest,
        }
        for name, receipt in receipts.items()
    ]  # fmt: skip
    result.facts["stack_changes"] = stack_changes(receipts)


def _compare_checks(receipts: Mapping[str, Receipt]) -> Iterator[tuple[Finding, bool]]:
    """Yields a finding for each check that several runs ran, and whether its status differs."""
    by_check: dict[str, dict[str, StoredCheck]] = defaultdict(dict)
    for name, receipt in receipts.items():
        for title, check in receipt.ran.items():
            by_check[title][name] = check
    # Only a frozen digest is the same everywhere. Any other is expected again only on the same stack.
    stacks = {name: repr(sorted((receipt.stack | {"system": ""}).items())) for name, receipt in receipts.items()}
    fixtures = {name: receipt.source.get("fixtures", "") for name, receipt in receipts.items()}
    for title, checks in by_check.items():
        if len(checks) < 2:
            continue
        statuses = by_value({name: check.status for name, check in checks.items()})
        facts = {name: check.facts for name, check in checks.items() if check.facts.get("digest")}
        digests = {name: f"digest {str(own['digest'])[:16]}" for name, own in facts.items()}
        kinds = {name: (fixtures if "frozen" in own else stacks)[name] for name, own in facts.items()}
        splits = [statuses] * (len(statuses) > 1) + disagreements(digests, kinds)
        outcome = Outcome(GROUP, title, Status.FAIL if splits else Status.PASS, "\n".join(lines_of(splits)))
        yield Finding(outcome, splits), len(statuses) > 1


def gaps_between(receipts: Mapping[str, Receipt]) -> list[str]:
    """Returns what was not compared: the gaps of each run, and the checks of any run that it did not run."""
    gaps, expected = [], {title for receipt in receipts.values() for title in receipt.by_title}
    if not any(all(title in receipt.ran for receipt in receipts.values()) for title in expected):
        gaps.append("the runs have no check in common")
    for name, receipt in receipts.items():
        if not receipt.ended:
            gaps.append(f"{name} never ended")
        elif receipt.gaps:
            gaps.append(f"{name} did not cover its scope: {some_of(receipt.gaps)}")
        if lacking := sorted(expected - receipt.ran.keys()):
            gaps.append(f"{name} did not run {some_of(lacking)}")
    return gaps


def _device_name(machine: Machine) -> str:
    gpu = machine.card or {}
    return " ".join(str(gpu[key]) for key in ("name", "uuid") if key in gpu) or machine.processor or ""
