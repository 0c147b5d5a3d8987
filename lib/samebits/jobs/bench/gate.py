"""The regression gate: each benchmark's ratio to its yardstick, against the baseline of this GPU or processor model."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from samebits.core.files.documents import validated
from samebits.core.verdict import Outcome, Result, Status
from samebits.harness.workload import Workload
from samebits.jobs.bench.baselines import Baseline, Entry

MARGIN = 0.05
GROUP = "gate"
_STANDARD_ERRORS = 2
_NEVER_SURER_THAN = 0.005
_PARTS = 5
_USUAL_DRIFT = 0.05
_RUNS_BEFORE_EACH_JUDGING = (1, 3, 7, 15)
# A larger speedup is more likely other work, or a damaged baseline.
_MOST_SPEEDUP, _MOST_SPEEDUP_OF_UNKNOWN_WORK = 1000, 2
UNKNOWN_WORK = "its baseline is of version 1, which does not record what was timed"


def timing_of(blocks: Sequence[Sequence[tuple[float, float]]]) -> dict[str, float]:
    """Returns the ratio of the subject's time to the yardstick's, and the standard error of its logarithm.

    Other processes only ever add time, and not to both sides alike, so each side counts with its 1st percentile.
    """

    def quiet(some: Sequence[Sequence[tuple[float, float]]]) -> list[float]:
        sides = zip(*(pair for block in some for pair in block), strict=True)
        return [statistics.quantiles(times, n=100, method="inclusive")[0] for times in sides]

    (ours, yardstick), parts = quiet(blocks), [quiet(blocks[first::_PARTS]) for first in range(_PARTS)]
    error = statistics.stdev(math.log(part[0] / part[1]) for part in parts) / math.sqrt(_PARTS)
    return {"seconds": ours, "yardstick_seconds": yardstick, "ratio": ours / yardstick, "error": error}


def pooled(runs: Sequence[Result]) -> Result:
    """Returns one result for what several processes measured. A failure in any one of them stands."""
    result = Result("bench", runs[0].scope, gaps=list(dict.fromkeys(gap for run in runs for gap in run.gaps)))
    for name in dict.fromkeys(name for run in runs for name in run.checks):
        absent = Outcome(GROUP, name, Status.NOT_RUN, "one of the processes did not measure it")
        outcomes = [run.checks.get(name, absent) for run in runs]
        worst = max(outcomes, key=lambda one: (one.status is Status.FAIL, one.status is not Status.PASS))
        timings = [outcome.facts["timing"] for outcome in outcomes if "timing" in outcome.facts]
        facts = (
            {"timing": _medians(timings), "workload": _common_workload(outcomes)} if len(timings) == len(runs) else {}
        )
        result.outcomes.append(replace(worst, facts=facts))
    return result


def _common_workload(outcomes: Sequence[Outcome]) -> Workload:
    """Returns the processes' workload, less its values if they differ, as weights that nothing seeds make them."""
    first, *others = (validated(Workload, outcome.facts["workload"], outcome.name) for outcome in outcomes)
    return replace(first, values=None) if any(other.departure_from(first) for other in others) else first


