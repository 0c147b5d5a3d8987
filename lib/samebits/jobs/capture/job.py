"""Samples a target model's continuations of some prompts, and stores them."""

from __future__ import annotations

from pathlib import Path

import torch

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import Progress
from samebits.core.files.prompts import read_prompts
from samebits.core.machine.devices import usable_device
from samebits.inference.draft.distribution import require_policy
from samebits.jobs.capture.sampling import Sampler
from samebits.jobs.capture.store import claimed, write_shards
from samebits.models.pretrained import load_pretrained


def capture(
    model: str, prompts: Path, out: Path, *, device: str | None, temperature: float, max_new_tokens: int, seed: int,
    batch_size: int, top_ids: int, taps: tuple[int, ...], chat: bool, dtype: str, progress: Progress,
) -> int:  # fmt: skip
    """Writes the capture, and returns how many sequences it holds."""
    require_policy(top_ids, temperature)
    with claimed(out) as finish:
        listed, chosen = read_prompts(prompts), usable_device(device)
        sampler = Sampler(load_pretrained(model, chosen, dtype), temperature, seed, max_new_tokens, top_ids, taps)
        manifest, tokens = sampler.manifest(), [sampler.tokenize(prompt, chat) for prompt in listed]
        try:
            finish(write_shards(out, manifest, sampler.sequences(listed, tokens, batch_size, progress)))
        except DamagedData as error:
            raise InputError(f"{model} gave what cannot be stored: {error}") from error
        except torch.OutOfMemoryError as error:
            raise InputError("the GPU ran out of memory: lower --batch-size") from error
    return len(listed)
