"""`samebits bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import judging, say
from samebits.core.verdict import Result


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
    """Time the benchmarks, and fail on a regression against this GPU model's baseline."""
    with judging("bench", file or "samebits' own benchmarks", out, "timing") as run:
        from samebits.jobs.bench import job
        from samebits.jobs.guard.solo import Guard

        job.bench(run, Guard.configured(config, lock_fd), file, baselines, accept, device, timeout)
        _show(run.result)


def _show(result: Result) -> None:
    if timed := [outcome for outcome in result.outcomes if "timing" in outcome.facts]:
        say(f"{'benchmark':44} {'microseconds':>12} {'floor':>9} {'change':>8}")
    for outcome in timed:
        timing = outcome.facts["timing"]
        change = f"{timing['change'] - 1:+.1%}" if "change" in timing else ""
        figures = f"{timing['seconds'] * 1e6:12,.1f} {timing['floor_seconds'] * 1e6:9,.1f} {change:>8}"
        say(f"{outcome.name:44} {figures}  {outcome.status}")
