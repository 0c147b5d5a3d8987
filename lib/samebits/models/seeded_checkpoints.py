"""Seeded checkpoints of the kinds that people serve: dense or with experts, in bfloat16, FP8 or W4A16."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from samebits.core.bits.seeded import Seeded
from samebits.core.files.atomic import write_json
from samebits.core.files.model_files import read_settings
from samebits.inference.checkpoints.configs import PROJECTION
from samebits.inference.checkpoints.grids import FP8
from samebits.inference.packed.reference import pack
from samebits.models.saving import save_seeded_decoder

Parts = dict[str, torch.Tensor]  # one module's tensors, by the last word of their names
_BLOCK = 128
_SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}  # every matrix is made of whole blocks
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
_LARGEST_ACTIVATION = 24.0
_FUSED_APART = {"k_proj": 0.8, "v_proj": 0.6, "up_proj": 0.7}  # factors that keep the scales of a fused matrix apart

_SHARING: dict[str, float] = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_shared_experts": 1,
}
_SHARING |= {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# What `save_seeded_decoder` needs besides, to make a small model of these types.
FAMILIES: dict[str, dict[str, Any]] = {
    "mixtral": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 256},
    "glm4_moe": _SHARING | {"num_nextn_predict_layers": 0},
    "deepseek_v3": _SHARING | _LATENT | {"num_key_value_heads": 4, "head_dim": 64, "topk_method": "noaux_tc"},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt2": {"num_key_value_heads": 4},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 256, "attention_chunk_size": 256},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 128, "sliding_window": 8},
}


def _fp8(weight: torch.Tensor, block: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = weight.float().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / FP8.largest
    return (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape), scales[:, 0, :, 0]


def _fp8_by_row(weight: torch.Tensor) -> Parts:
    return dict(zip(("weight", "weight_scale"), _fp8(weight, (1, weight.shape[1])), strict=True))


def _fp8_by_tensor(weight: torch.Tensor) -> Parts:
    values, scale = _fp8(weight, (weight.shape[0], weight.shape[1]))
    input_scale = torch.tensor(_LARGEST_ACTIVATION / FP8.largest)
    return {"weight": values, "weight_scale": scale.view(()), "input_scale": input_scale}


def _fp8_by_block(weight: torch.Tensor) -> Parts:
    return dict(zip(("weight", "weight_scale_inv"), _fp8(weight, (_BLOCK, _BLOCK)), strict=True))


def _int4(weight: torch.Tensor) -> Parts:
    codes, scales = pack(weight, _BLOCK)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": codes.view(torch.int32), "weight_scale": scales, "weight_shape": shape}


def _compressed_tensors(stored_as: str, group: dict[str, Any], dense: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors", "format": stored_as, "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **group}}, "ignore": dense,
    }  # fmt: skip


def _plain_fp8(dense: list[str], **settings: object) -> dict[str, Any]:
    return {"quant_method": "fp8", "fmt": "e4m3", "ignored_layers": dense, "modules_to_not_convert": dense, **settings}


@dataclass(frozen=True)
class _Quantization:
    parts: Callable[[torch.Tensor], Parts]
    settings: Callable[[list[str]], dict[str, Any]]  # takes the modules that stay dense


_E4M3, _INT4 = ({"type": kind, "num_bits": bits, "symmetric": True} for kind, bits in (("float", 8), ("int", 4)))
_BY_ROW = {
    "weights": _E4M3 | {"strategy": "channel"},
    "input_activations": _E4M3 | {"strategy": "token", "dynamic": True},
}
_BY_GROUP = {"weights": _INT4 | {"strategy": "group", "group_size": _BLOCK}}
_QUANTIZATIONS = {
    "fp8-row": _Quantization(_fp8_by_row, partial(_compressed_tensors, "float-quantized", _BY_ROW)),
    "fp8-tensor": _Quantization(_fp8_by_tensor, partial(_plain_fp8, activation_scheme="static")),
    "fp8-block": _Quantization(
        _fp8_by_block, partial(_plain_fp8, activation_scheme="dynamic", weight_block_size=[_BLOCK, _BLOCK])
    ),
    "w4a16": _Quantization(_int4, partial(_compressed_tensors, "pack-quantized", _BY_GROUP)),
}
KINDS = ("dense", *_QUANTIZATIONS, "moe", *(f"moe-{name}" for name in _QUANTIZATIONS))


def save_seeded_checkpoint(
    kind: str, folder: Path, seed: int = 0, model_type: str | None = None, **settings: object
) -> Path:
    """Saves a small Qwen3 or Qwen3-MoE of one of `KINDS`. `model_type` and `settings` choose another model."""
    if kind not in KINDS:
        raise ValueError(f"the kind must be one of {', '.join(KINDS)}, not {kind!r}")
    if model_type is None:
        model_type, settings = ("qwen3_moe", _EXPERTS | settings) if kind.startswith("moe") else ("qwen3", settings)
    save_seeded_decoder(model_type, folder, seed, **_SIZES | settings)
    if quantization := _QUANTIZATIONS.get(kind.removeprefix("moe-")):
        _quantize(folder, quantization, seed)
    return folder


def _quantize(folder: Path, quantization: _Quantization, seed: int) -> None:
    tensors: Parts = {}
    dense: list[str] = []
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if PROJECTION.fullmatch(module):
            parts = quantization.parts(_uneven(tensor, module, seed))
            tensors |= {f"{module}.{part}": values.contiguous() for part, values in parts.items()}
        else:
            tensors[name] = tensor.clone()
            dense += [module] * (tensor.ndim == 2 and "embed" not in module)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = read_settings(folder / "config.json") | {"quantization_config": quantization.settings(sorted(dense))}
    write_json(folder / "config.json", config)


def _uneven(weight: torch.Tensor, module: str, seed: int) -> torch.Tensor:
    """Returns the weight with a factor on each row and on each block, so that a misplaced scale shows."""
    (rows, columns), bits = weight.shape, Seeded("uneven", seed, module)
    by_row, by_block = (
        1 + bits.uniform(shape, torch.float32, bound=0.3) for shape in ((rows, 1), (rows // _BLOCK, columns // _BLOCK))
    )
    whole = _FUSED_APART.get(module.rpartition(".")[2], 1)
    return (weight * whole * by_row * by_block.kron(torch.ones(_BLOCK, _BLOCK))).to(weight.dtype)
