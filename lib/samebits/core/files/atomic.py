"""Writes that a reader sees whole or not at all."""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, overwrite: bool = True, mode: int = 0o666) -> None:
    write_together({path: data}, overwrite=overwrite, mode=mode)


def write_together(files: Mapping[Path, bytes], *, overwrite: bool = True, mode: int = 0o666) -> None:
    """Writes the files under temporary names and then renames them, so a full disk cannot make them disagree."""
    partials = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, data in files.items():
            with (
                naming(path),
                open(partials[path], "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
            ):
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            with naming(path):
                (os.replace if overwrite else os.link)(partial, path)  # linking fails if the name is taken
    finally:
        for partial in filter(os.path.lexists, partials.values()):
            partial.unlink()


def final_name(path: Path) -> str:
    """Returns the name that a half-written file was to get, or the file's own if it is not one."""
    partial = re.fullmatch(r"\.(.+)\.[0-9a-f]{32}\.partial", path.name)
    return partial[1] if partial else path.name


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes an OSError name `path`, where it would name a temporary file or none."""
    try:
        yield
    except OSError as error:
        error.filename, error.filename2 = str(path), None
        raise


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def write_json(path: Path, document: object) -> None:
    write_atomically(path, json_bytes(document))
