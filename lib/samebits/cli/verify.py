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
        typer.Argument(
            metavar="CHECKPOINT", help="A bundle or a quantized checkpoint: a folder or a Hugging Face name."
        ),
    ],
    against: Annotated[str | None, typer.Option(metavar="MODEL", help="The dense model that it was made from.")] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="The checkpoint's branch, tag or commit on Hugging Face.")
    ] = None,
    against_revision: Annotated[str | None, typer.Option(metavar="REV", help="The same for the dense model.")] = None,
    allow_diagnostic: options.AllowDiagnostic = False,
    device: options.Device = None,
    out: options.Out = Path("reports/verify"),
) -> None:
    """Check a bundle, or a compressed-tensors, GPTQ, AWQ, AutoRound, ModelOpt, FP8 or MXFP4 checkpoint."""
    with judging("verify", checkpoint, out, "verifying") as run:
        from samebits.jobs.verify import verification

        verification.verify(
            run.result, checkpoint, against, revision=revision, against_revision=against_revision, device=device,
            allow_diagnostic=allow_diagnostic, progress=run.progress,
        )  # fmt: skip
        for line in verification.summary(run.result):
            say(line)
