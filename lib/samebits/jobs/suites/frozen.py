"""Digests of the results that are the same on every device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from samebits.core import paths
from samebits.core.files.atomic import write_json
from samebits.core.files.documents import Digest, parse, read_document

FROZEN_FILE = paths.FIXTURES / "digests.json"


@dataclass(frozen=True, kw_only=True)
class _FrozenDigests:
    schema: Literal["samebits.frozen/1"] = "samebits.frozen/1"
    digests: dict[str, Digest]


def read_frozen(path: Path = FROZEN_FILE) -> dict[str, str]:
    return parse(_FrozenDigests, read_document(path), path).digests


def write_frozen(digests: Mapping[str, str], path: Path = FROZEN_FILE) -> None:
    write_json(path, asdict(_FrozenDigests(digests=dict(sorted(digests.items())))))


def require_frozen(name: str, digest: str, frozen: Mapping[str, str]) -> None:
    __tracebackhide__ = True
    if frozen.get(name) != digest:
        raise AssertionError(
            f"{name} has digest {digest}, and the frozen one is {frozen.get(name, 'missing')}.\n"
            "If the definition of this result was changed on purpose, run `samebits freeze`."
        )
