"""Writes that a reader sees whole or not at all."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, overwrite: bool = True) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if overwrite else os.link)(partial, path)  # linking fails if the name is taken
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, document: object) -> None:
    write_atomically(path, (json.dumps(document, indent=2) + "\n").encode())
