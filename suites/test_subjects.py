"""Correct code passes every check: samebits' own paths, torch's kernels, and code that a naive check would accuse."""

import pytest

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
    passes(judge, check)
