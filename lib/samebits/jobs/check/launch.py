"""Starts the workers of `samebits check`. It imports no torch, so that the first can load beside the command."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from samebits.core.machine.vllm_setup import environment_for
from samebits.core.workers import Worker

if TYPE_CHECKING:
    from samebits.harness.judge import Assignment

IMPORT_SECONDS = 120  # at least: a short --timeout is meant for the kernel, not for loading torch


def start_server() -> Worker:
    """Returns a new interpreter that imports torch and the harness, and then serves forks of itself."""
    # Threads that spin while they wait make a check's small steps several times slower beside a busy core.
    return _start("serve", [], IMPORT_SECONDS, {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}, None)


def start_fork(server: Worker, task: str, assignments: Sequence[Assignment], timeout: float) -> Worker:
    variables = environment_for(assignments[0].device) if assignments[0].file == "vllm" else {}
    return _start(task, assignments, max(timeout, IMPORT_SECONDS), variables, server)


def _start(
    task: str, assignments: Sequence[Assignment], timeout: float, variables: Mapping[str, str], server: Worker | None
) -> Worker:
    listed = json.dumps([asdict(assignment) for assignment in assignments])
    return Worker(
        lambda events: ["-m", "samebits.jobs.check.worker", events, task, listed],
        timeout, variables, server=server, serves_forks=task != "judge",
    )  # fmt: skip
