"""Runs the command as a user does, and reads what it left."""

import atexit
import json
import os
import subprocess
import sys
from contextlib import chdir
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

from samebits.core.workers import Worker

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "samebits"]
_FORKED = ROOT / "tests/forked_command.py"


def environment(**extra):
    folders = [str(ROOT / "lib"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **extra}


@dataclass
class Run:
    code: int
    output: str
    folder: Path

    @property
    def receipt(self):
        return json.loads((self.folder / "receipt.json").read_text())

    def assert_verdict(self, verdict):
        """The exit code, the receipt and JUnit all say it."""
        assert self.code == {"pass": 0, "fail": 1, "incomplete": 3}[verdict], self.output
        assert_files_say(self.folder, verdict)

    def assert_refused(self, *words):
        assert self.code == 2, self.output
        assert "Traceback" not in self.output
        for word in words:
            assert word in self.output


def assert_files_say(folder, verdict):
    assert json.loads((folder / "receipt.json").read_text())["verdict"] == verdict
    junit = ElementTree.parse(folder / "junit.xml")
    failures, errors = junit.findall(".//failure"), junit.findall(".//error")
    assert ("fail" if failures else "incomplete" if errors else "pass") == verdict


def samebits(cwd, *arguments, **variables):
    return Run(*run_command(cwd, *arguments, "--out", cwd / "out", **variables), cwd / "out")


def run_command(cwd, *arguments, **variables):
    """Returns the command's exit code and output. Its process is a fork that has torch and transformers already.

    Libraries read their variables as they are imported, so with other variables it is a new interpreter.
    """
    words = list(map(str, arguments))
    if variables or _variables() != _USUAL_VARIABLES:
        done = subprocess.run(
            [*COMMAND, *words], cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=600
        )
        return done.returncode, done.stdout + done.stderr
    server = fork_server()
    with chdir(cwd), Worker(lambda _: [str(_FORKED), *words], 600, {}, server=server) as fork:
        return fork.wait(), fork.output()


def _variables():
    return {name: value for name, value in os.environ.items() if not name.startswith(_SET_WHILE_TESTS_RUN)}


_SET_WHILE_TESTS_RUN = ("PYTEST_", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "KMP_", "RAY_")
_USUAL_VARIABLES = _variables()


@cache
def fork_server():
    variables = {name: value for name, value in environment().items() if not name.startswith("PYTEST_")}
    server = Worker(lambda _: [str(_FORKED)], 600, variables, server=None, serves_forks=True)
    atexit.register(server.close)
    with Worker(lambda _: [str(_FORKED), "--version"], 600, {}, server=server) as first:
        assert first.wait() == 0, server.output()  # so that its imports count against no test's timeout
    return server
