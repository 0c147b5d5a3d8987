"""Reads the parts of a receipt that are compared, and refuses a receipt that contradicts itself."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from samebits.core.errors import InputError
from samebits.core.files.documents import parse
from samebits.core.files.hashing import listing_digest
from samebits.core.verdict import Outcome, Status, Verdict, verdict_of


@dataclass(frozen=True)
class StoredCheck:
    group: str
    name: str
    status: Status
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}"


@dataclass(frozen=True)
class Machine:
    card: dict[str, Any] | None = None
    libraries: dict[str, str | None] = field(default_factory=dict)
    cuda: str | None = None
    processor: str | None = None
    vector_instructions: str | None = None
    system: str | None = None
    python: str | None = None
    threads: int | None = None

    @property
    def device(self) -> str:
        """Returns the kind of device that computed. Two kinds may round differently, and both be right."""
        if self.card:
            units = self.card.get("multiprocessors")  # a MIG slice has fewer
            return f"{self.card.get('name')}" + (f" with {units} multiprocessors" if units else "")
        return f"{self.processor} with {self.vector_instructions}"


@dataclass(frozen=True)
class CaseDigests:
    inputs: str
    outputs: str


@dataclass(frozen=True)
class SubjectRecord:
    verdict: Verdict | None = None
    source: str | None = None
    cases: dict[str, CaseDigests] | None = None  # smallest first
    no_digests: str | None = None  # why there are no cases


@dataclass(frozen=True)
class Receipt:
    schema: Literal["samebits.receipt/1"]
    verdict: Verdict
    command: str
    scope: str
    ended: bool
    checks: tuple[StoredCheck, ...]
    gaps: tuple[str, ...] = ()
    samebits: str | None = None
    results_digest: str | None = None
    seed: int | None = None
    machine: Machine = Machine()
    workers: dict[str, Any] = field(default_factory=dict)
    source: dict[str, str] = field(default_factory=dict)
    extensions: dict[str, str] = field(default_factory=dict)
    subjects: dict[str, SubjectRecord] = field(default_factory=dict)
    arithmetic: dict[str, dict[str, str]] = field(default_factory=dict)

    @cached_property
    def stack(self) -> dict[str, str]:
        """Returns what could make two runs differ. A GPU's serial number could not."""
        machine, gpu = self.machine, self.machine.card or {}
        facts = {"card": gpu.get("name"), "driver": gpu.get("driver"), "samebits": self.samebits}
        facts |= {key: value for key, value in vars(machine).items() if isinstance(value, str)}
        facts |= {"threads": self.workers.get("threads_each", machine.threads), "seed": self.seed} | machine.libraries
        facts |= {f"{part} of samebits": digest[:12] for part, digest in self.source.items()}
        facts |= {f"source of {name}": str(subject.source)[:12] for name, subject in self.subjects.items()}
        return {name: str(value) for name, value in facts.items() if value is not None}

    @cached_property
    def by_title(self) -> dict[str, StoredCheck]:
        """Returns every check. A title that repeats is numbered, so that one check cannot hide another."""
        checks, seen = {}, Counter[str]()
        for check in self.checks:
            seen[check.title] += 1
            checks[check.title + f" (number {seen[check.title]})" * (seen[check.title] > 1)] = check
        return checks

    @cached_property
    def ran(self) -> dict[str, StoredCheck]:
        return {title: check for title, check in self.by_title.items() if check.status is not Status.NOT_RUN}


def parse_receipt(content: bytes, path: Path) -> Receipt:
    receipt = parse(Receipt, content, path)
    if contradiction := _contradiction(receipt):
        raise InputError(f"{path} contradicts itself, so it was edited or damaged: {contradiction}")
    return receipt


def _contradiction(receipt: Receipt) -> str | None:
    outcomes = [Outcome(check.group, check.name, check.status) for check in receipt.checks]
    earned = verdict_of(outcomes, whole_scope_ran=not receipt.gaps) if receipt.ended else Verdict.INCOMPLETE
    if receipt.verdict is not earned:
        evidence = "its checks and gaps give" if receipt.ended else "a run that never ended is"
        return f"its verdict is {receipt.verdict}, and {evidence} {earned}"
    failed = {check.group for check in receipt.checks if check.status is Status.FAIL}
    for name, subject in receipt.subjects.items():
        if subject.verdict is Verdict.PASS and name in failed:
            return f"its verdict on {name} is pass, and a check of {name} failed"
    results = {check.title: f"{check.status} {check.facts.get('digest', '')}" for check in receipt.checks}
    # A `digest` that is not in hex may have had a path scrubbed from it after the results were hashed.
    as_hashed = all(re.fullmatch(r"\S+ [0-9a-f]*", result) for result in results.values())
    if as_hashed and receipt.results_digest != listing_digest(results):
        return "its results_digest is not that of its checks"
    return None
