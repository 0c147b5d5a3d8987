"""Tiny seeded models of architectures whose tensors transformers renames or stacks as it loads them."""

import json
import shutil

import safetensors.torch
import torch
import transformers

import oracles
from samebits import assert_same_bits
from samebits.core.bits.seeded import Seeded

TEXT = {
    "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
VISION = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 8, "patch_size": 4,
}  # fmt: skip
SETTINGS = {
    "llama": TEXT | {"tie_word_embeddings": True, "attention_bias": True},
    "phi3": TEXT,
    "nanochat": TEXT,
    # With more than ten experts, the order of their names is not that of their numbers.
    "qwen3_moe": TEXT | {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": TEXT | {"num_local_experts": 2},
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 63},
}
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj")
TOKENS = torch.arange(3, 35)[None]


def save(model_type, folder, dtype=torch.bfloat16, **settings):
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SETTINGS[model_type] | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.copy_(Seeded(name).uniform(parameter.shape, dtype, bound=0.3) + (parameter.ndim == 1))
    model.save_pretrained(folder)
    # Google's own files have one more level in the tower's names than transformers now saves.
    edit(folder, lambda stored: {name.replace("tower.", "tower.vision_model."): t for name, t in stored.items()})
    return folder


def edit(folder, change):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(path.read_bytes())), path, {"format": "pt"})


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def oracle(source, folder, group_size=32, dtype=torch.bfloat16, towers=True):
    """Returns what transformers loads from the source's files, once the oracle has rounded their projections."""

    def rounded(name, tensor):
        is_packed = name.endswith(".weight") and name.split(".")[-2] in PROJECTIONS and (towers or "tower" not in name)
        return oracles.pack(tensor.to(dtype), group_size)[2] if is_packed else tensor

    edit(shutil.copytree(source, folder), lambda stored: {name: rounded(name, t) for name, t in stored.items()})
    return load(folder, dtype=dtype)


@torch.no_grad()
def logits(model):
    if model.config.model_type != "gemma3":
        return model(TOKENS).logits
    image, tokens = Seeded("image").uniform((1, 3, 8, 8), model.dtype), TOKENS.index_fill(1, torch.arange(4), 63)
    return model(tokens, pixel_values=image).logits


def assert_same_parameters(actual, expected):
    for name, tensor in expected.state_dict().items():
        assert_same_bits(actual.state_dict()[name], tensor, what=name)
