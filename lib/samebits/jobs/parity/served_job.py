"""Runs `samebits parity --as-served`. After a failure it starts further engines, with settings switched off."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from samebits.core.errors import InputError
from samebits.core.files.model_files import find_folder
from samebits.core.halving import needed_for
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import follow
from samebits.engine.served.check import LOGITS_GROUP
from samebits.engine.served.recording import GRAPH_REPLAYS
from samebits.engine.served.schedule import FEWEST_TOKENS
from samebits.engine.served.settings import COMPILATION, droppable, with_only
from samebits.jobs.parity.job import kernels_of, start_worker, usable_device
from samebits.jobs.parity.served_worker import ServedRequest
from samebits.jobs.run import Run

_STAGES = 4
_RANKS = [f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data", "prefill_context")]


@dataclass
class _Report:
    """What one child process found."""

    outcomes: list[Outcome] = field(default_factory=list)
    engine: dict[str, Any] | None = None
    fails: bool | None = None  # None if the schedule could not be run
    conditions: list[str] | None = None
    parting: str | None = None
    compared_by_layer: bool = False
    seconds: float | None = None
    process: dict[str, Any] | None = None


def check_as_served(run: Run, request: ServedRequest, timeout: float) -> None:
    if request.tokens is not None and request.tokens < FEWEST_TOKENS:
        raise InputError(f"--as-served needs --tokens of {FEWEST_TOKENS} or more")
    if sharded := [name for name, value in request.engine_arguments.items() if name in _RANKS and value != 1]:
        raise InputError(f"--as-served drives an engine with one rank, so it takes no {sharded[0]}")
    if (device := usable_device(run, request.device, request.dtype)) is None:
        return
    result, folder = run.result, find_folder(request.model, with_tokenizer=True)
    request = replace(request, model=str(folder), device=device)
    first = _follow(run, request, timeout)
    result.outcomes += first.outcomes
    run.record_processes(list(filter(None, [first.process])))
    if (engine := first.engine) is None:
        return
    result.facts |= {"engine": engine, "seconds_beyond_start": first.seconds and round(first.seconds, 1)}
    result.scope += (
        f", on {request.device} in {engine['dtype']}, with requests of up to {max(engine['requests'])} tokens"
    )
    result.scope += f"; switched on: {', '.join(engine['modes'] + engine['conditions'])}{kernels_of(engine)}"
    if result.failures:
        run.writer.update(result)  # the search may take minutes, and the failure stands whatever it finds
        result.facts["cause"] = cause = _Search(run, request, timeout, first, engine).cause()
        result.outcomes.append(Outcome(LOGITS_GROUP, "cause", Status.FAIL, _in_words(cause)))


def _follow(run: Run, request: ServedRequest, timeout: float) -> _Report:
    report, stages = _Report(), ["starting"]
    with start_worker("samebits.jobs.parity.served_worker", request, timeout) as child:
        for _, event in follow(child, on_tick=lambda: run.progress(len(stages) - 1, max(_STAGES, len(stages)))):
            match event["kind"]:
                case "stage":
                    stages.append(event["stage"])
                case "engine":
                    report.engine = event["facts"]
                case "outcome":
                    report.outcomes.append(Outcome(**event["outcome"]))
                case "judged":
                    report.seconds = event["seconds"]
                case "conditions":
                    report.fails, report.conditions = True, event["conditions"]
                case "tried":
                    report.fails = event["fails"]
                case "parting":
                    report.compared_by_layer, report.parting = True, event["site"]
                case "finished":
                    report.process = event["process"]
                    break
                case "ended":
                    report.outcomes.append(Outcome("engine", stages[-1], Status.FAIL, child.cause_of_death()))
                    if report.fails is None and report.engine is not None:
                        report.fails = True
    return report


class _Search:
    """Halves the settings that need a new engine. After a crash, those are the schedule's conditions too."""

    def __init__(
        self, run: Run, request: ServedRequest, timeout: float, first: _Report, engine: dict[str, Any]
    ) -> None:
        self._run, self._timeout = run, timeout
        self._request = replace(request, tokens=max(engine["requests"]), block_size=engine["block_size"])
        self._known_conditions = first.conditions or []
        self._open_conditions = engine["conditions"] if first.conditions is None else []
        self._suspects = [*self._open_conditions, *droppable(request.engine_arguments), *engine["modes"]]
        self._reports = {frozenset(self._suspects): first}

    def cause(self) -> dict[str, Any]:
        needed = needed_for(lambda on: bool(self._report(on).fails), self._suspects)
        last = self._report(needed)
        return {
            "settings": [*self._known_conditions, *needed],
            "repeats": bool(last.fails),
            "every_trial_ran": all(report.fails is not None for report in self._reports.values()),
            "compared_by_layer": last.compared_by_layer,
            "first_parting": last.parting,
            "engines": len(self._reports),
        }

    def _report(self, on: Collection[str]) -> _Report:
        if (key := frozenset(on)) not in self._reports:
            self._run.say(f"trying an engine with {_listed(on) or 'every setting off'}")
            conditions = [*self._known_conditions, *(name for name in self._open_conditions if name in on)]
            arguments = with_only(on, self._request.engine_arguments)
            try:
                trial = replace(self._request, engine_arguments=arguments, conditions=conditions)
                self._reports[key] = _follow(self._run, trial, self._timeout)
            except InputError:  # vLLM does not take one of the user's arguments without another
                self._reports[key] = _Report()
        return self._reports[key]


def _listed(names: Collection[str]) -> str:
    return " and ".join(names)


def _in_words(cause: dict[str, Any]) -> str:
    settings = cause["settings"]
    if not cause["repeats"]:
        return f"the failure comes and goes, so it was not traced to a setting (the last suspects: {_listed(settings)})"
    if not settings:
        lines = ["no setting makes the difference: it fails in an eager engine, with each request alone"]
    elif len(settings) == 1:
        lines = [f"the setting that makes the difference: {settings[0]}"]
    else:
        lines = [f"the settings that make the difference, together: {_listed(settings)}"]
    if not cause["every_trial_ran"]:
        lines.append("some engines did not run, so a setting may be named only because the engine needs it")
    if cause["first_parting"]:
        lines.append(f"in an eager engine, the sides first part at {cause['first_parting']}")
    elif {COMPILATION, GRAPH_REPLAYS} & set(settings):
        lines.append("an eager engine does not show it, so no layer can be named")
    elif cause["compared_by_layer"]:
        lines.append("by layer, no one site is outside its limit")
    else:
        lines.append("it could not be compared by layer")
    return "\n".join(lines)
