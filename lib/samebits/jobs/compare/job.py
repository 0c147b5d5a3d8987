"""Reads the receipts that the user named, and compares them."""

from __future__ import annotations

import json
import os
import pwd
import re
import socket
from contextlib import suppress
from pathlib import Path

from samebits.core.errors import InputError
from samebits.core.files.documents import read_document
from samebits.jobs.compare import comparison
from samebits.jobs.compare.receipts import Receipt, parse_receipt
from samebits.jobs.run import Run

_HOMES = ("home", "users")


def require_apart(runs: list[Path], out: Path) -> None:
    """Refuses an `out` that holds one of the receipts. Call it before the new receipt is begun."""
    if any(_real(out / "receipt.json") == _real(_receipt_of(run)) for run in runs):
        raise InputError(f"--out {out} holds one of the receipts, which it would overwrite")


def compare_runs(run: Run, paths: list[Path]) -> None:
    if len(paths) < 2:
        raise InputError("compare takes two or more different runs")
    receipts: dict[str, Receipt] = {}
    first_with: dict[str, Path] = {}
    for name, path in zip(_names(paths), paths, strict=True):
        content = read_document(file := _receipt_of(path))
        receipts[name] = parse_receipt(content, file)
        # Every receipt has an id or times of its own, so equal content is one run, however it is laid out.
        if (document := json.dumps(json.loads(content), sort_keys=True)) in first_with:
            raise InputError(f"{first_with[document]} and {path} are one run, and compare takes different runs")
        first_with[document] = path
        if not _place(path).as_posix().endswith(name):
            run.say(f"{name} is {path}")  # only here: a receipt names no user
    if len(commands := {receipt.command for receipt in receipts.values()}) > 1:
        raise InputError(f"these are receipts of different commands: {', '.join(sorted(commands))}")
    comparison.compare(run.result, receipts)
    run.result.gaps += comparison.gaps_between(receipts)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise on a loop of links


def _receipt_of(run: Path) -> Path:
    return run / "receipt.json" if run.is_dir() else run


def _place(run: Path) -> Path:
    return Path(os.path.abspath(run.parent if run.name == "receipt.json" else run))


def _names(runs: list[Path]) -> list[str]:
    """Returns the fewest last parts of their paths that tell the runs apart, or numbers if those may name a person.

    Of a path outside the current folder, only the last part is ever used.
    """
    here, places = Path.cwd(), list(map(_place, runs))
    usable = [place.relative_to(here).parts if here in place.parents else place.parts[-1:] for place in places]
    for count in range(1, max(map(len, usable)) + 1):
        chosen = [parts[-count:] for parts in usable]
        folders = [
            one for place, own in zip(places, chosen, strict=True) for one in (place, *place.parents)[: len(own)]
        ]
        if len(set(chosen)) == len(runs) and not any(map(_may_name_someone, folders)):
            return ["/".join(parts) for parts in chosen]
    return [f"run {number}" for number in range(1, len(runs) + 1)]


def _may_name_someone(path: Path) -> bool:
    """Returns whether the path is a home folder, or its last part holds the name of an account or of this host."""
    host = socket.gethostname().partition(".")[0]
    known = filter(None, [os.environ.get("USER"), os.environ.get("LOGNAME"), Path.home().name, host])
    as_a_word = rf"(?<![^\W_])({'|'.join(map(re.escape, known))})(?![^\W_])"
    if path.parent.name.lower() in _HOMES or re.search(as_a_word, path.name):
        return True
    for word in {path.name, *re.findall(r"[^\W_]+", path.name)}:
        with suppress(KeyError, ValueError):
            return bool(pwd.getpwnam(word))
    return False
