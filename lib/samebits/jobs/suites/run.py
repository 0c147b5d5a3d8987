"""Runs the shipped suites in pytest processes that nothing of the user's can reach into."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from _pytest.mark.expression import Expression  # pytest has no public parser of -k

from samebits.core import paths
from samebits.core.errors import InputError
from samebits.core.scratch import scratch_folder
from samebits.core.text import show_output
from samebits.core.verdict import OUTSIDE_SCOPE, Outcome, Result, Status
from samebits.core.workers import Event, Worker, follow_all
from samebits.jobs.suites.plugin import name_of

_PYTEST_ENDED_NORMALLY = (0, 1, 5)  # all passed, some failed, none selected
# Otherwise malloc hands memory back between calls in only some processes, and that moves times by a tenth.
_STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass
class PytestSession:
    """One pytest process, and how far it has come."""

    arguments: Sequence[str]
    on_gpu: bool
    threads: int | None = None  # by default, torch chooses
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Sequence[str] = ("",)  # by default, all the suites
    collected: list[str] = field(default_factory=list)
    reported: set[str] = field(default_factory=set)
    running: str | None = None
    unclaimed: int | None = None  # how many batches were left after the last one that it claimed
    ended: bool = False
    process: dict[str, Any] | None = None  # its last report


@dataclass
class SuiteRun:
    """Pytest sessions that add their outcomes to one result. They exchange files through `scratch`."""

    result: Result
    scratch: Path
    timeout: float
    on_tick: Callable[[], None] = lambda: None
    suites: Path = paths.SUITES
    sessions: list[PytestSession] = field(default_factory=list)
    outside_scope: set[str] = field(default_factory=set)
    files_with_benchmarks: set[str] = field(default_factory=set)  # which the sessions left out
    short_of_memory: list[tuple[PytestSession, str, Outcome]] = field(default_factory=list)

    def run(self, *sessions: PytestSession, successor: Callable[[], PytestSession | None] = lambda: None) -> None:
        """Runs the sessions side by side, and adds their outcomes to the result as they come.

        Whenever one ends, `successor` may give another to take its place.
        """
        first = len(self.sessions)
        with ExitStack() as stack:
            session_of: dict[Worker, PytestSession] = {}

            def start(session: PytestSession) -> None:
                self.sessions.append(session)
                session_of[stack.enter_context(self._start(session))] = session

            for session in sessions:
                start(session)
            for worker, event in follow_all(session_of, on_tick=self.on_tick):
                self._take(session_of[worker], worker, event)
                if event["kind"] == "ended" and (another := successor()):
                    start(another)
        ran = self.sessions[first:]
        if lost := {node for one in ran for node in one.collected}.difference(*(one.reported for one in ran)):
            self.result.gaps.append(f"{len(lost)} of the checks did not run, because their process had ended")

    def repeat_alone_what_ran_short(self) -> None:
        """Runs the checks that ran out of memory again, with no other session beside them."""
        short, self.short_of_memory = self.short_of_memory, []
        alike: dict[tuple[str, ...], list[str]] = {}
        for session, node_id, outcome in short:
            self.result.outcomes.remove(outcome)
            session.reported.discard(node_id)
            alike.setdefault(tuple(session.arguments), []).append(node_id)
        for arguments, node_ids in alike.items():
            earlier = next(session for session, node_id, _ in short if node_id in node_ids)
            kept = [word for word in arguments if not word.startswith("--samebits-claims")]
            only = [f"--samebits-only={node_id}" for node_id in node_ids]
            self.run(PytestSession([*kept, *only], earlier.on_gpu, earlier.threads, earlier.variables))

    def _start(self, session: PytestSession) -> Worker:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HYPOTHESIS_STORAGE_DIRECTORY": str(self.scratch)}
        environment.pop("PYTHONOPTIMIZE", None)  # it would strip assertions
        environment.pop("TRITON_INTERPRET", None)  # the kernels must run on the GPU
        environment.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or Inductor starts an interpreter for each ISA
        environment |= _STEADY_HEAP | dict(session.variables)
        if session.threads:
            environment["OMP_NUM_THREADS"] = str(session.threads)
        arguments = [
            "-m", "pytest", "-c", os.devnull, f"--rootdir={self.suites}", f"--confcutdir={self.suites}",
            "-p", "samebits.jobs.suites.plugin", "-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider",
            "--import-mode=importlib", "--strict-markers", "--continue-on-collection-errors", "--tb=short", "-q",
            "-p", "no:faulthandler", f"--benchmark-storage={self.scratch}", *session.arguments,
            *(str(self.suites / file) for file in session.files),
        ]  # fmt: skip
        return Worker(lambda events: [*arguments, f"--samebits-events={events}"], self.timeout, environment)

    def _take(self, session: PytestSession, worker: Worker, event: Event) -> None:
        match event["kind"]:
            case "collected":
                session.collected = event["node_ids"]
            case "benchmarks":
                self.files_with_benchmarks.update(event["files"])
            case "claimed":
                session.unclaimed = event["unclaimed"]
            case "started":
                session.running = event["node_id"]
            case "outcome":
                outcome = Outcome(**event["outcome"])
                if outcome.status is Status.NOT_RUN and outcome.message.startswith(OUTSIDE_SCOPE):
                    self.outside_scope.add(outcome.message.removeprefix(OUTSIDE_SCOPE))
                # Every session collects every file, so each would report one that does not import.
                elif not any(event["node_id"] in other.reported for other in self.sessions):
                    self._add(session, event["node_id"], outcome)
                    show_output(f"{outcome.group}: {outcome.name} printed", event["printed"])
                session.reported.add(event["node_id"])
                session.running = None
            case "finished":
                session.process = event["process"]
            case "ended":
                session.ended = True
                self._close(session, worker)

    def _add(self, session: PytestSession, node_id: str, outcome: Outcome) -> None:
        if outcome.status is Status.FAIL and "::" in node_id:
            outcome.rerun = rerun_command(node_id, session.on_gpu)
        if outcome.status is Status.NOT_RUN and "out of memory" in outcome.message:
            self.short_of_memory.append((session, node_id, outcome))
        self.result.outcomes.append(outcome)

    def _close(self, session: PytestSession, worker: Worker) -> None:
        """Fails the check that was running, or else the session itself, if its process ended too soon."""
        if session.running:
            self._add(
                session, session.running, Outcome(*name_of(session.running), Status.FAIL, worker.cause_of_death())
            )
            session.reported.add(session.running)
        elif session.process is None or worker.exit_code not in _PYTEST_ENDED_NORMALLY:
            self.result.outcomes.append(Outcome("pytest", "runs to its end", Status.FAIL, worker.cause_of_death()))


@contextmanager
def suite_run(result: Result, timeout: float, on_tick: Callable[[], None] = lambda: None) -> Iterator[SuiteRun]:
    """Yields a run of the shipped suites, with a scratch folder that lasts as long as the block."""
    with scratch_folder() as scratch:
        yield SuiteRun(result, scratch, timeout, on_tick)


def rerun_command(node_id: str, on_gpu: bool) -> str:
    """Returns the command that runs this check alone. `-k` could not: it matches parts of names, without spaces."""
    return shlex.join(["samebits", "card", "--device", "cuda" if on_gpu else "cpu", "--only", node_id])


def require_valid_filter(keyword: str) -> None:
    try:
        Expression.compile(keyword)
    except Exception as error:  # its type differs between pytest's releases
        raise InputError(f"-k {keyword!r} is not a pytest expression: {error}") from error
