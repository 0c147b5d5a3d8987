"""The only writer of the frozen digests."""

from __future__ import annotations

from samebits.core.errors import InputError
from samebits.core.verdict import Result
from samebits.jobs.suites.frozen import read_frozen, write_frozen
from samebits.jobs.suites.run import PytestSession, suite_run


def freeze() -> tuple[dict[str, str], dict[str, str]]:
    """Rewrites the frozen digests from this machine's CPU. Returns them as they were, and as they are now."""
    result = Result("freeze", "cpu")
    with suite_run(result, timeout=600) as suites:
        suites.run(PytestSession(["-m", "cpu", "-k", "test_frozen_"], on_gpu=False))
    problems = [str(outcome) for outcome in result.outcomes if "frozen" not in outcome.facts] + result.gaps
    if problems or not result.outcomes:
        raise InputError("\n".join(["nothing was frozen, because not every result could be computed", *problems]))
    before, after = read_frozen(), {outcome.facts["frozen"]: outcome.facts["digest"] for outcome in result.outcomes}
    write_frozen(after)
    return before, after
