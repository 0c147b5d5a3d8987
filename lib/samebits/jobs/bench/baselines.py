"""A baseline: the stored times of one file's benchmarks on one GPU or processor model, and what they were times of."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from samebits.core.errors import InputError
from samebits.core.files.documents import Digest, Number, parse, read_document
from samebits.core.files.hashing import file_digest
from samebits.harness.workload import Workload

# Wider than any real measurement, and narrow enough that no arithmetic on them overflows.
_Measured = Annotated[Number, Field(ge=1e-12, le=1e9)]
_Spread = Annotated[Number, Field(ge=0, le=10)]


@dataclass(frozen=True, kw_only=True)
class Entry:
    ratio: _Measured
    spread: _Spread  # of the ratio's logarithm, between processes
    seconds: _Measured
    yardstick_seconds: _Measured
    workload: Workload | None = None  # version 1 has none


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The user's file that a baseline was measured on."""

    from_baselines: str  # its path from the folder of baselines
    in_repository: str | None  # its path in its Git repository
    sha256: Digest

    @classmethod
    def of(cls, file: Path, baselines: Path) -> Origin:
        file = file.resolve()
        root = next((folder for folder in file.parents if os.path.exists(folder / ".git")), None)
        return cls(
            from_baselines=os.path.relpath(file, os.path.realpath(baselines)),
            in_repository=str(file.relative_to(root)) if root else None,
            sha256=file_digest(file),
        )

    def other_file(self, now: Origin, baselines: Path) -> Path | None:
        """Returns where this file lies, if it is not `now` itself, nor its copy, nor the same file of another checkout.

        A file that is nowhere to be found may have been moved, and then the workloads decide.
        """
        if self.from_baselines == now.from_baselines or self.sha256 == now.sha256:
            return None
        places = [baselines / self.from_baselines]
        if self.in_repository and now.in_repository:
            if self.in_repository == now.in_repository:
                return None
            checkout = (baselines / now.from_baselines).resolve().parents[now.in_repository.count("/")]
            places.append(checkout / self.in_repository)
        return next((place.resolve() for place in places if os.path.isfile(place)), None)


@dataclass(frozen=True, kw_only=True)
class Baseline:
    schema: Literal["samebits.baseline/1", "samebits.baseline/2"] = "samebits.baseline/2"
    model: str
    file: Origin | None = None  # None for samebits' own benchmarks, and in version 1
    libraries: dict[str, str]
    entries: dict[str, Entry]


def baseline_path(folder: Path, model: str, subjects: str | None) -> Path:
    name = re.sub(r"[^a-z0-9]+", "-", model.lower()).strip("-")
    return folder / (f"{name}.json" if subjects is None else f"{name}.{Path(subjects).stem}.json")


def read_baseline(path: Path, model: str, origin: Origin | None = None) -> Baseline | None:
    """Returns the baseline, or None if there is none yet. It refuses that of another model or of another file."""
    if not path.exists():
        return None
    try:
        baseline = parse(Baseline, read_document(path, 16 << 20), path)
    except InputError as error:
        raise InputError(f"{error}: restore it, or delete it and measure a new one with --accept") from None
    if baseline.model != model:
        raise InputError(f"{path} is the baseline of {baseline.model}, and this is {model}")
    if baseline.file and origin and (other := baseline.file.other_file(origin, path.parent)):
        raise InputError(f"{path} is the baseline of another file, {other}: give this one other --baselines")
    return baseline
