"""The groups into which verify's checks fall, in the order of the report."""

from __future__ import annotations

from samebits.core.verdict import Outcome, Status

GROUPS = HASHES, STRUCTURE, AGAINST = "hashes", "structure", "against the source"


def outcome_of(group: str, name: str, problem: str | None, doubt: str | None = None) -> Outcome:
    """Returns a failure if there is a problem, else `not-run` if there is a doubt, else a pass."""
    status = Status.FAIL if problem else Status.NOT_RUN if doubt else Status.PASS
    return Outcome(group, name, status, problem or doubt or "")
