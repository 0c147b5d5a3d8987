"""Options that several commands share."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Scope(StrEnum):
    cpu = "cpu"
    gpu = "gpu"
    vllm = "vllm"
    soak = "soak"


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
    typer.Option("--lock-fd", metavar="N", min=0, help="An inherited descriptor that holds the GPU's lock."),
]
ModelDtype = Annotated[
    str, typer.Option("--dtype", metavar="DTYPE", help="bfloat16, float16, float32, or auto for the checkpoint's own.")
]
AllowDiagnostic = Annotated[
    bool, typer.Option("--allow-diagnostic", help="Accept a bundle from a partial calibration.")
]
Markers = Annotated[
    list[Scope] | None,
    typer.Option("-m", "--marker", metavar="SCOPE", help="Only cpu, gpu, vllm or soak; may be repeated."),
]
Keyword = Annotated[
    str | None, typer.Option("-k", metavar="EXPRESSION", help="Filter as pytest does. The run is then incomplete.")
]
Vllm = Annotated[
    bool | None, typer.Option("--vllm/--no-vllm", help="Whether vLLM is in scope. [default: if it is installed]")
]
Soak = Annotated[
    float | None,
    typer.Option(
        "--soak", metavar="MINUTES", min=0.01, max=10080, help="Then repeat exact work all over the GPU's memory."
    ),
]