def _medians(timings: Sequence[dict[str, float]]) -> dict[str, float]:
    """Returns the medians of the half of the processes in which the yardstick was fastest.

    A busy neighbour can outlast several processes, and the subject's own time must have no say in which of them count.
    The factor 1.48 makes a median deviation comparable to a standard deviation.
    """
    quiet = sorted(timings, key=lambda timing: timing["yardstick_seconds"])[: len(timings) // 2 + 1]
    medians = {key: statistics.median(timing[key] for timing in quiet) for key in quiet[0]}
    deviations = [abs(math.log(timing["ratio"] / medians["ratio"])) for timing in quiet]
    return medians | {"spread": 1.48 * statistics.median(deviations), "processes": len(timings), "counted": len(quiet)}


def entries_of(result: Result) -> dict[str, Entry]:
    """Returns the baseline's entries for a pooled result that passed."""
    keys = ("ratio", "spread", "seconds", "yardstick_seconds")
    return {
        one.name: Entry(**{key: one.facts["timing"][key] for key in keys}, workload=one.facts["workload"])
        for one in result.outcomes
    }


def gated(measure: Callable[[], Result], baseline: Baseline | None) -> Result:
    """Adds processes while a time is in doubt, and judges all of them together. One alone never shows a regression."""
    runs: list[Result] = []
    for count in _RUNS_BEFORE_EACH_JUDGING:
        runs += [measure() for _ in range(count - len(runs))]
        result = pooled(runs)
        result.outcomes = judged(result.outcomes, baseline)
        statuses = {outcome.status for outcome in result.outcomes if "change" in outcome.facts.get("timing", {})}
        if statuses <= {Status.PASS} or (count > 1 and Status.FAIL in statuses):
            break
    return result


def judged(outcomes: list[Outcome], baseline: Baseline | None) -> list[Outcome]:
    """Returns the outcomes, each held to its entry, and one that did not run for each entry that none measured."""
    entries = {} if baseline is None else baseline.entries
    for outcome in outcomes:
        if outcome.status is Status.PASS:
            _judge(outcome, entries.get(outcome.name))
    lost = entries.keys() - {outcome.name for outcome in outcomes}
    message = "it is in the baseline, but was not measured: if it was renamed or removed, accept a new baseline"
    return [*outcomes, *(Outcome(GROUP, name, Status.NOT_RUN, message) for name in sorted(lost))]


def _judge(outcome: Outcome, entry: Entry | None) -> None:
    timing = outcome.facts.get("timing")
    if timing is None or entry is None:
        outcome.status = Status.NOT_RUN
        outcome.message = "it was not timed" if timing is None else "it has no baseline: `--accept` records one"
        return
    change = timing["ratio"] / entry.ratio
    if mismatch := _why_not_comparable(outcome.facts["workload"], entry, change):
        outcome.status, outcome.message = Status.NOT_RUN, f"{mismatch}; if that is as meant, accept a new baseline"
        return
    # A yardstick far from its own baseline means a busy or throttled machine, which the subject may not feel at all.
    pace = timing["yardstick_seconds"] / entry.yardstick_seconds
    drift = max(0, abs(math.log(pace)) - _USUAL_DRIFT)
    scatter = max(math.hypot(timing["error"], entry.spread), timing["spread"])
    error = scatter / math.sqrt((timing["counted"] + 1) / 2)  # a median counts for about half as many as a mean
    doubt = math.exp(_STANDARD_ERRORS * max(error, _NEVER_SURER_THAN) + drift)
    timing |= {"change": change, "lowest": change / doubt, "highest": change * doubt}
    figures = f"{change - 1:+.1%} beside its baseline ({change / doubt - 1:+.1%} to {change * doubt - 1:+.1%})"
    if change / doubt > 1 + MARGIN:
        outcome.status, outcome.message = Status.FAIL, f"regressed: its time is {figures}, and {MARGIN:+.0%} is allowed"
    elif change * doubt > 1 + MARGIN:
        outcome.status, outcome.message = Status.NOT_RUN, f"too noisy to tell: its time is {figures}"
        if drift:
            outcome.message += f"; its yardstick is {pace - 1:+.0%}, so the machine is busy, throttled or changed"
    if entry.workload is None:
        outcome.message = "; ".join(filter(None, [outcome.message, UNKNOWN_WORK]))


def _why_not_comparable(workload: Workload, entry: Entry, change: float) -> str | None:
    if entry.workload and (departure := workload.departure_from(entry.workload)):
        return f"it is not the work that its baseline timed: {departure}"
    if change > 1 + MARGIN:
        return None  # what follows only stands in the way of a pass
    if not 0.5 <= entry.ratio * entry.yardstick_seconds / entry.seconds <= 2:
        return "its baseline contradicts itself: the ratio is far from seconds / yardstick_seconds"
    if change < 1 / (_MOST_SPEEDUP if entry.workload else _MOST_SPEEDUP_OF_UNKNOWN_WORK):
        too_much = f"it is {1 / change:,.1f} times as fast as its baseline, too much to take for the same work"
        return too_much if entry.workload else f"{too_much}: {UNKNOWN_WORK}"
    return None
