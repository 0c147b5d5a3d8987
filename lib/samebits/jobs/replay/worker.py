"""The child process of a replay, so that a drafter that crashes, hangs or exits still gets a verdict."""

from __future__ import annotations

import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from samebits.core.errors import DamagedData, InputError, explain, shortage
from samebits.core.files.documents import parse
from samebits.core.machine.identity import describe_process
from samebits.core.verdict import Outcome, Result, Status
from samebits.core.workers import Reporter
from samebits.inference.draft.distribution import require_policy
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay.drafters import is_function, load_drafter
from samebits.jobs.replay.freezing import Frozen
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.run import INTACT, Replay
from samebits.jobs.replay.scoring import Policy
from samebits.jobs.replay.task import Task


def serve(reporter: Reporter, task: Task) -> None:
    result, frozen = Result("replay", ""), None
    try:
        frozen = _replay(reporter, task, result)
    except DamagedData as damage:
        result.outcomes.append(Outcome("replay", INTACT, Status.FAIL, str(damage)))
    except (InputError, OSError) as error:
        reporter.send("refused", message=explain(error))
        return
    except Exception as error:
        traceback.print_exc()
        lack = shortage(error)
        result.gaps.append(f"{lack}; a lower --batch-size may help" if lack else f"samebits itself failed: {error!r}")
    reporter.send("result", result=asdict(result))
    reporter.send("finished", frozen=frozen and asdict(frozen), process=describe_process())


def _replay(reporter: Reporter, task: Task, result: Result) -> Frozen | None:
    capture = Capture(Path(task.capture).absolute())  # a drafter may change the current folder
    temperature = capture.manifest.temperature if task.temperature is None else task.temperature
    require_policy(task.top_k, temperature)
    population = Population.of(capture.sequences, task.split, task.stride, task.depth)
    reporter.send("loading", is_users_code=is_function(task.drafter))
    drafter = load_drafter(task.drafter, capture.manifest.target, task.device, task.dtype)
    reporter.send("loading", is_users_code=False)

    def progress(done: int, total: int) -> None:
        if not done:
            reporter.send("result", result=asdict(result))
        reporter.send("progress", done=done, total=total)

    replay = Replay(capture, population, task.split, Policy(task.stride, task.depth, task.top_k, temperature), drafter)
    return replay.run(
        result, task.device, task.batch_size,
        limit=task.limit, against=task.against, allowed_drop=task.allowed_drop, progress=progress,
    )  # fmt: skip


if __name__ == "__main__":
    events, task_file = sys.argv[1], Path(sys.argv[2])
    serve(Reporter(events), parse(Task, task_file.read_bytes(), task_file))
    signal.alarm(5)  # a drafter's stray threads must not keep the process alive
