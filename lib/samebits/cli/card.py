"""`samebits card`: the main job."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import judging, say


def card(
    device: options.Device = None,
    out: options.Out = Path("reports/card"),
    markers: options.Markers = None,
    keyword: options.Keyword = None,
    only: Annotated[
        str | None, typer.Option(metavar="ID", help="Run one check, as a failure names it. The run cannot pass.")
    ] = None,
    vllm: options.Vllm = None,
    soak: options.Soak = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="Check correctness alone, on a GPU that others are using.")
    ] = False,
    config: options.Config = None,
    lock_fd: options.LockDescriptor = None,
    timeout: options.Timeout = 600,
) -> None:
    """Run the shipped suites on this machine, and leave a receipt."""
    with judging("card", "not yet chosen", out, "checking") as run:
        from samebits.jobs.card.job import ChosenChecks, check_machine
        from samebits.jobs.guard.solo import Guard
        from samebits.jobs.receipt.page import soak_totals

        selection = ChosenChecks(markers or [], keyword, only, vllm, soak, shared)
        check_machine(run, Guard.configured(config, lock_fd, shared), device, selection, timeout)
        for kernel, found in run.result.facts.get("arithmetic", {}).items():
            say(f"arithmetic of {kernel}: " + "; ".join(f"{question}: {answer}" for question, answer in found.items()))
        if totals := soak_totals(outcome.facts for outcome in run.result.outcomes):
            memory = f"{totals['bytes_held'] / 2**30:,.1f} GiB of memory"
            say(f"soak: {totals['wrong_bytes']:,} wrong bytes of {totals['bytes_checked']:,}, over {memory}")
