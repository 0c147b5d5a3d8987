"""Finds the safetensors files of a folder at any depth, and the shards that should be there and are not."""

from __future__ import annotations

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from samebits.core.errors import InputError, some_of
from samebits.core.files.tensor_files import is_tensor_file, read_index, require_regular_file

_INDEX = re.compile(r"[^.].*\.safetensors\.index(\.\w+)?\.json", re.IGNORECASE)  # a variant, such as fp16, may follow
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,9})-of-(?P<count>\d{1,9})(?P<variant>\.\w+)?\.safetensors", re.I)


@dataclass
class TensorFolder:
    """Its paths are relative to `root`. A file that links reach in several ways is in `files` once."""

    root: Path
    files: list[Path] = field(default_factory=list)
    aliases: dict[Path, Path] = field(default_factory=dict)  # each further way to a file or a folder, and the first
    indexes: dict[Path, dict[str, str]] = field(default_factory=dict)  # with the file that each gives for a tensor

    @classmethod
    def of(cls, root: Path) -> TensorFolder:
        """Follows links last, so that a file keeps its own name. Hidden files and folders are passed over."""
        found, first_way, waiting = cls(root), dict[Path, Path](), deque([Path()])
        while waiting:
            relative = waiting.popleft()
            path = root / relative
            real = Path(os.path.realpath(path))
            if relative.name and path.is_symlink() and Path(os.path.realpath(path.parent)).is_relative_to(real):
                continue  # it leads back to a folder above it
            if first_way.setdefault(real, relative) != relative:
                found.aliases[relative] = first_way[real]
            elif path.is_dir():
                found._enter(relative, waiting)
            else:
                found.files.append(relative)
                require_regular_file(path)
        if not found.files:
            raise InputError(f"{root} holds no .safetensors file")
        return found

    def _enter(self, folder: Path, waiting: deque[Path]) -> None:
        for path in sorted((self.root / folder).iterdir()):
            if is_tensor_file(path) or (path.name[0] != "." and path.is_dir()):
                (waiting.append if path.is_symlink() else waiting.appendleft)(folder / path.name)
            elif _INDEX.fullmatch(path.name):
                self.indexes[folder / path.name] = read_index(require_regular_file(path))

    def files_through(self, alias: Path) -> list[Path]:
        """Returns the files that an alias leads to, by their paths through it."""
        target = self.aliases[alias]
        return [alias / file.relative_to(target) for file in self.files if file.is_relative_to(target)]

    def missing_shards(self) -> Iterator[tuple[Path, str]]:
        """Yields each index, or one shard of each numbered set that no index lists, with what is missing from it."""
        present, listed = {*self.files, *self.aliases}, set()
        for index, file_of in self.indexes.items():
            listed |= (shards := {index.parent / name for name in set(file_of.values())})
            if absent := sorted(map(str, shards - present)):
                yield index, f"it lists {some_of(absent)}, which the folder lacks"
        sets: dict[tuple[Path, str, str, int], dict[int, Path]] = defaultdict(dict)
        for file in sorted(present):
            if shard := _SHARD.fullmatch(file.name):
                sets[file.parent, shard["stem"], shard["variant"], int(shard["count"])][int(shard["number"])] = file
        for (*_, count), numbered in sets.items():
            # Some writers count from 0, up to the last number or up to the count.
            count = max(count, max(numbered) + (0 in numbered))
            if len(numbered) < count and not listed.issuperset(numbered.values()):
                yield numbered[min(numbered)], f"the folder holds only {len(numbered):,} of its {count:,} shards"
