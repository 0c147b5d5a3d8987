"""Seeded models as Hugging Face folders, and a seeded calibration."""

from __future__ import annotations

from pathlib import Path

import safetensors.torch
import torch

from samebits.core.bits.elements import dtype_name
from samebits.core.bits.seeded import Seeded
from samebits.core.errors import InputError
from samebits.core.files.atomic import write_json
from samebits.core.files.model_files import open_model
from samebits.inference.bundles.component import write_component
from samebits.inference.packed.groups import linear_groups
from samebits.models.looped import LoopedConfig, LoopedModel, seeded_parameter

_SETTINGS = {
    "total_ut_steps": "loops", "num_hidden_layers": "layers", "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size", "num_attention_heads": "heads", "num_key_value_heads": "heads",
    "vocab_size": "vocab_size", "rope_theta": "rope_theta", "rms_norm_eps": "norm_eps",
}  # fmt: skip


def save_model(model: LoopedModel, folder: Path) -> Path:
    folder.mkdir(parents=True)
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    settings = {"model_type": "ouro", "architectures": ["OuroForCausalLM"], "max_position_embeddings": 1024}
    settings |= {"dtype": dtype_name(model.lm_head.weight.dtype), "tie_word_embeddings": False}
    write_json(folder / "config.json", settings | {key: getattr(model.config, name) for key, name in _SETTINGS.items()})
    return folder


def load_model(folder: Path, dtype: torch.dtype) -> LoopedModel:
    files = open_model(folder)
    try:
        with torch.device("meta"):
            model = LoopedModel(LoopedConfig(**{name: files.config[key] for key, name in _SETTINGS.items()}))
        model.load_state_dict({name: files.tensors[name].read().to(dtype) for name in model.state_dict()}, assign=True)
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{files.name} does not have Ouro's settings and weights: {error!r}") from error
    return model.requires_grad_(False).eval()


def save_seeded_decoder(model_type: str, folder: Path, seed: int = 0, **settings: object) -> Path:
    """Saves a small bfloat16 model of one of transformers' architectures. Its attention is sharp, to show faults."""
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 3, "vocab_size": 512, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | tokens | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            bits = Seeded(model_type, name, *[seed] * bool(seed))
            rows = tensor.flatten(0, -2) if tensor.ndim > 2 else tensor  # stacked experts
            tensor.copy_(seeded_parameter(bits, rows.shape, tensor.dtype, "cpu").view(tensor.shape))
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    return folder


def save_seeded_component(model: LoopedModel, folder: Path, path: Path, *, full_run: bool = True) -> Path:
    """Saves scalings from 1/4 to 4 for the model in `folder`. The groups of its last layer get one for each loop."""
    widths = {group: next(iter(layers.values())).in_features for group, layers in linear_groups(model).items()}

    def scaling(group: str, loop: int | None) -> torch.Tensor:
        return Seeded("scaling", group, loop).floats((widths[group],), torch.float32, (-2, 1)).abs()

    selected = [group for group in widths if f".{model.config.layers - 1}." in group]
    by_loop = {group: [scaling(group, loop) for loop in range(model.config.loops)] for group in selected}
    shared = {group: scaling(group, None) for group in widths}
    write_component(path, folder, shared, by_loop, completed=True, full_run=full_run)
    return path
