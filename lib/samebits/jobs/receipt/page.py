"""report.html: a receipt as one page that needs nothing else. It has no script, and all text in it is escaped."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import jinja2

from samebits.core.text import printable
from samebits.core.verdict import Status

_MOST_LISTED = 200


def report_html(receipt: dict[str, Any]) -> bytes:
    checks = receipt["checks"]
    with_facts = [(check, check.get("facts", {})) for check in checks]
    notable = {status.value: [check for check in checks if check["status"] == status] for status in Status}
    by_group: dict[str, Counter[str]] = defaultdict(Counter)
    for check in checks:
        by_group[check["group"]][check["status"]] += 1
    steps = [(facts["rms_steps"], check) for check, facts in with_facts if "rms_steps" in facts]
    page = _template().render(
        receipt=receipt,
        notable=notable,
        most=_MOST_LISTED,
        groups=by_group,
        faults=[(check, facts) for check, facts in with_facts if "caught_by" in facts],
        timings=[(check, facts["timing"]) for check, facts in with_facts if "timing" in facts],
        soak=soak_totals(facts for _, facts in with_facts),
        steps=sorted(steps, key=lambda row: -row[0]),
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
    """Returns the start, length and level of each run of cells in which something differs."""
    return [(run.start(), len(run[0]), int(run[1])) for run in re.finditer(r"([1-9])\1*", line)]


def _bar(speedup: float) -> float:
    """Returns the speedup's place on a logarithmic scale from 1/16 to 256, in per cent."""
    return min(100, max(0, (math.log2(max(speedup, 1e-9)) + 4) * 100 / 12))


def soak_totals(facts: Iterable[dict[str, Any]]) -> dict[str, int]:
    """Returns the totals of a soak, from the facts of a run's checks. They are empty if it had no soak."""
    stretches = [one["soak"] for one in facts if "soak" in one]
    totals = {key: sum(one[key] for one in stretches) for key in ("passes", "bytes_checked", "wrong_bytes")}
    return stretches[0] | totals if stretches else {}


def _scores(receipt: dict[str, Any], with_facts: list[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    """Returns each table of acceptance with its title: that of `samebits replay`, and those of the suites' checks."""
    titled = [(receipt["scope"], receipt.get("replay", {}))]
    titled += [(f"{check['group']}: {check['name']}", facts) for check, facts in with_facts]
    return [(title, facts["scores"]) for title, facts in titled if facts.get("scores")]


def _parities(with_facts: list[tuple[Any, Any]]) -> dict[str, dict[str, Any]]:
    """Returns the tables of parity by title. `samebits parity` has a check for each row, and a suite one a table."""
    tables: dict[str, dict[str, Any]] = {}
    for check, facts in with_facts:
        if table := facts.get("parity"):
            rows = [(layer, sites, check["status"], None) for layer, sites in table["layers"].items()]
            tables[f"{check['group']}: {check['name']}"] = {"unit": table["unit"], "rows": rows}
        elif facts.get("sites"):
            rows = tables.setdefault(check["group"], {"unit": facts["unit"], "rows": []})["rows"]
            rows.append((check["name"], facts["sites"], check["status"], facts.get("parts_at")))
    return tables
