"""Scores a drafter on a capture under the solo guard, and freezes the run if that was asked for."""

from __future__ import annotations

from pathlib import Path

import torch

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.atomic import write_atomically
from samebits.core.files.documents import serialize
from samebits.core.machine.identity import describe_process
from samebits.core.verdict import Outcome, Status
from samebits.inference.draft.distribution import require_policy
from samebits.jobs.capture.store import Capture
from samebits.jobs.guard.solo import Guard
from samebits.jobs.replay.drafters import load_drafter
from samebits.jobs.replay.freezing import read_frozen
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.run import INTACT, Replay
from samebits.jobs.replay.scoring import Policy
from samebits.jobs.run import Run


def replay(
    run: Run, guard: Guard, capture: Path, drafter: str, *, device: str | None, split: str | None, stride: int,
    depth: int, top_k: int, temperature: float | None, freeze: Path | None, against: Path | None, limit: int | None,
    batch_size: int, dtype: str,
) -> None:  # fmt: skip
    if freeze:
        _require_freezable(freeze, limit)
    result, earlier, device = run.result, read_frozen(against) if against else None, run.choose_device(device)
    try:
        opened = Capture(capture)
    except DamagedData as damage:
        result.outcomes.append(Outcome("replay", INTACT, Status.FAIL, str(damage)))
        return
    policy = Policy(stride, depth, top_k, opened.manifest.temperature if temperature is None else temperature)
    require_policy(policy.top_k, policy.temperature)
    population = Population.of(opened.sequences, split, stride, depth)
    if device is None:
        return
    with run.guarded(guard, on_gpu=device != "cpu"):
        try:
            loaded = load_drafter(drafter, opened.manifest.target, device, dtype)
            scoring = Replay(opened, population, split, policy, loaded)
            frozen = scoring.run(result, device, batch_size, limit=limit, against=earlier, progress=run.tick)
        except torch.OutOfMemoryError:
            result.gaps.append("the GPU ran out of memory: lower --batch-size")
            return
    run.record_processes([describe_process()])
    if freeze and frozen and result:
        write_atomically(freeze, serialize(frozen), overwrite=False)
    if freeze:
        run.say(f"frozen in {freeze}" if frozen and result else "nothing was frozen, because the run did not pass")


def _require_freezable(file: Path, limit: int | None) -> None:
    if limit is not None:
        raise InputError("--freeze records a whole population, so it cannot go with --limit")
    if file.exists():
        raise InputError(f"{file} exists, and --freeze never overwrites: delete it, or compare with --against")
    file.parent.mkdir(parents=True, exist_ok=True)
