"""`samebits capture`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar, refusing_bad_input, say
from samebits.core.errors import DamagedData, InputError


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
    with refusing_bad_input():
        import torch

        from samebits.core.files.prompts import read_prompts
        from samebits.core.machine.devices import usable_device
        from samebits.inference.draft.distribution import require_policy
        from samebits.jobs.capture.sampling import Sampler
        from samebits.jobs.capture.store import require_free, write_capture
        from samebits.models.pretrained import load_pretrained

        require_policy(top_ids, temperature)
        require_free(out)
        if not all(layer.isdecimal() for layer in taps.replace(",", " ").split()):
            raise InputError(f"--taps takes layer numbers such as 2,15,29, not {taps!r}")
        listed, chosen = read_prompts(prompts), usable_device(device)
        layers = tuple(map(int, taps.replace(",", " ").split()))
        sampler = Sampler(load_pretrained(model, chosen, dtype), temperature, seed, max_new_tokens, top_ids, layers)
        manifest, tokens = sampler.manifest(), [sampler.tokenize(prompt, chat) for prompt in listed]
        try:
            with progress_bar("sampling") as progress:
                write_capture(out, manifest, sampler.sequences(listed, tokens, batch_size, progress))
        except KeyboardInterrupt:
            say(f"interrupted: {out} holds no capture, and can be deleted", colour="yellow", error=True)
            raise typer.Exit(3) from None
        except DamagedData as error:
            raise InputError(f"{model} gave what cannot be stored: {error}") from error
        except torch.OutOfMemoryError as error:
            raise InputError("the card ran out of memory: lower --batch-size") from error
    say(f"captured {len(listed):,} sequences in {out}")
