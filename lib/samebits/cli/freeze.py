"""`samebits freeze`: the only writer of the frozen digests."""

from __future__ import annotations

import tempfile
from pathlib import Path

from samebits.cli.terminal import refusing_bad_input, say
from samebits.core.errors import InputError
from samebits.core.verdict import Result


def freeze() -> None:
    """Rewrite the suites' frozen digests from this machine's CPU. For changes to samebits itself."""
    from samebits.jobs.suites.frozen import read_frozen, write_frozen
    from samebits.jobs.suites.run import Lane, SuiteRun

    result = Result("freeze", "cpu")
    with refusing_bad_input(), tempfile.TemporaryDirectory(prefix="samebits-") as scratch:
        SuiteRun(result, Path(scratch), patience=600).run(Lane(["-m", "cpu", "-k", "test_frozen_"], on_gpu=False))
        problems = [str(outcome) for outcome in result.outcomes if "frozen" not in outcome.facts] + result.gaps
        if problems or not result.outcomes:
            raise InputError("\n".join(["nothing was frozen, because not every result could be computed", *problems]))
        before, after = read_frozen(), {outcome.facts["frozen"]: outcome.facts["digest"] for outcome in result.outcomes}
        write_frozen(after)
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            say(f"{'added' if name not in before else 'changed' if name in after else 'removed'}: {name}")
    say(f"{len(after)} digests are frozen")
