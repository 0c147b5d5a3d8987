"""`samebits capture`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar, refusing_bad_input, say
from samebits.core.errors import InputError


def capture(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The target: a folder or a Hugging Face name.")],
    prompts: Annotated[Path, typer.Option(metavar="FILE", help="Plain text with one a line, or JSON Lines.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the capture.")],
    device: options.Device = None,
    temperature: Annotated[float, typer.Option(metavar="T", help="The sampling temperature.")] = 0.7,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, max=1 << 20, help="The longest continuation.")
    ] = 256,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the draws.")] = 0,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Sequences sampled together.")] = 16,
    top_ids: Annotated[
        int, typer.Option(metavar="N", min=1, max=1024, help="How many of the target's best ids to store.")
    ] = 32,
    taps: Annotated[str, typer.Option(metavar="LAYERS", help="Hidden states to store, such as 2,15,29.")] = "",
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt in the model's chat template.")] = False,
    dtype: options.ModelDtype = "auto",
) -> None:
    """Sample continuations from a target model, for `samebits replay` to score drafters on."""
    try:
        with refusing_bad_input(), progress_bar("sampling") as progress:
            from samebits.jobs.capture import job

            if not all(map(str.isdecimal, layers := taps.replace(",", " ").split())):
                raise InputError(f"--taps takes layer numbers such as 2,15,29, not {taps!r}")
            count = job.capture(
                model, prompts, out, device=device, temperature=temperature, max_new_tokens=max_new_tokens, seed=seed,
                batch_size=batch_size, top_ids=top_ids, taps=tuple(map(int, layers)), chat=chat, dtype=dtype,
                progress=progress,
            )  # fmt: skip
    except KeyboardInterrupt:
        say("interrupted: no capture was written", colour="yellow", error=True)
        raise typer.Exit(3) from None
    say(f"captured {count:,} sequences in {out}")
