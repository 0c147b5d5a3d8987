"""Writes the seeded looped model as a Hugging Face folder, and a seeded calibration of it."""

from __future__ import annotations

from pathlib import Path

import safetensors.torch
import torch

from samebits.bits.elements import dtype_name
from samebits.bits.seeded import Seeded
from samebits.bundles.component import write_component
from samebits.files.atomic import write_json
from samebits.models.looped import LoopedModel
from samebits.packed.groups import linear_groups


def save_model(model: LoopedModel, folder: Path) -> Path:
    config = model.config
    folder.mkdir(parents=True)
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    settings = {
        "model_type": "ouro",
        "architectures": ["OuroForCausalLM"],
        "dtype": dtype_name(model.lm_head.weight.dtype),
        "total_ut_steps": config.loops,
        "num_hidden_layers": config.layers,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.heads,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": 1024,
        "rope_theta": config.rope_theta,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": False,
    }
    write_json(folder / "config.json", settings)
    return folder


def save_seeded_component(model: LoopedModel, folder: Path, path: Path, *, full_run: bool = True) -> Path:
    """Scalings from 1/4 to 4 for the model saved in `folder`. The groups of its last layer get one for each loop."""
    widths = {group: next(iter(layers.values())).in_features for group, layers in linear_groups(model).items()}

    def scaling(group: str, loop: int | None) -> torch.Tensor:
        return Seeded("scaling", group, loop).floats((widths[group],), torch.float32, (-2, 1)).abs()

    selected = [group for group in widths if f".{model.config.layers - 1}." in group]
    by_loop = {group: [scaling(group, loop) for loop in range(model.config.loops)] for group in selected}
    shared = {group: scaling(group, None) for group in widths}
    write_component(path, folder, shared, by_loop, completed=True, full_run=full_run)
    return path
