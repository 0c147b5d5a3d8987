"""Turns a subject into tests for the user's own pytest run."""

from __future__ import annotations

from collections.abc import Callable

import pytest

from samebits.core.machine.devices import choose_device
from samebits.core.verdict import Outcome, Status
from samebits.harness.judge import Job, Judge, where_defined
from samebits.harness.subject import Subject


def tests_for(subject: Subject, device: str | None = None, *, seed: int = 0) -> Callable[..., None]:
    """`test_norm = samebits.tests_for(norm)` gives one test for each check, marked `cpu` or `gpu`."""
    if not isinstance(subject, Subject):
        raise TypeError(f"expected a samebits.Subject, not {type(subject).__name__}")
    choice, (file, name) = choose_device(device), where_defined(subject)
    judge = Judge(subject, Job(name, file, choice.device or "cuda", seed))
    checks = {check.name: check for check in judge.checks}
    problems = {outcome.name: outcome for outcome in judge.misplaced_known_failures()}
    if choice.gap and choice.device:  # a card that torch cannot use must not turn into a quiet pass on the CPU
        problems["device"] = Outcome(name, "device", Status.NOT_RUN, choice.gap)

    @pytest.mark.parametrize("check", [*problems, *checks])
    def test(check: str) -> None:
        __tracebackhide__ = True
        if choice.device is None:
            pytest.skip(str(choice.gap))
        outcome = problems.get(check) or judge.outcome_of(checks[check])
        if outcome.status is Status.KNOWN_FAILURE:
            pytest.xfail(outcome.message.partition("\n")[0])
        # pytest shows a skip as green, so a check that could not be made fails.
        if outcome.status is not Status.PASS:
            pytest.fail(str(outcome), pytrace=False)

    return (pytest.mark.cpu if choice.device == "cpu" else pytest.mark.gpu)(test)


tests_for.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it by its name
