"""`samebits diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="A safetensors file, or a folder of them. Shown as `actual`.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The same for the other side. Shown as `expected`.")],
    out: options.Out = Path("reports/diff"),
) -> None:
    """Compare two safetensors files or folders, tensor by tensor and bit by bit."""
    from samebits.cli.judging import judging

    with judging("diff", f"the tensors of {a} and {b}", out) as (result, _), progress_bar("comparing") as progress:
        from samebits.jobs.diff import diff as compare

        for outcome in compare(a, b, progress):
            result.outcomes.append(outcome)
