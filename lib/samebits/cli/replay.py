"""`samebits replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar, say
from samebits.core.errors import DamagedData, InputError
from samebits.core.verdict import Outcome, Status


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
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Score only the first anchors; incomplete.")
    ] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Anchors in one call of the drafter.")] = 128,
    dtype: options.ModelDtype = "auto",
    config: options.Config = None,
    lock_fd: options.LockDescriptor = None,
) -> None:
    """Score a drafter on a capture's anchors: accepted drafts per anchor, with error bars."""
    from samebits.cli.judging import Watch, judging, process_facts

    scope = f"{f'split {split}' if split else 'every sequence'} of {capture}, stride {stride}, depth {depth}"
    with judging("replay", scope, out) as (result, writer):
        import torch

        from samebits.cli.acceptance_table import show_acceptance
        from samebits.core.files.atomic import write_atomically
        from samebits.core.files.documents import serialize
        from samebits.core.machine.devices import choose_device
        from samebits.core.machine.identity import describe_machine, describe_process, source_digests
        from samebits.inference.draft.distribution import require_policy
        from samebits.jobs.capture.store import Capture
        from samebits.jobs.guard.settings import read_settings
        from samebits.jobs.guard.solo import Guard
        from samebits.jobs.replay.drafters import load_drafter
        from samebits.jobs.replay.freezing import read_frozen
        from samebits.jobs.replay.population import Population
        from samebits.jobs.replay.run import INTACT, Replay
        from samebits.jobs.replay.scoring import Policy

        if freeze:
            _require_freezable(freeze, limit)
        earlier, guard, choice = (
            read_frozen(against) if against else None,
            Guard(read_settings(config), lock_fd),
            choose_device(device),
        )
        result.facts = {"machine": describe_machine(choice.device), "source": source_digests()}
        result.gaps += filter(None, [choice.gap])
        try:
            opened = Capture(capture)
        except DamagedData as damage:
            result.outcomes.append(Outcome("replay", INTACT, Status.FAIL, str(damage)))
            return
        policy = Policy(stride, depth, top_k, opened.manifest.temperature if temperature is None else temperature)
        require_policy(policy.top_k, policy.temperature)
        population, watch = Population.of(opened.sequences, split, stride, depth), Watch(guard, result, writer)
        if choice.device is None:
            return

        with watch.holding(on_gpu=choice.device != "cpu"), progress_bar("scoring") as show_progress:

            def progress(done: int, total: int) -> None:
                show_progress(done, total)
                watch.tick()

            try:
                run = Replay(
                    opened,
                    population,
                    split,
                    policy,
                    load_drafter(drafter, opened.manifest.target, choice.device, dtype),
                )
                frozen = run.run(result, choice.device, batch_size, limit=limit, against=earlier, progress=progress)
            except torch.OutOfMemoryError:
                result.gaps.append("the card ran out of memory: lower --batch-size")
                return
        result.facts |= process_facts([describe_process()])
        show_acceptance(result.facts["replay"])
        if freeze and frozen and result:
            write_atomically(freeze, serialize(frozen), overwrite=False)
        if freeze:
            say(f"frozen in {freeze}" if frozen and result else "nothing was frozen, because the run did not pass")


def _require_freezable(file: Path, limit: int | None) -> None:
    if limit is not None:
        raise InputError("--freeze records a whole population, so it cannot go with --limit")
    if file.exists():
        raise InputError(f"{file} exists, and --freeze never overwrites: delete it, or compare with --against")
    file.parent.mkdir(parents=True, exist_ok=True)
