"""`samebits replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.acceptance_table import show_acceptance
from samebits.cli.terminal import judging


def replay(
    capture: Annotated[Path, typer.Argument(metavar="CAPTURE", help="A folder that `samebits capture` wrote.")],
    drafter: Annotated[str, typer.Option(metavar="MODEL", help="A Hugging Face model, or FILE.py:NAME.")],
    device: options.Device = None,
    out: options.Out = Path("reports/replay"),
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Score only this split. [default: every sequence]")
    ] = None,
    stride: Annotated[
        int, typer.Option(metavar="N", min=1, help="Tokens between anchors. 1 adds the free-running figure.")
    ] = 128,
    depth: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Drafts per anchor.")] = 5,
    top_k: Annotated[int, typer.Option(metavar="N", help="Tokens that the drafter keeps.")] = 32,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="The drafter's. [default: the capture's]")
    ] = None,
    freeze: Annotated[Path | None, typer.Option(metavar="FILE", help="Record this run in a new file.")] = None,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare with a frozen run.")] = None,
    allow_drop: Annotated[
        float, typer.Option(metavar="PERCENT", help="How much lower than the frozen run's the acceptance may be.")
    ] = 5,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Score only the first anchors; incomplete.")
    ] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Anchors in one call of the drafter.")] = 128,
    dtype: options.ModelDtype = "auto",
    config: options.Config = None,
    lock_fd: options.LockDescriptor = None,
    timeout: options.Timeout = 600,
) -> None:
    """Score a drafter on a capture's anchors: accepted drafts per anchor, with error bars."""
    scope = f"{f'split {split}' if split else 'every sequence'} of {capture}, stride {stride}, depth {depth}"
    with judging("replay", scope, out, "scoring") as run:
        from samebits.jobs.guard.solo import Guard
        from samebits.jobs.replay import job
        from samebits.jobs.replay.task import Task

        task = Task(
            capture=str(capture), drafter=drafter, dtype=dtype, split=split, stride=stride, depth=depth, top_k=top_k,
            temperature=temperature, batch_size=batch_size, limit=limit, allowed_drop=allow_drop,
        )  # fmt: skip
        job.replay(run, Guard.configured(config, lock_fd), task, device, freeze, against, timeout)
        if "replay" in run.result.facts:
            show_acceptance(run.result.facts["replay"])
