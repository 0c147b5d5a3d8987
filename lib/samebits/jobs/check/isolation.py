"""Judges subjects in child processes, side by side, so that a crash or a hang costs one verdict and no more."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from samebits.core.errors import InputError
from samebits.core.machine.capacity import processes_that_fit
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import POLL_SECONDS, Event, Worker
from samebits.harness.judge import Assignment
from samebits.jobs.check.company import is_in_doubt, settled
from samebits.jobs.check.judgements import Judgement, Reports, after_a_known_crash
from samebits.jobs.check.launch import IMPORT_SECONDS, start_fork

# What a subject is expected to need, besides its file's own. One that runs short is judged again, alone.
_HOST_BYTES, _GPU_BYTES = 3 << 30, 5 << 30


@dataclass(eq=False)
class _Trial:
    """One subject on its way to a judgement. It takes a process, and a further one after each known crash."""

    assignment: Assignment
    reports: Reports | None = None  # of the process now running
    earlier: list[Outcome] = field(default_factory=list)  # from before a known crash
    had_company: bool = False
    last: Judgement | None = None  # from the latest process
    judgement: Judgement | None = None  # once its last process has ended


class Isolation:
    """Judges the subjects of one file or library, each in a fork of `server`. No process outlasts the `with` block."""

    def __init__(self, server: Worker, timeout: float, on_tick: Callable[[], None] = lambda: None) -> None:
        self._server, self._timeout, self._on_tick = server, timeout, on_tick
        self._servers = ExitStack()
        self._trials: list[_Trial] = []
        self._running: list[_Trial] = []
        self.jobs = 1

    def judge(self, asked: Assignment, jobs: int | None = None) -> Iterator[Judgement]:
        """Yields a judgement for each subject that was asked for, in the file's order. `jobs` run at a time."""
        printed = self._open(asked, jobs)
        waiting = deque(trial for trial in self._trials if trial.reports is None)
        for trial in self._trials:
            while trial.judgement is None or (is_in_doubt(trial.judgement) and (waiting or self._running)):
                while waiting and len(self._running) < self.jobs:
                    self._start(waiting.popleft())
                self._tick()
            if is_in_doubt(trial.judgement):
                trial.judgement = settled(trial.judgement, trial.assignment, self._judge_alone)
                trial.judgement.had_company = False
            if trial.judgement.refusal:
                raise InputError(trial.judgement.refusal)
            trial.judgement.printed, printed = printed + trial.judgement.printed, ""
            yield trial.judgement

    def progress(self) -> tuple[float, int]:
        """Returns how many subjects are done, with a fraction for those that are running, and how many there are."""
        begun = [trial.reports.current for trial in self._running if trial.reports and trial.reports.current]
        fractions = sum(len(judgement.outcomes) / (len(judgement.planned) + 1) for judgement in begun)
        return sum(trial.judgement is not None for trial in self._trials) + fractions, len(self._trials)

    def outcomes_so_far(self) -> list[Outcome]:
        """Returns what is known if the run ends now. A failure that has yet to be confirmed is not."""
        known = []
        for trial in self._trials:
            if judgement := trial.judgement or trial.last or (trial.reports and trial.reports.current):
                in_doubt = is_in_doubt(judgement if trial.judgement else replace(judgement, had_company=self.jobs > 1))
                known += [one for one in judgement.outcomes if not (in_doubt and one.status is Status.FAIL)]
        return known

    def _open(self, asked: Assignment, jobs: int | None) -> str:
        """Imports the file, lists its subjects, and chooses the server for them. Returns what the import printed."""
        opener = self._servers.enter_context(start_fork(self._server, "open", [asked], self._timeout))
        imported, *later = _from_the_import(opener, str(asked.file))
        self._trials = [_Trial(replace(asked, name=name, crashes_seen={})) for name in imported["names"]]
        own = imported["process"]
        fitting = processes_that_fit(
            asked.device, _HOST_BYTES + own["peak_resident_bytes"], _GPU_BYTES + own["peak_card_bytes"]
        )
        self.jobs = min(jobs or fitting, len(self._trials))
        if imported["serves"]:
            self._server = opener
            return opener.output()
        first = self._trials[0]
        first.reports = Reports(opener, [first.assignment], self._timeout)
        self._running.append(first)
        self._advance(first, first.reports.read(later))
        if len(self._trials) > 2 and imported["keeps_setup"]:
            self._server = self._servers.enter_context(with_dynamo(self._server, asked))
        return ""

    def _start(self, trial: _Trial, rest: Assignment | None = None) -> None:
        assignments = [rest or trial.assignment]
        trial.reports = Reports(
            start_fork(self._server, "judge", assignments, self._timeout), assignments, self._timeout
        )
        self._running.append(trial)

    def _tick(self) -> None:
        time.sleep(POLL_SECONDS)
        for trial in (running := self._running[:]):
            assert trial.reports
            trial.had_company |= len(running) > 1
            self._advance(trial, trial.reports.poll(sharers=len(running)))
        self._on_tick()

    def _advance(self, trial: _Trial, completed: list[Judgement]) -> None:
        """Takes in the judgement, if there is one. The trial counts as running until its process has let go of all."""
        for judgement in completed:
            judgement.outcomes[:0], trial.last = trial.earlier, judgement
        if not (trial.reports and trial.reports.worker.ended and (last := trial.last)):
            return
        self._running.remove(trial)
        trial.reports.worker.close()
        if rest := after_a_known_crash(last):
            trial.earlier, trial.last = [outcome for outcome in last.outcomes if outcome.name in rest.checks_done], None
            self._start(trial, rest)
        else:
            trial.judgement, last.had_company = last, trial.had_company

    def _judge_alone(self, assignment: Assignment) -> Judgement:
        self._start(trial := _Trial(assignment))
        while trial.judgement is None:
            self._tick()
        return trial.judgement

    def __enter__(self) -> Isolation:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._servers:
            for trial in self._running:
                assert trial.reports
                self._servers.callback(trial.reports.worker.close)


@contextmanager
def with_dynamo(server: Worker, first: Assignment) -> Iterator[Worker]:
    """Yields a fork of the server that has imported torch's compiler too, or else the server, if that is safer."""
    with start_fork(server, "serve-with-dynamo", [first], IMPORT_SECONDS) as fork:
        yield fork if _from_the_import(fork, "torch")[0]["serves"] else server


def _from_the_import(worker: Worker, source: str) -> list[Event]:
    """Waits for the worker's `imported` event. Returns it, and any that came with it."""
    while not worker.ended:
        time.sleep(POLL_SECONDS)
        if events := worker.poll():
            if events[0]["kind"] == "refused":
                raise InputError(events[0]["message"])
            return events
    raise InputError(f"{source} does not import: {worker.cause_of_death()}")


def judge_in_turn(server: Worker, assignments: Sequence[Assignment], timeout: float) -> Iterator[Judgement]:
    """Yields a judgement for each assignment. They share one fork of `server` until it dies, which saves time."""
    while assignments:
        with start_fork(server, "judge", assignments, timeout) as worker:
            reports = Reports(worker, assignments, timeout)
            while not worker.ended:
                time.sleep(POLL_SECONDS)
                for judgement in reports.poll():
                    if judgement.refusal:
                        raise InputError(judgement.refusal)
                    yield judgement
        assignments = reports.waiting
