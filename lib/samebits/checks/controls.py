"""The planted faults: subjects that must fail, to show that the checks can."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass

from samebits import paths
from samebits.checks.catalogue import CHECKS
from samebits.checks.judge import Job
from samebits.verdict import Outcome, Status

FAULTS = paths.FIXTURES / "faults"


@dataclass(frozen=True)
class Control:
    topic: str
    name: str
    check: str

    @property
    def needs_gpu(self) -> bool:
        return next(check.needs_gpu for check in CHECKS if check.name == self.check)

    def job(self, device: str, seed: int = 0) -> Job:
        return Job(self.name, str(FAULTS / f"{self.topic}.py"), device, seed, case=self.check)


def controls() -> list[Control]:
    listed = tomllib.loads((FAULTS / "caught_by.toml").read_text())
    return [Control(topic, name, check) for topic, faults in listed.items() for name, check in faults.items()]


def is_caught(outcome: Outcome) -> bool:
    """By wrong bytes. A fault that merely crashes or raises shows nothing about the check."""
    return outcome.status is Status.FAIL and outcome.facts.get("fault", False)
