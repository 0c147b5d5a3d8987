"""The guard's configuration file."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, with_config

from samebits.core.errors import InputError
from samebits.core.files.documents import Count, matching, validated

DEFAULT_FILE = Path("samebits.toml")
MAX_BYTES = 1 << 16


@with_config(extra="forbid")
@dataclass(frozen=True)
class GuardSettings:
    uuid: str | None = None
    cpu_affinity: Annotated[list[Count], Field(min_length=1)] | None = None
    nice: Annotated[int, Field(strict=True, ge=-20, le=19)] | None = None
    peak_resident_mib: Annotated[Count, Field(gt=0)] | None = None
    # Not $TMPDIR: all users of a GPU must meet at one file.
    lock_folder: Annotated[str, matching("/.*", "an absolute path")] = "/tmp"


def read_settings(path: Path | None) -> GuardSettings:
    """Returns the settings in `path`, or else those in samebits.toml in the current folder if it is there."""
    if path is None and not DEFAULT_FILE.exists():
        return GuardSettings()
    path = path or DEFAULT_FILE
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes")
    try:
        document: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not UTF-8 TOML: {error}") from error
    guard = document.pop("guard", {})
    if document:
        raise InputError(f"{path}: {next(iter(document))!r} is not understood; settings go under [guard]")
    return validated(GuardSettings, guard, f"[guard] of {path}")
