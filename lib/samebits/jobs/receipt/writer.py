"""The one writer of receipts."""

from __future__ import annotations

import json
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import samebits
from samebits.core.files.atomic import json_bytes, write_together
from samebits.core.files.folders import claimed_folder
from samebits.core.files.hashing import listing_digest
from samebits.core.verdict import Outcome, Result, Verdict
from samebits.jobs.receipt import ownership
from samebits.jobs.receipt.junit import junit_xml
from samebits.jobs.receipt.page import report_html
from samebits.jobs.receipt.privacy import Scrubber, distinct

SCHEMA = "samebits.receipt/1"
_FORMS = {"report.html": report_html, "junit.xml": junit_xml, "receipt.json": json_bytes}
_UNFINISHED = "the run has not ended: it is still going, or it was killed"


class ReceiptWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._id = uuid.uuid4().hex  # tells two quick runs apart from two copies of one
        self.scrubber = Scrubber()
        self._claim = ExitStack()

    def begin(self, result: Result) -> None:
        """Claims the folder until `end`. Any earlier receipt goes first, so that no way of dying leaves an old pass."""
        is_fleet = result.command == "fleet"
        with ExitStack() as stack:
            earlier = ownership.earlier_fleet if is_fleet else ownership.earlier_receipt
            stack.enter_context(claimed_folder(self.folder, earlier))
            for member in ownership.member_folders(self.folder) if is_fleet else []:
                with suppress(OSError):  # it holds something else too
                    member.rmdir()
            self.update(result)
            self._claim = stack.pop_all()

    def update(self, result: Result) -> None:
        unfinished = self._document(replace(result, gaps=[*result.gaps, _UNFINISHED]))
        self._store(self.folder, unfinished | {"verdict": Verdict.INCOMPLETE})

    def end(self, result: Result) -> None:
        if not result.outcomes and not result.gaps:
            result.gaps.append("there was nothing to check")
        with self._claim:
            self._store(self.folder, self._document(result) | {"ended": True})

    def keep_benchmarks(self, timings: Path) -> None:
        """Copies pytest-benchmark's JSON, if it wrote any, less the parts that name the host and the repository."""
        if not timings.exists() or not timings.stat().st_size:
            return
        document = json.loads(timings.read_bytes())
        machine = {key: value for key, value in document["machine_info"].items() if key != "node"}
        first = {"machine_info": machine, "commit_info": {}}  # by these, a later run knows the file as samebits' own
        _replace(self.folder, {"benchmark.json": json_bytes(self.scrubber.document(first | document | first))})

    def keep(self, name: str, receipt: dict[str, Any] | None) -> None:
        """Stores the receipt of one member of a fleet, in a folder of its own."""
        if receipt is not None:
            (self.folder / name).mkdir(exist_ok=True)
            self._store(ownership.require_own_folder(self.folder / name), receipt)

    def _document(self, result: Result) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "verdict": result.verdict,
            "command": result.command,
            "scope": result.scope,
            "ended": False,
            "gaps": result.gaps,
            "samebits": samebits.__version__,
            "id": self._id,
            "started": self._started.isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self._clock, 2),
            "results_digest": None,  # it is taken of the checks as they are stored
            **result.facts,
            "checks": [_check(outcome) for outcome in result.outcomes],
        }

    def _store(self, folder: Path, receipt: dict[str, Any]) -> None:
        """Writes the three forms of a receipt. Nothing reaches them but through the scrubber here."""
        shared = self.scrubber.document(receipt)
        _keep_names_apart(receipt["checks"], shared["checks"])
        shared["results_digest"] = results_digest(shared["checks"])
        _replace(folder, {name: form(shared) for name, form in _FORMS.items()})


def results_digest(checks: list[dict[str, Any]]) -> str:
    """Returns the digest of a receipt's checks. It covers each one's status and its tensors' digest, but no times."""
    return listing_digest(
        {_title(check): f"{check['status']} {check.get('facts', {}).get('digest', '')}" for check in checks}
    )


def _title(check: dict[str, Any]) -> str:
    return f"{check['group']}: {check['name']}"


def _keep_names_apart(checks: list[dict[str, Any]], scrubbed: list[dict[str, Any]]) -> None:
    """Numbers the checks that differ only in what was scrubbed, or one would hide the other from `compare`."""
    changed = [new for old, new in zip(checks, scrubbed, strict=True) if _title(old) != _title(new)]
    kept = [new for old, new in zip(checks, scrubbed, strict=True) if _title(old) == _title(new)]
    for check, title in zip(changed, list(distinct(map(_title, kept + changed)))[len(kept) :], strict=True):
        check["name"] = title.removeprefix(f"{check['group']}: ")


def _replace(folder: Path, files: dict[str, bytes]) -> None:
    ownership.receipt_files(folder)  # someone's file may have come while the run was going
    write_together({folder / name: content for name, content in files.items()})


def _check(outcome: Outcome) -> dict[str, Any]:
    details = {
        "seconds": round(outcome.seconds, 3),
        "message": outcome.message,
        "rerun": outcome.rerun,
        "facts": outcome.facts,
    }
    named = {"group": outcome.group, "name": outcome.name, "status": outcome.status}
    return named | {key: value for key, value in details.items() if value}
