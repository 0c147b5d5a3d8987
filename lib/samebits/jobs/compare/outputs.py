"""Did the upgrade change my bytes? Holds the outputs that `samebits check` recorded against each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from samebits.core.errors import some_of
from samebits.core.verdict import Outcome, Status
from samebits.jobs.compare.findings import GROUP, Finding, by_value, disagreements, lines_of
from samebits.jobs.compare.receipts import CaseDigests, Receipt
from samebits.jobs.compare.stacks import describe_changes, stack_changes

_NOTHING_CHANGED = "nothing that the receipts record has changed: look at environment variables, and at files it reads"


def compare_outputs(receipts: Mapping[str, Receipt]) -> Iterator[Finding]:
    """Yields one finding for each subject of any of the runs."""
    for subject in dict.fromkeys(subject for receipt in receipts.values() for subject in receipt.subjects):
        yield _compare_subject(subject, receipts)


def _compare_subject(subject: str, receipts: Mapping[str, Receipt]) -> Finding:
    def outcome(status: Status, *lines: str) -> Outcome:
        return Outcome(GROUP, f"{subject}: same outputs", status, "\n".join(lines))

    # The seed counts as an input, since it also draws the weights that a subject builds.
    by_input: dict[tuple[str, str, int | None], dict[str, str]] = defaultdict(dict)
    for name, receipt in receipts.items():
        for case, digests in _cases(receipt, subject).items():
            by_input[case, digests.inputs, receipt.seed][name] = digests.outputs
    shared = [(key[0], outputs) for key, outputs in by_input.items() if len(outputs) > 1]
    devices = {name: receipt.machine.device for name, receipt in receipts.items()}

    if changed := [(case, splits) for case, outputs in shared if (splits := disagreements(outputs, devices))]:
        case, splits = changed[0]
        differing = {name: receipts[name] for split in splits for _, names in split for name in names}
        others = {f"source of {other}" for one in differing.values() for other in one.subjects if other != subject}
        changes = {what: values for what, values in stack_changes(differing).items() if what not in others}
        headline = f"equal inputs gave other outputs in {len(changed)} of {len(shared)} cases, first in {case}"
        shown = lines_of([[(f"digest {value[:16]}", names) for value, names in split] for split in splits])
        return Finding(outcome(Status.FAIL, headline, *shown, *describe_changes(changes) or [_NOTHING_CHANGED]), splits)

    common = [(case, outputs) for case, outputs in shared if len(outputs) == len(receipts)]
    if not common:
        return Finding(outcome(Status.NOT_RUN, f"its outputs could not be compared: {_why_not(subject, receipts)}"))
    total = len({case for case, _, _ in by_input})
    lines = [f"only {len(common)} of its {total} cases had equal inputs in every run"] * (len(common) < total)
    unlike = [(case, outputs) for case, outputs in common if len(set(outputs.values())) > 1]
    if unlike:
        lines += [f"its outputs differ between unlike devices, as they may, first in {unlike[0][0]}"]
        lines += lines_of([by_value(devices)])
    if alone := sorted({names[0] for _, outputs in unlike for _, names in by_value(outputs) if len(names) == 1}):
        lines += [
            f"no other run confirms the outputs of {some_of(alone)}: compare with a run on the same kind of device"
        ]
    return Finding(outcome(Status.NOT_RUN if alone else Status.PASS, *lines))


def _cases(receipt: Receipt, subject: str) -> dict[str, CaseDigests]:
    return (receipt.subjects[subject].cases or {}) if subject in receipt.subjects else {}


def _why_not(subject: str, receipts: Mapping[str, Receipt]) -> str:
    for name, receipt in receipts.items():
        if (record := receipt.subjects.get(subject)) is None:
            return f"{name} does not have this subject"
        if record.no_digests:
            return f"{name} has no digests of them: {record.no_digests}"
        if record.cases is None:
            return f"{name} has no digests of them, which the first release did not record: run `samebits check` again"
        if not record.cases:
            return f"in {name}, no case gave an output"
    if len({receipt.seed for receipt in receipts.values()}) > 1:
        return "the runs have different seeds: give them the same --seed"
    return "no case has the same inputs in every run"
