"""The subjects in fixtures/: planted faults that must fail, and sound ones that must pass."""

from __future__ import annotations

import runpy
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from samebits.core import paths
from samebits.core.verdict import Outcome, Status
from samebits.harness.checks.catalogue import CHECKS
from samebits.harness.judge import Job, Judge
from samebits.harness.subject import Subject

FAULTS = paths.FIXTURES / "faults"


@dataclass(frozen=True)
class Control:
    topic: str
    name: str
    check: str

    @property
    def needs_gpu(self) -> bool:
        return next(check.needs_gpu for check in CHECKS if check.name == self.check)

    @property
    def subject(self) -> Subject:
        return subjects_of(FAULTS / f"{self.topic}.py")[self.name]

    def job(self, device: str, seed: int = 0) -> Job:
        return Job(self.name, str(FAULTS / f"{self.topic}.py"), device, seed, case=self.check)


def controls() -> list[Control]:
    listed = tomllib.loads((FAULTS / "caught_by.toml").read_text())
    return [Control(topic, name, check) for topic, faults in listed.items() for name, check in faults.items()]


def is_caught(outcome: Outcome) -> bool:
    """By wrong bytes. A fault that merely crashes or raises shows nothing about the check."""
    return outcome.status is Status.FAIL and outcome.facts.get("fault", False)


def sound_subjects(device: str, seed: int = 0) -> Iterator[tuple[str, Judge]]:
    """Each with the name of its file."""
    for file in sorted((paths.FIXTURES / "subjects").glob("*.py")):
        if device == "cpu" and file.stem.endswith("_on_gpu"):
            continue
        for name, subject in subjects_of(file).items():
            yield file.stem, Judge(subject, Job(name, str(file), device, seed))


@cache
def subjects_of(file: Path) -> dict[str, Subject]:
    return {name: value for name, value in runpy.run_path(str(file)).items() if isinstance(value, Subject)}
