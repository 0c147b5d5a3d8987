"""What `samebits check` can be given: a Python file, or the name of a library that samebits has adapters for."""

from __future__ import annotations

import importlib
from functools import cache
from pathlib import Path

from samebits.adapters import LIBRARIES
from samebits.core.errors import InputError
from samebits.core.files.python_files import import_file, split_target
from samebits.harness.adapter import Adapter
from samebits.harness.discovery import subjects_in
from samebits.harness.subject import Subject


def is_a_library(source: str) -> bool:
    return source in LIBRARIES and not Path(source).is_file()


def split(target: str) -> tuple[str, str | None]:
    """Returns the file or library, and the name of the one subject that was asked for, if any."""
    source, _, name = target.partition(":")
    return (source, name or None) if is_a_library(source) else split_target(target)


@cache
def subjects_of(source: str) -> dict[str, Subject | Adapter]:
    module = importlib.import_module(f"samebits.adapters.{source}") if is_a_library(source) else import_file(source)
    return subjects_in(vars(module))


def chosen_subjects(source: str, chosen: str | None) -> dict[str, Subject | Adapter]:
    """Returns all the subjects, or the one of this name, or those in the list or dict of this name."""
    if not (found := subjects_of(source)):
        raise InputError(f"{source} has no subject: assign a samebits.Subject or a contract to a module-level variable")
    selected = {name: one for name, one in found.items() if chosen in (None, name) or name.startswith(f"{chosen}[")}
    if not selected:
        raise InputError(f"{source} has no subject named {chosen!r}; it has {', '.join(found)}")
    return selected
