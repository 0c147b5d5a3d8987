"""Folders that are written once, such as bundles and captures. One last file makes such a folder whole."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from samebits.core.errors import InputError
from samebits.core.files.atomic import final_name, naming
from samebits.core.files.folders import LOCK, claimed_folder, is_plain_file, require_claimable

Finish = Callable[[bytes], None]


@dataclass(frozen=True)
class FolderKind:
    """Until the `last` file is written, a marker with `.partial` after that name says that the folder is unfinished."""

    writer: str  # what a refusal calls the work, such as "packing"
    last: str
    others: str  # a pattern for the names of all its other files

    def require_free(self, folder: Path) -> None:
        """Refuses a folder unless it is new, is empty, or holds nothing but what a killed run left."""
        require_claimable(folder, self._left_by_a_killed_run)

    @contextmanager
    def claimed(self, folder: Path) -> Iterator[Finish]:
        """Yields the function that takes the last file's content. Unless that is called, nothing is left."""
        marker = folder / self._marker

        def finish(content: bytes) -> None:
            with naming(folder / self.last):
                marker.write_bytes(content)
                for path in filter(self._is_ours, self._contents(folder)):
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
            marker.rename(folder / self.last)

        with claimed_folder(folder, self._left_by_a_killed_run):
            try:
                marker.touch()
                yield finish
            finally:
                for path in filter(self._is_ours, self._contents(folder) if marker.exists() else []):
                    path.unlink()

    @property
    def _marker(self) -> str:
        return f"{self.last}.partial"

    def _contents(self, folder: Path) -> list[Path]:
        """Returns all but the lock. The marker is last, so that it is still there if their removal is cut short."""
        found = (path for path in folder.iterdir() if path.name != LOCK)
        return sorted(found, key=lambda path: path.name == self._marker)

    def _is_ours(self, path: Path) -> bool:
        return (path.name == self._marker or bool(re.fullmatch(self.others, final_name(path)))) and is_plain_file(path)

    def _left_by_a_killed_run(self, folder: Path) -> list[Path]:
        found = self._contents(folder)
        if found and not (all(map(self._is_ours, found)) and _is_marker(folder / self._marker)):
            raise InputError(f"{folder} is not an empty folder, and {self.writer} never overwrites: choose another")
        return found


def _is_marker(path: Path) -> bool:
    """Returns whether samebits left this file. It is empty until the last moment, when it takes the last content."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return not start or b'"schema": "samebits.' in start or path.with_name(LOCK).exists()
