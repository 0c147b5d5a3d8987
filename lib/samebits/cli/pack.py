"""`samebits pack`."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar, refusing_bad_input, say


def pack(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hugging Face name.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder for the bundle.")],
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
    """Pack a model's projections into a verified INT4 bundle."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with refusing_bad_input(), progress_bar("packing") as progress:
            from samebits.core.machine.devices import usable_device
            from samebits.inference.bundles.packing import write_bundle

            written = write_bundle(
                model, out, component=component, group_size=group_size, dtype=dtype, revision=revision,
                device=usable_device(device), progress=progress,
            )  # fmt: skip
    except KeyboardInterrupt:
        say("interrupted: no bundle was written", colour="yellow", error=True)
        raise typer.Exit(3) from None
    manifest = written.manifest
    if manifest.diagnostic:
        say("the calibration was a partial run, so the bundle is marked diagnostic", colour="yellow")
    say(f"packed {len(manifest.projections):,} projections ({manifest.packed_bytes / 2**20:,.1f} MiB) in {out}")
    say(f"manifest SHA-256: {written.sha256}")
