"""Shows a replay's scores."""

from __future__ import annotations

from typing import Any

from samebits.cli.terminal import say

_ARMS = ("sampled", "greedy")


def show_acceptance(facts: dict[str, Any]) -> None:
    population, against = facts["population"], facts.get("against", {})
    anchors, sequences, too_short = (population[key] for key in ("anchors", "sequences", "too_short"))
    say(f"{anchors:,} anchors in {sequences:,} sequences; {too_short:,} too short for one")
    if scores := facts.get("scores"):
        rows = [("all", scores["overall"])]
        rows += [(f"  position {number}", row) for number, row in enumerate(scores["by_position"], start=1)]
        rows += [(f"family {name}", row) for name, row in scores["by_family"].items()]
        rows += [(f"context {name}", row) for name, row in scores["by_context"].items()]
        rows += [("free-running", scores["free_running"]), ("change since frozen", against.get("difference"))]
        cells = [["accepted drafts per anchor", "anchors", *(f"{arm} [95% interval]" for arm in _ARMS)]]
        cells += [
            [name, f"{row['anchors']:,}" if "anchors" in row else "", *(_figure(row[arm]) for arm in _ARMS)]
            for name, row in rows
            if row
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for name, *figures in cells:
            say("   ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))
        if scores["free_running"]:
            say("free-running is what an engine would see per round; its tokens per round are one more")
    for change in against.get("changed", []):
        say(f"changed: {change}")
    if "same_q" in against:
        say("every emitted q is the frozen one" if against["same_q"] else "changed: the emitted q")


def _figure(estimate: dict[str, Any]) -> str:
    interval = "one cluster" if estimate["low"] is None else f"{estimate['low']:.3f}, {estimate['high']:.3f}"
    return f"{estimate['mean']:.3f} [{interval}]"
