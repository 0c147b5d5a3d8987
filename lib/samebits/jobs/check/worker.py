"""The child process that imports users' files and judges their subjects."""

from __future__ import annotations

import json
import signal
import sys
from dataclasses import asdict, replace

from samebits.core.errors import InputError
from samebits.core.files.python_files import user_source_digest
from samebits.core.machine.identity import describe_process
from samebits.core.workers import Reporter
from samebits.harness.adapter import Adapter
from samebits.harness.judge import Assignment, Judge
from samebits.jobs.check.targets import chosen_subjects, is_a_library


def serve(reporter: Reporter, assignments: list[Assignment]) -> None:
    """An assignment with no name takes its file's first subject, and tells the parent of the others."""
    for assignment in assignments:
        source = str(assignment.file)
        subjects = chosen_subjects(source, assignment.name or None)
        name, subject = next(iter(subjects.items()))
        if isinstance(subject, Adapter):
            if reason := subject.why_outside_scope(assignment.device):
                reporter.send("begun", names=list(subjects), checks=[], crashes={}, facts={"outside_scope": reason})
                reporter.send("judged", facts={}, process=None)
                continue
            subject = subject.subject_on(assignment.device)
        judge = Judge(
            subject, replace(assignment, name=name), lambda case: reporter.send("case", case=case), reporter.beat,
            lambda running: reporter.send("oracle", running=running),
        )  # fmt: skip
        reporter.send(
            "begun", names=list(subjects), checks=[check.name for check in judge.checks],
            crashes={key: known.crash for key, known in judge.known_failures.items() if known.crash},
            facts={"behaviour_only": True} if subject.behaviour_only else {},
        )  # fmt: skip
        for outcome in judge.outcomes():
            reporter.send("outcome", outcome=asdict(outcome))
        facts = judge.digests() | ({} if is_a_library(source) else {"source": user_source_digest(source)})
        reporter.send("judged", facts=facts, process=describe_process())
        if judge.context_poisoned:
            return


if __name__ == "__main__":
    events = Reporter(sys.argv[1])
    try:
        serve(events, [Assignment(**fields) for fields in json.loads(sys.argv[2])])
    except InputError as refusal:
        events.send("refused", message=str(refusal))
    signal.alarm(5)  # a subject's stray threads must not keep the process alive
