"""The subjects that `samebits card` judges: planted faults that must fail, and sound ones that must pass."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass

from samebits.core import paths
from samebits.core.verdict import Outcome, Status
from samebits.harness.adapter import Adapter
from samebits.harness.checks.catalogue import CHECKS
from samebits.harness.judge import Assignment, Judge
from samebits.harness.subject import Subject
from samebits.jobs.check.targets import subjects_of

FAULTS = paths.FIXTURES / "faults"


@dataclass(frozen=True)
class Control:
    """A planted fault, and the check that must catch it."""

    topic: str
    name: str
    check: str

    @property
    def needs_gpu(self) -> bool:
        return next(check.needs_gpu for check in CHECKS if check.name == self.check)

    @property
    def subject(self) -> Subject:
        return _on("cpu", subjects_of(str(FAULTS / f"{self.topic}.py"))[self.name])

    def assignment(self, device: str, seed: int = 0) -> Assignment:
        return Assignment(self.name, str(FAULTS / f"{self.topic}.py"), device, seed, case=self.check)


def controls() -> list[Control]:
    listed = tomllib.loads((FAULTS / "caught_by.toml").read_text())
    return [Control(topic, name, check) for topic, faults in listed.items() for name, check in faults.items()]


def is_caught(outcome: Outcome) -> bool:
    """Returns whether the check failed on wrong bytes. A fault that merely crashes or raises shows nothing about it."""
    return outcome.status is Status.FAIL and outcome.facts.get("fault", False)


def sound_subjects(device: str, seed: int = 0) -> Iterator[tuple[str, Judge]]:
    """Yields a judge for each subject in fixtures/subjects and for each of torch's adapters, after its topic."""
    files = {file.stem: str(file) for file in sorted((paths.FIXTURES / "subjects").glob("*.py"))}
    for topic, source in (files | {"torch": "torch"}).items():
        if device != "cpu" or not topic.endswith("_on_gpu"):
            yield from ((topic, judge) for judge in judges_of(source, device, seed))


def judges_of(source: str, device: str, seed: int = 0) -> Iterator[Judge]:
    """Yields a judge for each subject of a file or a library, less the adapters that are not for this device."""
    for name, found in subjects_of(source).items():
        if not isinstance(found, Adapter) or device in found.devices:
            yield Judge(_on(device, found), Assignment(name, source, device, seed))


def _on(device: str, found: Subject | Adapter) -> Subject:
    return found.subject_on(device) if isinstance(found, Adapter) else found
