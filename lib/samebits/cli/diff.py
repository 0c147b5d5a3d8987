"""`samebits diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import judging


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="A safetensors file, or a folder of them. Shown as `actual`.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The same for the other side. Shown as `expected`.")],
    out: options.Out = Path("reports/diff"),
) -> None:
    """Compare two safetensors files or folders, tensor by tensor and bit by bit."""
    with judging("diff", f"the tensors of {a} and {b}", out, "comparing") as run:
        from samebits.jobs import diff as job

        run.result.outcomes += job.diff(a, b, run.progress)
