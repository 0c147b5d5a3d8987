"""The tensors of a quantized checkpoint as a dense model takes them, decoded by samebits' own reader."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from samebits.inference.architecture import meta_model
from samebits.inference.checkpoints.formats import Checkpoint

State = dict[str, torch.Tensor]
_ACTIVATION_SCALE = re.compile(r".*[._](?:(?:input|output)_(?:global_scale|scale|zero_point)|(?:[qkv]|kv|prob)_scale)")
_CHANNEL_FACTORS = (".scales", ".pre_quant_scale")
_OF_AN_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


def decoded_state(checkpoint: Checkpoint, dtype: torch.dtype | None) -> State:
    """Returns every tensor by its stored name. A quantized weight is rounded once, to `dtype` or to its own."""
    state = {
        name: tensor.read()
        for name, tensor in checkpoint.dense.items()
        if not _ACTIVATION_SCALE.fullmatch(name) and not name.endswith(_CHANNEL_FACTORS)
    }
    for module, weight in checkpoint.items():
        state[f"{module}.weight"] = replace(weight, scale_dtype=dtype or weight.scale_dtype).dequantize()
    model_type = checkpoint.files.config.get("model_type")
    was_stacked = any(re.search(r"experts\.down_proj", name) and len(tensor.shape) > 2
                      for name, tensor in checkpoint.files.tensors.items())  # fmt: skip
    # transformers stacks the experts of other models itself.
    if was_stacked or str(model_type).startswith(("llama4", "gpt_oss", "qwen3_vl_moe")):
        _stack_experts(state, _keeps_experts_transposed(meta_model(checkpoint.files, torch.bfloat16)), model_type)
    return state


def add_channel_factors(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Makes the model apply the factors that a quantizer could not fold into the weights before them.

    AWQ divides an activation function's output by them, and ModelOpt multiplies a projection's input.
    """
    for name, tensor in checkpoint.dense.items():
        if name.endswith(_CHANNEL_FACTORS):
            module, factors = model.get_submodule(name.rpartition(".")[0]), tensor.read()
            if name.endswith(".scales"):
                module.register_forward_hook(lambda _, given, output, by=factors: output / by.to(output))
            else:
                module.register_forward_pre_hook(lambda _, given, by=factors: given[0] * by.to(given[0]))


def _keeps_experts_transposed(model: Any) -> bool:
    experts = next(module for module in model.modules() if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3)
    return experts.gate_up_proj.shape[1] <= experts.down_proj.shape[2]


def _stack_experts(state: State, transposed: bool, model_type: object) -> None:
    """Replaces `experts.0.gate_proj.weight` and its like by `experts.gate_up_proj` and `experts.down_proj`."""
    stacks: dict[tuple[str, str], dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for found in filter(None, map(_OF_AN_EXPERT.fullmatch, state)):
        stacks[found[1], found[4]][found[3]][int(found[2])] = found[0]
    for (prefix, part), names in stacks.items():
        gate, up, down = (
            torch.stack([state.pop(name) for _, name in sorted(names[member].items())])
            for member in ("gate", "up", "down")
        )
        gate_up = torch.stack([gate, up], dim=2 if model_type == "gpt_oss" else 1).flatten(1, 2)
        for projection, stack in (("gate_up_proj", gate_up), ("down_proj", down)):
            if part == "bias":
                state[f"{prefix}.{projection}_bias"] = stack
            else:
                state[f"{prefix}.{projection}"] = stack.mT.contiguous() if transposed else stack
