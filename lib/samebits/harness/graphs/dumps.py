"""Where an audit's dumps go. They hold users' data, so they are private, whole, and never replaced."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path

import torch
from safetensors.torch import save

from samebits.core.errors import InputError
from samebits.core.files.atomic import write_atomically

SCHEMA = "samebits.dump/1"


class DumpFolder:
    def __init__(self, folder: str | os.PathLike[str], name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise InputError(
                f"a dump's name is up to 100 letters, digits, '_', '.' and '-', with no folder; not {name!r}"
            )
        self.folder, self._name = Path(folder).expanduser().resolve(), name
        for above in (self.folder, *self.folder.parents):
            if (above / ".git").exists():
                raise InputError(f"dumps are private data, and {folder} lies in the repository {above}: choose another")

    def make_private(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
            raise InputError(f"{self.folder} is shared or someone else's: give the dumps a folder of their own")
        self.folder.chmod(0o700)

    def path(self, rank: int, round_number: int) -> Path:
        return self.folder / f"{self._name}-rank{rank}-round{round_number}.safetensors"

    def write(self, path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
        self.make_private()
        write_atomically(path, save(tensors, metadata | {"schema": SCHEMA}), overwrite=False, mode=0o600)
