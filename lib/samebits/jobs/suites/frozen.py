"""Digests of the results that are the same on every device."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from samebits.core import paths
from samebits.core.errors import InputError
from samebits.core.files.atomic import write_json

FROZEN_FILE = paths.FIXTURES / "digests.json"
SCHEMA = "samebits.frozen/1"


def read_frozen(path: Path = FROZEN_FILE) -> dict[str, str]:
    document = json.loads(path.read_bytes())
    if document.get("schema") != SCHEMA:
        raise InputError(f"{path} has schema {document.get('schema')!r}, and this release reads {SCHEMA}")
    return document["digests"]


def write_frozen(digests: Mapping[str, str], path: Path = FROZEN_FILE) -> None:
    write_json(path, {"schema": SCHEMA, "digests": dict(sorted(digests.items()))})


def require_frozen(name: str, digest: str, frozen: Mapping[str, str]) -> None:
    __tracebackhide__ = True
    if frozen.get(name) != digest:
        raise AssertionError(
            f"{name} has digest {digest}, and the frozen one is {frozen.get(name, 'missing')}.\n"
            "If the definition of this result was changed on purpose, run `samebits freeze`."
        )
