"""The one writer of receipts."""

from __future__ import annotations

import json
import re
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import samebits
from samebits.core.errors import InputError
from samebits.core.files.atomic import json_bytes, write_json, write_together
from samebits.core.files.hashing import listing_digest
from samebits.core.verdict import Outcome, Result, Verdict
from samebits.jobs.receipt.junit import junit_xml
from samebits.jobs.receipt.page import report_html
from samebits.jobs.receipt.privacy import Scrubber

SCHEMA = "samebits.receipt/1"
_FORMS = {"report.html": report_html, "junit.xml": junit_xml, "receipt.json": json_bytes}
_UNFINISHED = "the run has not ended: it is still going, or it was killed"


class ReceiptWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._scrubber = Scrubber()

    def begin(self, result: Result) -> None:
        """Displace any earlier receipt first, so that no way of dying leaves an old pass."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file, and --out needs a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in (*reversed(_FORMS), "benchmark.json"):
            (self.folder / name).unlink(missing_ok=True)
        if result.command == "fleet":
            self._remove_earlier_gpus()
        self.update(result)

    def _remove_earlier_gpus(self) -> None:
        """Only folders that a fleet named: a user's own `node-1` stays."""
        for folder in self.folder.glob("node-*/"):
            if re.fullmatch(r"node-[0-9a-f]{8}(-gpu\d+)?", folder.name):
                for name in _FORMS:
                    (folder / name).unlink(missing_ok=True)
                with suppress(OSError):
                    folder.rmdir()

    def update(self, result: Result) -> None:
        _write_files(
            self.folder,
            self._document(replace(result, gaps=[*result.gaps, _UNFINISHED])) | {"verdict": Verdict.INCOMPLETE},
        )

    def end(self, result: Result) -> None:
        if not result.outcomes and not result.gaps:
            result.gaps.append("there was nothing to check")
        _write_files(self.folder, self._document(result) | {"ended": True})

    def keep_benchmarks(self, timings: Path) -> None:
        """Copies pytest-benchmark's JSON, if it wrote any, less the parts that name the host and the repository."""
        if not timings.exists() or not timings.stat().st_size:
            return
        document = json.loads(timings.read_bytes())
        document["machine_info"].pop("node", None)
        write_json(self.folder / "benchmark.json", self._scrubber.facts(document | {"commit_info": {}}))

    def keep(self, name: str, receipt: dict[str, Any] | None) -> None:
        """The files of one GPU of a fleet."""
        if receipt is not None:
            (self.folder / name).mkdir(exist_ok=True)
            _write_files(self.folder / name, receipt)

    def _document(self, result: Result) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "verdict": result.verdict,
            "command": result.command,
            "scope": self._scrubber.paths(result.scope),
            "ended": False,
            "gaps": [self._scrubber.prose(gap) for gap in result.gaps],
            "samebits": samebits.__version__,
            "started": self._started.isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self._clock, 2),
            "results_digest": _results_digest(result.outcomes),
            **self._scrubber.facts(result.facts),
            "checks": [self._check(outcome) for outcome in result.outcomes],
        }

    def _check(self, outcome: Outcome) -> dict[str, Any]:
        details = {
            "seconds": round(outcome.seconds, 3),
            "message": self._scrubber.prose(outcome.message),
            "rerun": self._scrubber.paths(outcome.rerun),
            "facts": self._scrubber.facts(outcome.facts),
        }
        named = {"group": outcome.group, "name": outcome.name, "status": outcome.status}
        return named | {key: value for key, value in details.items() if value}


def _write_files(folder: Path, receipt: dict[str, Any]) -> None:
    write_together({folder / name: form(receipt) for name, form in _FORMS.items()})


def _results_digest(outcomes: list[Outcome]) -> str:
    """Covers each check's status and the digest of its tensors, and leaves out times."""
    return listing_digest({f"{o.group}: {o.name}": f"{o.status} {o.facts.get('digest', '')}" for o in outcomes})
