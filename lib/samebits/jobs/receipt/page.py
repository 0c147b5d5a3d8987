"""report.html: a receipt as one page that needs nothing else. It has no script, and all text in it is escaped."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import cache
from itertools import groupby
from typing import Any

import jinja2

from samebits.core.verdict import Status
from samebits.jobs.receipt.junit import printable

_MOST_LISTED = 200


def report_html(receipt: dict[str, Any]) -> bytes:
    checks = receipt["checks"]
    with_facts = [(check, check.get("facts", {})) for check in checks]
    notable = {status.value: [check for check in checks if check["status"] == status] for status in Status}
    by_group: dict[str, Counter[str]] = defaultdict(Counter)
    for check in checks:
        by_group[check["group"]][check["status"]] += 1
    page = _template().render(
        receipt=receipt,
        notable=notable,
        most=_MOST_LISTED,
        groups=by_group,
        faults=[(check, facts) for check, facts in with_facts if "caught_by" in facts],
        timings=[(check, facts["timing"]) for check, facts in with_facts if "timing" in facts],
        soak=_soak([facts["soak"] for _, facts in with_facts if "soak" in facts]),
        steps=sorted(
            ((facts["rms_steps"], check) for check, facts in with_facts if "rms_steps" in facts),
            key=lambda row: -row[0],
        ),
        scores=_scores(receipt, with_facts),
        parities=_parities(with_facts),
    )
    return printable(page).encode()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"runs": _runs, "bar": _bar, "grouped": "{:,}".format}
    return environment.get_template("page.html.jinja")


def _runs(line: str) -> list[tuple[int, int, int]]:
    """The start, length and level of each run of cells in which something differs."""
    runs, start = [], 0
    for digit, cells in groupby(line):
        length = len(list(cells))
        runs += [(start, length, int(digit))] if digit in "123456789" else []
        start += length
    return runs


def _bar(speedup: float) -> float:
    """On a logarithmic scale from 1/16 to 256, in per cent."""
    return min(100, max(0, (math.log2(max(speedup, 1e-9)) + 4) * 100 / 12))


def _soak(slices: list[dict[str, int]]) -> dict[str, int]:
    totals = {key: sum(one[key] for one in slices) for key in ("passes", "bytes_checked", "wrong_bytes")}
    return totals | {"bytes_held": slices[0]["bytes_held"]} if slices else {}


def _scores(receipt: dict[str, Any], with_facts: list[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    own = [(receipt["scope"], scores)] if (scores := receipt.get("replay", {}).get("scores")) else []
    return own + [
        (f"{check['group']}: {check['name']}", facts["scores"]) for check, facts in with_facts if "scores" in facts
    ]


def _parities(with_facts: list[tuple[Any, Any]]) -> dict[str, dict[str, Any]]:
    """`samebits parity` has a check for each layer, and a suite's check holds a whole table."""
    tables: dict[str, dict[str, Any]] = {}
    for check, facts in with_facts:
        if table := facts.get("parity"):
            rows = [(layer, sites, check["status"], None) for layer, sites in table["layers"].items()]
            tables[f"{check['group']}: {check['name']}"] = {"unit": table["unit"], "rows": rows}
        elif facts.get("sites"):
            rows = tables.setdefault(check["group"], {"unit": facts["unit"], "rows": []})["rows"]
            rows.append((check["name"], facts["sites"], check["status"], facts.get("parts_at")))
    return tables
