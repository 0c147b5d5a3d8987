"""Runs the shipped suites in pytest processes that nothing of the user's can reach into."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samebits.core import paths
from samebits.core.verdict import OUTSIDE_SCOPE, Outcome, Result, Status
from samebits.core.workers import POLL_SECONDS, Event, Worker
from samebits.jobs.suites.plugin import name_of, rerun_command

_PYTEST_ENDED_NORMALLY = (0, 1, 5)  # all passed, some failed, none selected
# Otherwise malloc hands memory back between calls in only some processes, and that moves times by a tenth.
_STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass
class Lane:
    """One pytest process, and how far it has come."""

    arguments: Sequence[str]
    on_gpu: bool
    threads: int | None = None  # by default, torch chooses
    variables: Mapping[str, str] = field(default_factory=dict)
    file: str = ""  # by default, all the suites
    collected: list[str] = field(default_factory=list)
    reported: set[str] = field(default_factory=set)
    running: str | None = None
    process: dict[str, Any] | None = None  # its last report


@dataclass
class SuiteRun:
    result: Result
    scratch: Path
    patience: float
    on_tick: Callable[[], None] = lambda: None
    suites: Path = paths.SUITES
    lanes: list[Lane] = field(default_factory=list)
    outside_scope: set[str] = field(default_factory=set)

    def run(self, *lanes: Lane) -> None:
        """Run the lanes side by side, and add their outcomes to the result as they come."""
        self.lanes += lanes
        with ExitStack() as stack:
            active = [(lane, stack.enter_context(self._start(lane))) for lane in lanes]
            while active:
                time.sleep(POLL_SECONDS)
                for lane, worker in active:
                    for event in worker.poll():
                        self._take(lane, event)
                    if worker.ended:
                        self._close(lane, worker)
                active = [(lane, worker) for lane, worker in active if not worker.ended]
                self.on_tick()
        if lost := {node for lane in lanes for node in lane.collected}.difference(*(lane.reported for lane in lanes)):
            self.result.gaps.append(f"{len(lost)} of the checks did not run, because their process had ended")

    def _start(self, lane: Lane) -> Worker:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HYPOTHESIS_STORAGE_DIRECTORY": str(self.scratch)}
        environment.pop("PYTHONOPTIMIZE", None)  # it would strip assertions
        environment.pop("TRITON_INTERPRET", None)  # the kernels must run on the card
        environment.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or Inductor starts an interpreter for each ISA
        environment |= _STEADY_HEAP | dict(lane.variables)
        if lane.threads:
            environment["OMP_NUM_THREADS"] = str(lane.threads)
        own_folder = self.scratch / f"lane-{[id(other) for other in self.lanes].index(id(lane))}"
        arguments = [
            "-m", "pytest", "-c", os.devnull, f"--rootdir={self.suites}", f"--confcutdir={self.suites}",
            "-p", "samebits.jobs.suites.plugin", "-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider",
            "--import-mode=importlib", "--strict-markers", "--continue-on-collection-errors", "--tb=short", "-q",
            f"--basetemp={own_folder}", f"--benchmark-storage={self.scratch}", *lane.arguments,
            str(self.suites / lane.file),
        ]  # fmt: skip
        return Worker(lambda events: [*arguments, f"--samebits-events={events}"], self.patience, environment)

    def _take(self, lane: Lane, event: Event) -> None:
        match event["kind"]:
            case "collected":
                lane.collected = event["node_ids"]
            case "started":
                lane.running = event["node_id"]
            case "outcome":
                outcome = Outcome(**event["outcome"])
                if outcome.status is Status.NOT_RUN and outcome.message.startswith(OUTSIDE_SCOPE):
                    self.outside_scope.add(outcome.message.removeprefix(OUTSIDE_SCOPE))
                # Every lane collects every file, so each would report one that does not import.
                elif not any(event["node_id"] in other.reported for other in self.lanes):
                    self.result.outcomes.append(outcome)
                lane.reported.add(event["node_id"])
                lane.running = None
            case "finished":
                lane.process = event["process"]

    def _close(self, lane: Lane, worker: Worker) -> None:
        if lane.running:
            rerun = rerun_command(lane.running, lane.on_gpu)
            self.result.outcomes.append(Outcome(*name_of(lane.running), Status.FAIL, worker.cause_of_death(), rerun))
            lane.reported.add(lane.running)
        elif lane.process is None or worker.exit_code not in _PYTEST_ENDED_NORMALLY:
            self.result.outcomes.append(Outcome("pytest", "runs to its end", Status.FAIL, worker.cause_of_death()))
