"""Times the benchmarks in pytest processes, and holds them to a baseline or stores one."""

from __future__ import annotations

import shlex
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from samebits.core import paths
from samebits.core.errors import InputError
from samebits.core.files.atomic import write_atomically
from samebits.core.files.documents import serialize
from samebits.core.files.python_files import require_file
from samebits.core.machine.devices import require_first_gpu
from samebits.core.verdict import REFUSED, Result
from samebits.jobs.bench import gate
from samebits.jobs.bench.baselines import Baseline, Origin, baseline_path, read_baseline
from samebits.jobs.guard.solo import Guard
from samebits.jobs.receipt.writer import ReceiptWriter
from samebits.jobs.run import Run
from samebits.jobs.suites.run import PytestSession, suite_run

_RUNS_OF_A_BASELINE = {"cpu": 7, "cuda": 3}


def bench(
    run: Run, guard: Guard, file: str | None, baselines: Path, accept: bool, device: str | None, timeout: float
) -> None:
    if (device := run.choose_device(device)) is None:
        return
    result, kind, machine = run.result, require_first_gpu(device), run.result.facts["machine"]
    model = machine["processor"] if kind == "cpu" else machine["card"]["name"]
    path = baseline_path(baselines, model, file and require_file(file))
    origin = Origin.of(Path(file), baselines) if file else None
    result.scope += f" on {model}" + ", measured as the new baseline" * accept
    if accept:
        _require_writable(baselines)
    baseline = read_baseline(path, model, origin)  # also to accept, which must not replace that of another file
    if baseline and not accept and not all(entry.workload for entry in baseline.entries.values()):
        result.scope += ", against a baseline of version 1, which cannot show that the work is the same"
    one_run = partial(measure, file, kind, timeout, run.tick, run.writer)
    with run.guarded(guard, on_gpu=kind != "cpu"):
        if accept:
            measured = gate.pooled([one_run() for _ in range(_RUNS_OF_A_BASELINE[kind])])
        else:
            measured = gate.gated(one_run, baseline)
        # A workload holds values of the user's outputs, which have no place in a receipt.
        result.outcomes = [
            replace(one, facts={"timing": one.facts["timing"]} if one.facts else {}) for one in measured.outcomes
        ]
        result.gaps += measured.gaps
    options = ["--device", kind, "--baselines", str(baselines)]
    for outcome in result.failures:
        outcome.rerun = shlex.join(["samebits", "bench", *filter(None, [file]), *options])
    if accept and result:
        new = Baseline(model=model, file=origin, libraries=machine["libraries"], entries=gate.entries_of(measured))
        write_atomically(path, serialize(new))
        run.say(f"baseline: {path}")
    elif accept:
        result.gaps.append("no baseline was stored")


def measure(
    file: str | None,
    device: str,
    timeout: float,
    tick: Callable[[float, float], None],
    writer: ReceiptWriter | None = None,
) -> Result:
    """Returns the times from one pytest process, which no baseline has judged yet."""
    result = Result("bench", device)
    with suite_run(result, timeout, lambda: tick(len(result.outcomes), len(session.collected))) as suites:
        timings = suites.scratch / "benchmark.json"
        arguments = ["--samebits-benchmarks", file or str(paths.FIXTURES / "benchmarks.py"), device]
        # One thread: on shared cores, several wait for each other at random.
        arguments.append(f"--benchmark-json={timings}")
        session = PytestSession(arguments, device != "cpu", threads=1, files=["gate.py"])
        suites.run(session)
        if writer:
            writer.keep_benchmarks(timings)
    for outcome in result.outcomes:
        if outcome.message.startswith(REFUSED):
            raise InputError(outcome.message.removeprefix(REFUSED))
        outcome.name = outcome.name.removeprefix("time[").removesuffix("]")
    return result


def _require_writable(folder: Path) -> None:
    """Refuses a folder that cannot be written, before minutes are spent on measuring."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"--baselines needs a folder that can be written: {folder}: {error.strerror}") from error
