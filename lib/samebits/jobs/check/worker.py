"""The child processes that import users' files, serve forks of themselves, and judge subjects.

Usage: `python -m samebits.jobs.check.worker EVENTS_FILE TASK ASSIGNMENTS`, with a task from the end of this file.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import samebits.contracts  # noqa: F401 (so that a fork has them)
from samebits.core.errors import InputError
from samebits.core.files.python_files import user_source_digest
from samebits.core.forks import serve_forks, take_requests, unshareable_state
from samebits.core.machine.identity import describe_process
from samebits.core.workers import Reporter, keep_freed_memory
from samebits.harness.adapter import Adapter
from samebits.harness.judge import Assignment, Judge
from samebits.jobs.check.targets import chosen_subjects, is_a_library


def judge_all(reporter: Reporter, assignments: list[Assignment]) -> None:
    """Judges the subjects in turn, until one of them poisons the CUDA context."""
    keep_freed_memory()
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, other programs are spared
    for assignment in assignments:
        source = str(assignment.file)
        subject = chosen_subjects(source, assignment.name)[assignment.name]
        if isinstance(subject, Adapter):
            if reason := subject.why_outside_scope(assignment.device):
                reporter.send("begun", checks=[], crashes={}, facts={"outside_scope": reason})
                reporter.send("judged", facts={}, process=None)
                continue
            subject = subject.subject_on(assignment.device)
        judge = Judge(
            subject, assignment, lambda case: reporter.send("case", case=case), reporter.beat,
            lambda running: reporter.send("oracle", running=running),
        )  # fmt: skip
        reporter.send(
            "begun", checks=[check.name for check in judge.checks],
            crashes={key: known.crash for key, known in judge.known_failures.items() if known.crash},
            facts={"behaviour_only": True} if subject.behaviour_only else {},
        )  # fmt: skip
        for outcome in judge.outcomes():
            reporter.send("outcome", outcome=asdict(outcome))
        facts = judge.digests() | ({} if is_a_library(source) else {"source": user_source_digest(source)})
        reporter.send("judged", facts=facts, process=describe_process())
        if judge.context_poisoned:
            return


def serve(reporter: Reporter, assignments: list[Assignment]) -> None:
    """Serves forks that have torch and the harness. Triton is not imported, so a file can still set it up."""
    serve_forks(take_requests())


def serve_with_dynamo(reporter: Reporter, assignments: list[Assignment]) -> None:
    requests, before = take_requests(), unshareable_state()
    _import_dynamo()
    reporter.send("imported", serves=(serves := unshareable_state() == before))
    if serves:
        serve_forks(requests)


def open_source(reporter: Reporter, assignments: list[Assignment]) -> None:
    """Imports a file or a library's adapters, and names the subjects that were asked for.

    If there are several, and copies of this process would be independent, it serves forks. Otherwise it judges the
    first subject itself, so that the import was not in vain.
    """
    (asked,), requests = assignments, take_requests()
    source, before, setup = str(asked.file), unshareable_state(), _triton_setup()
    subjects = chosen_subjects(source, asked.name or None)
    keeps_setup = _triton_setup() == setup
    if serves := len(subjects) > 1 and unshareable_state() == before:
        _import_dynamo()
        serves = unshareable_state() == before
    reporter.send("imported", serves=serves, names=list(subjects), keeps_setup=keeps_setup, process=describe_process())
    if serves:
        serve_forks(requests)
    judge_all(reporter, [replace(asked, name=next(iter(subjects)))])


def _import_dynamo() -> None:
    """torch imports it, and with it Triton, when samebits first watches a subject's allocations. It takes a second."""
    import_module("torch._dynamo")


def _triton_setup() -> tuple[object, ...]:
    """Returns what decides which Triton is imported, and how it works."""
    spec = find_spec("triton")
    return dict(os.environ), spec and spec.origin


_TASKS = {"judge": judge_all, "open": open_source, "serve": serve, "serve-with-dynamo": serve_with_dynamo}

if __name__ == "__main__":
    events = Reporter(sys.argv[1])
    try:
        _TASKS[sys.argv[2]](events, [Assignment(**fields) for fields in json.loads(sys.argv[3])])
    except InputError as refusal:
        events.send("refused", message=str(refusal))
    signal.alarm(5)  # a subject's stray threads must not keep the process alive
