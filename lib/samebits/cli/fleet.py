"""`samebits fleet`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.compare import show_runs
from samebits.cli.terminal import judging


def fleet(
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster, or `auto`. [default: start a local Ray]")
    ] = None,
    device: options.Device = None,
    markers: options.Markers = None,
    keyword: options.Keyword = None,
    vllm: options.Vllm = None,
    soak: options.Soak = None,
    wait: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for a busy GPU.")] = 60,
    limit: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="How long a run may take, besides its soak.")
    ] = 7200,
    out: options.Out = Path("reports/fleet"),
) -> None:
    """Run `samebits card` on every GPU of a Ray cluster, and gather one report."""
    with judging("fleet", "no GPU yet", out, "running") as run:
        from samebits.jobs.fleet.job import check_fleet

        arguments = [f"--marker={marker}" for marker in markers or []]
        arguments += [f"-k{keyword}"] * bool(keyword) + [f"--soak={soak}"] * (soak is not None)
        arguments += ["--vllm" if vllm else "--no-vllm"] * (vllm is not None)
        try:
            check_fleet(run, address, device, arguments, wait, limit + 60 * (soak or 0))
        finally:
            show_runs(run.result)
