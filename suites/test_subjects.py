"""Correct code passes every check: samebits' own paths, torch's kernels, and code that a naive check would accuse."""

import pytest

from samebits.adapters import torch as adapters
from samebits.core.verdict import OUTSIDE_SCOPE
from samebits.jobs.suites.shipped import sound_subjects

CASES = [
    pytest.param(
        judge, check, id=f"{device}-{topic}-{judge.assignment.name}-{check.name}",
        marks=[marker, pytest.mark.spread(topic, judge.assignment.name)],
    )
    for device, marker in (("cpu", pytest.mark.cpu), ("cuda", pytest.mark.gpu))
    for topic, judge in sound_subjects(device)
    for check in judge.checks
]  # fmt: skip


@pytest.mark.parametrize(("judge", "check"), CASES)
def test_passes(judge, check, passes):
    name, device = judge.assignment.name, judge.assignment.device
    if judge.assignment.file == "torch" and (reason := getattr(adapters, name).why_outside_scope(device)):
        pytest.skip(f"{OUTSIDE_SCOPE}torch's {name}: {reason}")
    passes(judge, check)
