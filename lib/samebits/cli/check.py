"""`samebits check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import judging
from samebits.core.bytecode import shared_bytecode
from samebits.jobs.check.launch import start_server


def check(
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE[:NAME]",
            help="A Python file, or a library such as torch, transformers or vllm; or one subject of either.",
        ),
    ],
    device: options.Device = None,
    out: options.Out = Path("reports/check"),
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the inputs.")] = 0,
    case: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Run only this check or case, as a failure names it. The run cannot pass."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0.1, help="How long one call may take. [default: 120; on a GPU, 600]"),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="How many subjects run at a time. [default: as cores and memory allow]"),
    ] = None,
) -> None:
    """Judge every subject of a Python file, or a library's shipped adapters, each in a process of its own."""
    with judging("check", target, out, "checking") as run, shared_bytecode(), start_server() as server:
        from samebits.jobs.check.job import Options, check_target

        check_target(run, server, target, Options(device, seed, case, timeout, jobs))
