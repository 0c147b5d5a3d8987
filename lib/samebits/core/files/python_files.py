"""Reads a user's Python file."""

from __future__ import annotations

import random
import sys
import traceback
import types
from pathlib import Path

import numpy as np
import torch

from samebits.core.errors import InputError
from samebits.core.files.hashing import files_digest


def split_target(target: str) -> tuple[str, str | None]:
    """Returns the two parts of FILE[:NAME]. The name may hold a colon itself, as a dict's key can."""
    file, colon, name = target.partition(".py:")
    file, colon, name = (f"{file}.py", colon, name) if colon else target.rpartition(":")
    file, chosen = (file, name) if colon and not Path(target).exists() else (target, None)
    return require_file(file), chosen


def require_file(file: str) -> str:
    if not Path(file).is_file():
        raise InputError(f"{file} is not a file" if Path(file).exists() else f"{file} does not exist")
    return file


def import_file(file: str) -> types.ModuleType:
    """Runs the file as `python FILE` would, but under its own name. It caches no bytecode, so no edit is missed."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)  # so that weights which the file draws as it loads are the same in every process
    path = Path(file).resolve()
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else f"subjects_{len(sys.modules)}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    sys.path[:] = [str(path.parent), *sys.path, str(Path.cwd())]
    sys.argv = [file]
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" (line {lines[-1]})" if lines else ""
        cause = "".join(traceback.format_exception_only(error)).strip()
        raise InputError(f"{file} does not import{place}: {cause}") from error
    return module


def user_source_digest(file: str) -> str:
    """Returns a digest of the file, and of the loaded local modules: those below its folder or the current one."""
    roots = (Path(file).resolve().parent, Path.cwd())
    files = {Path(file).name: Path(file)}
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if name.partition(".")[0] in ("samebits", "__main__", *sys.stdlib_module_names) or "-packages" in str(path):
            continue
        for root in roots:
            if path.is_relative_to(root) and path.is_file():
                files[str(path.relative_to(root))] = path
                break
    return files_digest(files)
