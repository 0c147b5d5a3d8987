"""Runs a command in the tests' own process, which saves the seconds that starting Python and torch takes."""

from contextlib import chdir

from typer.testing import CliRunner

from commands import Run
from samebits.cli import app


def samebits(cwd, *arguments):
    with chdir(cwd):
        done = CliRunner().invoke(app, [*map(str, arguments), "--out", "out"], catch_exceptions=False)
    return Run(done.exit_code, done.output, cwd / "out")
