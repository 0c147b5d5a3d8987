"""`samebits pack`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar, refusing_bad_input, say


class OutputFormat(StrEnum):
    bundle = "bundle"
    compressed_tensors = "compressed-tensors"


def pack(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hugging Face name.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    format_: Annotated[
        OutputFormat, typer.Option("--format", help="The projections alone, or a whole checkpoint with its tokenizer.")
    ] = OutputFormat.bundle,
    component: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The input scalings from your own calibration.")
    ] = None,
    group_size: Annotated[int, typer.Option(metavar="N", min=1, help="Columns that share one scale.")] = 32,
    dtype: options.ModelDtype = "auto",
    revision: Annotated[
        str | None, typer.Option(metavar="REF", help="A branch, tag or commit of a Hugging Face model.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Pack a model's projections in INT4: into a verified bundle, or a checkpoint that vLLM and transformers load."""
    try:
        with refusing_bad_input(), progress_bar("packing") as progress:
            from samebits.core.machine.devices import usable_device
            from samebits.jobs.pack import pack_bundle, pack_checkpoint

            (pack_bundle if format_ is OutputFormat.bundle else pack_checkpoint)(
                model, out, component, say, group_size=group_size, dtype=dtype, revision=revision,
                device=usable_device(device), progress=progress,
            )  # fmt: skip
    except KeyboardInterrupt:
        say("interrupted: nothing was written", colour="yellow", error=True)
        raise typer.Exit(3) from None
