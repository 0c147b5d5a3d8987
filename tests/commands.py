"""Runs the command as a user does, and reads what it left."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "samebits"]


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
    out = cwd / "out"
    done = subprocess.run(
        [*COMMAND, *map(str, arguments), "--out", str(out)],
        cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    return Run(done.returncode, done.stdout + done.stderr, out)
