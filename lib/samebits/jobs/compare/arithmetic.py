"""Did the upgrade change where a kernel rounds? Holds the arithmetic that the runs measured against each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from samebits.core.verdict import Outcome, Status
from samebits.jobs.compare.findings import GROUP, Finding, Split, by_value, disagreements, lines_of
from samebits.jobs.compare.receipts import Receipt


def compare_arithmetic(receipts: Mapping[str, Receipt]) -> Iterator[Finding]:
    """Yields one finding for each kernel whose arithmetic several runs measured."""
    # Another seed or a filter gives other cases, from which another convention may be the first to fit.
    kinds = {name: repr((receipt.machine.device, receipt.seed, receipt.gaps)) for name, receipt in receipts.items()}
    for kernel in dict.fromkeys(kernel for receipt in receipts.values() for kernel in receipt.arithmetic):
        measured = {name: one.arithmetic[kernel] for name, one in receipts.items() if kernel in one.arithmetic}
        if len(measured) > 1:
            yield _compare_kernel(kernel, measured, kinds)


def _compare_kernel(kernel: str, measured: Mapping[str, Mapping[str, str]], kinds: Mapping[str, str]) -> Finding:
    changes: list[Split] = []
    differences: list[Split] = []
    for question in dict.fromkeys(question for answers in measured.values() for question in answers):
        found = {name: f"{question} is {own[question]!r}" for name, own in measured.items() if question in own}
        changes += disagreements(found, kinds)
        differences += [split for split in [by_value(found)] if len(split) > 1]
    if changes:
        status, lines = Status.FAIL, ["its arithmetic changed", *lines_of(changes)]
    elif differences:
        headline = "its arithmetic differs between unlike devices, seeds or filters, as it may"
        status, lines = Status.PASS, [headline, *lines_of(differences)]
    else:
        status, lines = Status.PASS, []
    return Finding(Outcome(GROUP, f"{kernel}: same arithmetic", status, "\n".join(lines)), changes)
