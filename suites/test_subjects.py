"""Correct code passes every check: samebits' own paths, torch's kernels, and code that a naive check would accuse."""

import runpy

import pytest

from samebits import Subject, paths
from samebits.checks.judge import Job, Judge
from samebits.verdict import Status


def cases():
    for file in sorted((paths.FIXTURES / "subjects").glob("*.py")):
        subjects = {name: value for name, value in runpy.run_path(str(file)).items() if isinstance(value, Subject)}
        for name, subject in subjects.items():
            for device, marker in (("cpu", pytest.mark.cpu), ("cuda", pytest.mark.gpu)):
                judge = Judge(subject, Job(name, str(file), device))
                for check in judge.checks:
                    yield pytest.param(
                        judge,
                        check,
                        marks=[marker, pytest.mark.spread(file.stem, name)],
                        id=f"{device}-{file.stem}-{name}-{check.name}",
                    )


@pytest.mark.parametrize(("judge", "check"), list(cases()))
def test_passes(judge, check, record):
    outcome = judge.outcome_of(check)
    record(**outcome.facts)
    if outcome.status is Status.KNOWN_FAILURE:
        pytest.xfail(outcome.message)
    if outcome.status is Status.NOT_RUN:
        pytest.skip(outcome.message)
    if outcome.status is not Status.PASS:
        pytest.fail(str(outcome), pytrace=False)
