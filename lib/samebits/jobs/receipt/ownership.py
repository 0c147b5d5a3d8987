"""Tells the files of a receipt from other people's files of the same names, by how each of them begins."""

from __future__ import annotations

import os
import re
from pathlib import Path

from samebits.core.errors import InputError
from samebits.core.files.atomic import final_name
from samebits.core.files.folders import is_plain_file

# The verdict comes first, since it must be the first to go. Every release must still match what earlier ones wrote.
_BEGINNINGS = {
    "receipt.json": rb'\{\s*"schema": "samebits\.receipt/\d+"',
    "junit.xml": rb'<\?xml [^>]*>\s*<testsuites>\s*<testsuite name="samebits [^>]*>\s*<properties>\s*'
    rb'<property name="verdict"',
    "report.html": rb"\s*<!doctype html>\n(?:<.*>\n){1,8}<title>(?:pass|fail|incomplete): samebits \w+</title>\n",
    # pytest-benchmark itself indents by four, and fills in the commit.
    "benchmark.json": rb'(?s)\{\n  "machine_info": .*\n  "commit_info": \{\},\n',
}
_BYTES_READ = 1 << 16
_FLEET_MEMBER = re.compile(r"node-[0-9a-f]{8}(-gpu\d+)?")


def receipt_files(folder: Path) -> list[Path]:
    """Returns the files of the folder's receipt. If another file has one of their names, it raises an InputError."""
    found = [folder / name for name in _BEGINNINGS if os.path.lexists(folder / name)]
    for path in found:
        if not is_plain_file(path) or not re.match(_BEGINNINGS[path.name], _beginning(path)):
            raise _in_the_way(path)
    return found


def earlier_receipt(folder: Path) -> list[Path]:
    """Returns the receipt's files, and any that a killed run had half written."""
    partials = [path for path in folder.glob(".*.partial") if final_name(path) in _BEGINNINGS and is_plain_file(path)]
    return receipt_files(folder) + partials


def member_folders(folder: Path) -> list[Path]:
    """Returns the subfolders that a fleet named. A user's own `node-1` is not one of them."""
    return [require_own_folder(path) for path in folder.iterdir() if _FLEET_MEMBER.fullmatch(path.name)]


def require_own_folder(path: Path) -> Path:
    if path.is_symlink() or not path.is_dir():
        raise _in_the_way(path)
    return path


def earlier_fleet(folder: Path) -> list[Path]:
    """Returns the files of a fleet's receipt, and of each member's."""
    return [path for one in (folder, *member_folders(folder)) for path in earlier_receipt(one)]


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_BYTES_READ)


def _in_the_way(path: Path) -> InputError:
    return InputError(f"{path} was not written by samebits, which would replace it: move it, or choose another --out")
