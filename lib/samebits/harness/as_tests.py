"""Turns a subject into tests for the user's own pytest run."""

from __future__ import annotations

from collections.abc import Callable

import pytest

from samebits.core.machine.devices import choose_device
from samebits.core.verdict import Outcome, Status
from samebits.harness.check import require_subject, where_defined
from samebits.harness.judge import Assignment, Judge
from samebits.harness.subject import Subject


def tests_for(subject: Subject, device: str | None = None, *, seed: int = 0) -> Callable[..., None]:
    """Returns a test with one case for each check, marked `cpu` or `gpu`: `test_norm = samebits.tests_for(norm)`."""
    require_subject(subject)
    choice, (file, name) = choose_device(device), where_defined(subject)
    judge = Judge(subject, Assignment(name, file, choice.device or "cuda", seed))
    checks = {check.name: check for check in judge.checks if choice.device}
    problems = {outcome.name: outcome for outcome in judge.misplaced_known_failures()}
    if choice.gap:
        problems["device"] = Outcome(name, "device", Status.NOT_RUN, choice.gap)
    statuses: dict[str, Status] = {}

    @pytest.mark.parametrize("check", [*problems, *checks])
    def test(check: str) -> None:
        __tracebackhide__ = True
        outcome = problems.get(check) or judge.outcome_of(checks[check])
        statuses[check] = outcome.status
        if outcome.status is Status.KNOWN_FAILURE:
            if statuses.keys() == checks.keys() and Status.PASS not in statuses.values():
                pytest.fail(f"no check of {name} passed", pytrace=False)
            pytest.xfail(outcome.message.partition("\n")[0])
        if "follows" in outcome.facts:  # the test that met the cause has failed in this very run
            pytest.skip(outcome.message)
        # pytest shows a skip as green, so a check that could not be made fails.
        if outcome.status is not Status.PASS:
            pytest.fail(str(outcome), pytrace=False)

    return (pytest.mark.cpu if choice.device == "cpu" else pytest.mark.gpu)(test)


tests_for.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it by its name
