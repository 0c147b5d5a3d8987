"""Scores a drafter in a child process under the solo guard, and freezes the run if that was asked for."""

from __future__ import annotations

import signal
from dataclasses import replace
from pathlib import Path

from samebits.core.errors import InputError
from samebits.core.files.atomic import write_atomically
from samebits.core.files.documents import serialize, validated
from samebits.core.text import show_output
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import Event, Worker, follow
from samebits.jobs.guard.solo import Guard
from samebits.jobs.replay.freezing import Frozen, read_frozen
from samebits.jobs.replay.run import EMITS
from samebits.jobs.replay.task import Task
from samebits.jobs.run import Run


def replay(
    run: Run, guard: Guard, task: Task, device: str | None, freeze: Path | None, against: Path | None, timeout: float
) -> None:
    if not 0 <= task.allowed_drop <= 100:
        raise InputError(f"--allow-drop is a percentage from 0 to 100, not {task.allowed_drop}")
    if freeze:
        _require_freezable(freeze, task.limit)
    task = replace(task, against=read_frozen(against) if against else None)
    if (chosen := run.choose_device(device)) is None:
        return

    def arguments(events: str) -> list[str]:
        (file := Path(events).with_name("task.json")).write_bytes(serialize(replace(task, device=chosen)))
        return ["-m", "samebits.jobs.replay.worker", events, str(file)]

    with run.guarded(guard, on_gpu=chosen != "cpu"), Worker(arguments, timeout) as worker:
        finished = _follow(run, worker)
    if finished:
        run.record_processes([finished["process"]])
    if freeze and finished and finished["frozen"] and run.result:
        write_atomically(freeze, serialize(validated(Frozen, finished["frozen"], "the run")), overwrite=False)
        run.say(f"frozen in {freeze}")
    elif freeze:
        run.say("nothing was frozen, because the run did not pass")


def _follow(run: Run, worker: Worker) -> Event | None:
    """Keeps the run's result up with the worker's. Returns its last event, or None if it died before that."""
    result, finished, in_the_drafter = run.result, None, False
    progress = {"done": 0, "total": 0}
    try:
        for _, event in follow(worker, on_tick=lambda: run.tick(**progress)):
            if event["kind"] == "loading":
                in_the_drafter = event["is_users_code"]
            elif event["kind"] == "result":
                result.outcomes = [Outcome(**outcome) for outcome in event["result"]["outcomes"]]
                result.gaps += [gap for gap in event["result"]["gaps"] if gap not in result.gaps]
                result.facts |= event["result"]["facts"]
            elif event["kind"] == "progress":
                progress.update(done=event["done"], total=event["total"])
                result.facts["replay"]["anchors_scored"], in_the_drafter = event["done"], True
            elif event["kind"] == "finished":
                finished = event
    except BaseException:
        show_output("the drafter printed", worker.output())
        raise
    if finished:
        show_output("the drafter printed", worker.output())
        return finished
    place = "after {done:,} of {total:,} anchors".format(**progress) if progress["total"] else "before any anchor"
    death = f"the drafter's process ended {place}: {worker.cause_of_death()}"
    # SIGKILL comes from outside, as when the system runs out of memory.
    if in_the_drafter and worker.exit_code != -signal.SIGKILL:
        result.outcomes.append(Outcome("replay", EMITS, Status.FAIL, death))
    else:
        result.gaps.append(death)
    return None


def _require_freezable(file: Path, limit: int | None) -> None:
    if limit is not None:
        raise InputError("--freeze records a whole population, so it cannot go with --limit")
    if file.exists():
        raise InputError(f"{file} exists, and --freeze never overwrites: delete it, or compare with --against")
    file.parent.mkdir(parents=True, exist_ok=True)
