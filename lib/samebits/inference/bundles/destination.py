"""The folder of a bundle that is being written."""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from samebits.core.errors import InputError
from samebits.inference.bundles.manifest import COMPONENT, MANIFEST, UNFINISHED


def weights_file(number: int) -> str:
    return f"weights-{number:05}.safetensors"


def require_free(folder: Path) -> None:
    """New, empty, or holding nothing but what a killed pack left."""
    if not folder.exists():
        return
    if not folder.is_dir() or not all(_is_ours(path) and (folder / UNFINISHED).exists() for path in folder.iterdir()):
        raise InputError(f"{folder} is not an empty folder, and packing never overwrites: choose another")


@contextmanager
def claimed(folder: Path) -> Iterator[Callable[[bytes], None]]:
    """Yields the function that ends the bundle with its manifest. Unless that is called, nothing is left."""
    require_free(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / UNFINISHED).open("ab") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another pack is writing to {folder}") from None
        if (folder / MANIFEST).exists():  # another pack ended just now
            (folder / UNFINISHED).unlink(missing_ok=True)
            require_free(folder)

        def finish(manifest: bytes) -> None:
            marker.truncate(0)
            marker.write(manifest)
            marker.flush()
            for path in folder.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            (folder / UNFINISHED).rename(folder / MANIFEST)

        try:
            _remove_tensor_files(folder)
            yield finish
        finally:
            if not (folder / MANIFEST).exists():
                _remove_tensor_files(folder)
                (folder / UNFINISHED).unlink()
                with suppress(OSError):
                    if is_new:
                        folder.rmdir()


def _is_ours(path: Path) -> bool:
    return path.name in (UNFINISHED, COMPONENT) or re.fullmatch(r"weights-\d{5,}\.safetensors", path.name) is not None


def _remove_tensor_files(folder: Path) -> None:
    for path in list(folder.iterdir()):
        if _is_ours(path) and path.name != UNFINISHED:
            path.unlink()
