"""What differs between runs besides their results: the device, the driver, the libraries and the source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from samebits.core.errors import some_of
from samebits.jobs.compare.findings import by_value
from samebits.jobs.compare.receipts import Receipt

Changes = dict[str, dict[str, str]]  # by what changed, then by the runs that have each value


def stack_changes(receipts: Mapping[str, Receipt]) -> Changes:
    # Only of the libraries that every run loaded: those that torch.compile builds get new names each time.
    owners = Counter(owner for receipt in receipts.values() for owner in receipt.extensions)
    loaded = [owner for owner, count in owners.items() if count == len(receipts)]
    stacks = {
        name: receipt.stack | {f"build of {owner}": receipt.extensions[owner][:12] for owner in loaded}
        for name, receipt in receipts.items()
    }
    changes = {}
    for key in dict.fromkeys(key for stack in stacks.values() for key in stack):
        values = by_value({name: stack.get(key, "none") for name, stack in stacks.items()})
        if len(values) > 1:
            changes[key] = {some_of(names): value for value, names in values}
    return changes


def describe_changes(changes: Changes) -> list[str]:
    return [
        f"{what} differs: " + "; ".join(f"{value} in {names}" for names, value in values.items())
        for what, values in changes.items()
    ]
