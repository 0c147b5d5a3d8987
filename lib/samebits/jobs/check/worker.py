"""The child process that imports users' files and judges their subjects."""

from __future__ import annotations

import json
import signal
import sys
import types
from dataclasses import asdict, replace
from functools import cache

from samebits.core.errors import InputError
from samebits.core.files.python_files import import_file, user_source_digest
from samebits.core.machine.identity import describe_process
from samebits.core.workers import Reporter
from samebits.harness.judge import Job, Judge
from samebits.harness.subject import Subject


def subjects_in(module: types.ModuleType, file: str, chosen: str | None) -> dict[str, Subject]:
    found = {name: value for name, value in vars(module).items() if isinstance(value, Subject)}
    if not found:
        raise InputError(f"{file} has no subject: assign a samebits.Subject or a contract to a module-level variable")
    if chosen is not None and chosen not in found:
        raise InputError(f"{file} has no subject named {chosen!r}; it has {', '.join(found)}")
    return found if chosen is None else {chosen: found[chosen]}


def serve(reporter: Reporter, jobs: list[Job]) -> None:
    """A job with no name takes its file's first subject, and tells the parent of the others."""
    module_of = cache(import_file)
    for job in jobs:
        file = str(job.file)
        try:
            subjects = subjects_in(module_of(file), file, job.name or None)
        except InputError as error:
            reporter.send("refused", message=str(error))
            return
        name = next(iter(subjects))
        judge = Judge(
            subjects[name], replace(job, name=name), lambda case: reporter.send("case", case=case), reporter.beat
        )
        reporter.send("begun", names=list(subjects), checks=[check.name for check in judge.checks])
        for outcome in judge.outcomes():
            reporter.send("outcome", outcome=asdict(outcome))
        reporter.send("judged", source=user_source_digest(file), process=describe_process())
        if judge.context_poisoned:
            return


if __name__ == "__main__":
    serve(Reporter(sys.argv[1]), [Job(**job) for job in json.loads(sys.argv[2])])
    signal.alarm(5)  # a subject's stray threads must not keep the process alive
