"""What the terminal shows: other people's text stays text, and the verdict is not buried."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from commands import environment
from samebits import InputError, Result
from samebits.cli import app
from samebits.cli.terminal import judging, say, show
from samebits.core.verdict import Outcome, Status

FORGERY = (
    "w\x1b[2J\x1b]0;title\x07\x9b32m\u202e\u2066\udc80\b\rpass: forged\npass: forged\u2028pass\x85pass\nrerun: forged"
)


def assert_nothing_is_forged(output):
    assert "forged" in output
    assert all(line.isprintable() for line in output.split("\n"))
    assert not re.search("^(pass|rerun): forged", output, re.M)


def test_no_part_of_a_result_can_forge_a_line(capsys):
    outcomes = [Outcome(FORGERY, FORGERY, status, FORGERY, FORGERY) for status in Status]
    show(Result("diff", FORGERY, outcomes, [FORGERY]), Path(FORGERY))
    say(f"{FORGERY}: fail")
    assert_nothing_is_forged(capsys.readouterr().out)


@pytest.mark.parametrize("error", [InputError(FORGERY), OSError(2, "absent", FORGERY), RuntimeError(FORGERY)], ids=type)
def test_no_error_can_forge_a_line(tmp_path, capsys, error):
    with pytest.raises(typer.Exit), judging("diff", "", tmp_path, ""):
        raise error
    assert_nothing_is_forged("".join(capsys.readouterr()))


def test_logs_warnings_and_unforeseen_errors_are_text_and_nothing_follows_them():
    program = f"""
from samebits import cli
@cli.app.command()
def broken():
    import triton  # it is built with nanobind, which lists any object that is not collected at exit
    import logging, warnings
    logging.warning('%s', {FORGERY!a})
    warnings.warn({FORGERY!a})
    raise RuntimeError({FORGERY!a})
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", program, "broken"], env=environment(), capture_output=True)
    assert_nothing_is_forged(done.stderr.decode())
    assert b"nanobind" not in done.stderr


def test_a_known_failure_takes_one_line(capsys):
    known = [Outcome("vllm", f"case {n}", Status.KNOWN_FAILURE, "upstream " * 30 + "\nmore", "rerun") for n in range(3)]
    show(Result("card", "gpu", [*known, Outcome("vllm", "sound", Status.PASS)]), Path("out"))
    lines = capsys.readouterr().out.splitlines()
    assert [line[:36] for line in lines[:3]] == [f"KNOWN-FAILURE vllm: case {n}: upstream" for n in range(3)]
    assert (len(lines), max(map(len, lines)) < 120, lines[-1][:5]) == (5, True, "pass:")


def test_freeze_is_there_but_not_in_the_help():
    assert "freeze" not in CliRunner().invoke(app, ["--help"]).output
    assert CliRunner().invoke(app, ["freeze", "--help"]).exit_code == 0


def test_a_soak_is_refused_on_a_shared_gpu(tmp_path):
    done = CliRunner().invoke(app, ["card", "--shared", "--soak", "1", "--out", str(tmp_path)])
    assert (done.exit_code, "cannot go with --shared" in done.output) == (2, True)
