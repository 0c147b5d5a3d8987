"""`samebits verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import judging, say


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
        from samebits.jobs.verify import verification

        verification.verify(
            run.result, checkpoint, against, device=device, allow_diagnostic=allow_diagnostic, progress=run.progress
        )
        for line in verification.summary(run.result):
            say(line)
