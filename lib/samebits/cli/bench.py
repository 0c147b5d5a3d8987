"""`samebits bench`."""

from __future__ import annotations

import json
import shlex
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar, say
from samebits.core.errors import InputError
from samebits.core.verdict import Result, Status

if TYPE_CHECKING:
    from samebits.jobs.receipt.writer import ReceiptWriter

_RUNS_OF_A_BASELINE = {"cpu": 7, "cuda": 3}


def bench(
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A Python file of your Subjects or Benchmarks. [default: samebits' own]"),
    ] = None,
    baselines: Annotated[Path, typer.Option(metavar="DIR", help="Where baselines are kept.")] = Path("baselines"),
    accept: Annotated[bool, typer.Option("--accept", help="Measure a new baseline, and store it.")] = False,
    device: options.Device = None,
    out: options.Out = Path("reports/bench"),
    config: options.Config = None,
    lock_fd: options.LockDescriptor = None,
    timeout: options.Timeout = 600,
) -> None:
    """Time the benchmarks, and fail on a regression against this card model's baseline."""
    from samebits.cli.judging import Watch, judging

    with judging("bench", file or "samebits' own benchmarks", out) as (result, writer):
        from samebits.core.files.python_files import require_file
        from samebits.core.machine.devices import choose_device, require_first_card
        from samebits.core.machine.identity import describe_machine, source_digests
        from samebits.jobs.bench import gate
        from samebits.jobs.guard.lock import NotSolo
        from samebits.jobs.guard.settings import read_settings
        from samebits.jobs.guard.solo import Guard

        choice, watch = choose_device(device), Watch(Guard(read_settings(config), lock_fd), result, writer)
        result.gaps += filter(None, [choice.gap])
        if choice.device is None:
            raise NotSolo(result.gaps.pop())
        kind, machine = require_first_card(choice.device), describe_machine(choice.device)
        model = machine["processor"] if kind == "cpu" else machine["card"]["name"]
        path = gate.baseline_path(baselines, model, file and require_file(file))
        result.scope += f" on {model}" + ", measured as the new baseline" * accept
        result.facts = {"machine": machine, "source": source_digests()}
        if accept:
            _require_writable(baselines)
        baseline = None if accept else gate.read_baseline(path, model)
        one_run = partial(measure, file, kind, timeout, watch.tick, writer)
        with watch.holding(on_gpu=kind != "cpu"):
            if accept:
                measured = gate.pooled([one_run() for _ in range(_RUNS_OF_A_BASELINE[kind])])
            else:
                measured = gate.gated(one_run, baseline)
            result.outcomes, result.gaps = measured.outcomes, result.gaps + measured.gaps
        for outcome in result.failures:
            outcome.rerun = shlex.join(
                ["samebits", "bench", *filter(None, [file]), "--device", kind, "--baselines", str(baselines)]
            )
        _show(result)
        if accept and result:
            _store(path, model, machine["libraries"], result)
            say(f"baseline: {path}")
        elif accept:
            result.gaps.append("no baseline was stored")


def measure(
    file: str | None, device: str, patience: float, on_tick: Callable[[], None], writer: ReceiptWriter | None = None
) -> Result:
    """One pytest process. Its outcomes hold times, which no baseline has judged yet."""
    from samebits.core import paths
    from samebits.core.verdict import REFUSED
    from samebits.jobs.suites.run import Lane, SuiteRun

    result = Result("bench", device)

    def tick() -> None:
        show_progress(len(result.outcomes), len(lane.collected))
        on_tick()

    with tempfile.TemporaryDirectory(prefix="samebits-") as scratch, progress_bar("timing") as show_progress:
        timings = Path(scratch, "benchmark.json")
        arguments = ["--samebits-benchmarks", file or str(paths.FIXTURES / "benchmarks.py"), device]
        # One thread: on shared cores, several wait for each other at random.
        lane = Lane([*arguments, f"--benchmark-json={timings}"], device != "cpu", threads=1, file="gate.py")
        SuiteRun(result, Path(scratch), patience, tick).run(lane)
        if writer and timings.exists() and timings.stat().st_size:
            writer.write_benchmarks(json.loads(timings.read_bytes()))
    for outcome in result.outcomes:
        if outcome.message.startswith(REFUSED):
            raise InputError(outcome.message.removeprefix(REFUSED))
        outcome.name = outcome.name.removeprefix("time[").removesuffix("]")
    return result


def _require_writable(folder: Path) -> None:
    """Before the measuring, which takes minutes."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"--baselines needs a folder that can be written: {folder}: {error.strerror}") from error


def _store(path: Path, model: str, libraries: dict[str, str], result: Result) -> None:
    from samebits.core.files.atomic import write_atomically
    from samebits.core.files.documents import serialize
    from samebits.jobs.bench.gate import Baseline, entries_of

    write_atomically(path, serialize(Baseline(model=model, libraries=libraries, entries=entries_of(result))))


def _show(result: Result) -> None:
    timed: list[tuple[str, Status, dict[str, Any]]] = [
        (outcome.name, outcome.status, outcome.facts["timing"])
        for outcome in result.outcomes
        if "timing" in outcome.facts
    ]
    if timed:
        say(f"{'benchmark':44} {'microseconds':>12} {'floor':>9} {'change':>8}")
    for name, status, timing in timed:
        change = f"{timing['change'] - 1:+.1%}" if "change" in timing else ""
        say(f"{name:44} {timing['seconds'] * 1e6:12,.1f} {timing['floor_seconds'] * 1e6:9,.1f} {change:>8}  {status}")
