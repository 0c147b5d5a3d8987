"""The guard's configuration file."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.core.errors import InputError

DEFAULT_FILE = Path("samebits.toml")
MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class GuardSettings:
    uuid: str | None = None
    cpu_affinity: list[int] | None = None
    nice: int | None = None
    peak_resident_mib: int | None = None
    lock_folder: str = "/tmp"  # not $TMPDIR: all users of a card must meet at one file


_RULES = {
    "uuid": ('text such as "GPU-1c2d..."', lambda value: isinstance(value, str)),
    "cpu_affinity": (
        "a list of CPU numbers such as [0, 1]",
        lambda value: isinstance(value, list) and value and all(type(cpu) is int and cpu >= 0 for cpu in value),
    ),
    "nice": ("a whole number from -20 to 19", lambda value: type(value) is int and -20 <= value <= 19),
    "peak_resident_mib": ("a positive whole number", lambda value: type(value) is int and value > 0),
    "lock_folder": ("an absolute path", lambda value: isinstance(value, str) and Path(value).is_absolute()),
}


def read_settings(path: Path | None) -> GuardSettings:
    """From `path`, or else from samebits.toml in the current folder if it is there."""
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
    if document or not isinstance(guard, dict):
        raise InputError(f"{path}: {next(iter(document), 'guard')!r} is not understood; settings go under [guard]")
    for key, value in guard.items():
        if key not in _RULES:
            raise InputError(f"{path}: [guard] has no setting {key!r}; there are {', '.join(_RULES)}")
        wanted, is_valid = _RULES[key]
        if not is_valid(value):
            raise InputError(f"{path}: {key} must be {wanted}, not {value!r}")
    return GuardSettings(**guard)
