"""Reads the receipts that the user named, and compares them."""

from __future__ import annotations

from pathlib import Path

from samebits.core.errors import InputError
from samebits.core.files.documents import parse, read_document
from samebits.core.verdict import Result
from samebits.jobs.compare import comparison


def require_apart(runs: list[Path], out: Path) -> None:
    """Refuses an `out` that holds one of the receipts. Call it before the new receipt is begun."""
    if any(out.resolve() == _folder(run) for run in runs):
        raise InputError(f"--out {out} holds one of the receipts, which it would overwrite")


def compare_runs(result: Result, runs: list[Path]) -> None:
    if len({run.resolve() for run in runs}) < max(2, len(runs)):
        raise InputError("compare takes two or more different runs")
    files = {name: run / "receipt.json" if run.is_dir() else run for name, run in zip(_names(runs), runs, strict=True)}
    receipts = {name: parse(comparison.Receipt, read_document(file), file) for name, file in files.items()}
    if len(commands := {receipt.command for receipt in receipts.values()}) > 1:
        raise InputError(f"these are receipts of different commands: {', '.join(sorted(commands))}")
    comparison.compare(result, receipts)
    result.gaps += comparison.gaps_between(receipts)


def _folder(run: Path) -> Path:
    return (run.parent if run.name == "receipt.json" else run).resolve()


def _names(runs: list[Path]) -> list[str]:
    """Returns the fewest last parts of their paths that tell them apart."""
    parts = [_folder(run).parts for run in runs]
    for count in range(1, max(map(len, parts))):
        if len(set(names := ["/".join(own[-count:]) for own in parts])) == len(runs):
            return names
    return [f"run {number}" for number in range(1, len(runs) + 1)]
