"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="Where the receipt goes.")]
Device = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="cpu or cuda. [default: the GPU if there is one]")
]
Timeout = Annotated[
    float, typer.Option("--timeout", metavar="SECONDS", min=0.1, help="How long one step may take before it is a hang.")
]
Config = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The guard's pins. [default: samebits.toml, if present]")
]
LockDescriptor = Annotated[
    int | None,
    typer.Option("--lock-fd", metavar="N", min=0, help="An inherited descriptor that holds the card's lock."),
]
ModelDtype = Annotated[
    str, typer.Option("--dtype", metavar="DTYPE", help="bfloat16, float16, float32, or auto for the checkpoint's own.")
]
AllowDiagnostic = Annotated[
    bool, typer.Option("--allow-diagnostic", help="Accept a bundle from a partial calibration.")
]
