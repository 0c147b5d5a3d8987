"""`samebits verify`."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import judging, say
from samebits.core.verdict import Result

_TENSORS_SHOWN = 5


def verify(
    checkpoint: Annotated[
        str,
        typer.Argument(metavar="CHECKPOINT", help="A bundle or an INT4 checkpoint: a folder or a Hugging Face name."),
    ],
    against: Annotated[str | None, typer.Option(metavar="MODEL", help="The dense model that it was made from.")] = None,
    allow_diagnostic: options.AllowDiagnostic = False,
    device: options.Device = None,
    out: options.Out = Path("reports/verify"),
) -> None:
    """Check a bundle, or a compressed-tensors, GPTQ or AWQ checkpoint."""
    with judging("verify", checkpoint, out, "verifying") as run:
        from samebits.core.machine.devices import choose_device
        from samebits.jobs.verify import verification

        choice = choose_device(device if against else device or "cpu")  # hashing needs no card
        run.result.gaps += filter(None, [choice.gap])
        if choice.device is not None:
            verification.verify(
                run.result, checkpoint, against, device=choice.device, allow_diagnostic=allow_diagnostic,
                progress=run.progress,
            )  # fmt: skip
            _show_steps(run.result)


def _show_steps(result: Result) -> None:
    steps = {outcome.name: outcome.facts["rms_steps"] for outcome in result.outcomes if "rms_steps" in outcome.facts}
    if len(result.failures) > max(8, len(result.outcomes) / 4):
        say("many tensors fail: the whole export is wrong, or --against names another model than its source")
    if steps:
        median = statistics.median(steps.values())
        say(f"error in steps (rms): the median tensor has {median:.2f}, and plain rounding gives 0.29. The farthest:")
        for name in sorted(steps, key=steps.__getitem__, reverse=True)[:_TENSORS_SHOWN]:
            say(f"{steps[name]:8.2f}  {name}")
