"""`samebits freeze`."""

from __future__ import annotations

from samebits.cli.terminal import refusing_bad_input, say


def freeze() -> None:
    """Rewrite the suites' frozen digests from this machine's CPU. For changes to samebits itself."""
    from samebits.jobs import freeze as job

    with refusing_bad_input():
        before, after = job.freeze()
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            say(f"{'added' if name not in before else 'changed' if name in after else 'removed'}: {name}")
    say(f"{len(after)} digests are frozen")
