"""transformers' routers, and its layer of experts in its plain and its grouped form."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from samebits import contracts
from samebits.adapters.torch.int4 import summing_in_float32
from samebits.harness.adapter import Adapter
from samebits.harness.scenario import Function

Tensor = torch.Tensor


class _GivenLogits(TorchFunctionMode):
    """A router projects its input to logits. Under this mode the input is taken for the logits themselves."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is torch.nn.functional.linear else function(*args, **kwargs or {})


def _route(kind: Any, logits: Tensor, top_k: int, buffers: dict[str, Tensor], **settings: Any) -> tuple[Tensor, Tensor]:
    sizes = dict.fromkeys(("hidden_size", "num_experts", "num_local_experts", "n_routed_experts"), logits.shape[1])
    with torch.device("meta"):
        router = kind(SimpleNamespace(num_experts_per_tok=top_k, norm_topk_prob=True, **sizes, **settings))
    with _GivenLogits():
        _, weights, ids = functional_call(router, buffers, (logits,))
    return ids, weights


def route_as_mixtral(logits: Tensor, bias: None, top_k: int) -> tuple[Tensor, Tensor]:
    from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

    return _route(MixtralTopKRouter, logits, top_k, {})


def route_as_qwen(logits: Tensor, bias: None, top_k: int) -> tuple[Tensor, Tensor]:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

    return _route(Qwen3MoeTopKRouter, logits, top_k, {})


def route_as_deepseek(logits: Tensor, bias: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    buffers = {"e_score_correction_bias": bias}
    return _route(DeepseekV3TopkRouter, logits, top_k, buffers, n_group=8, topk_group=4, routed_scaling_factor=1.0)


def prepare(implementation: str, gate_up: Tensor, down: Tensor) -> Function:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    count, width, inner = down.shape
    config = MixtralConfig(
        num_local_experts=count,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=1,
        num_key_value_heads=1,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        layer = MixtralExperts(config)
    layer.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
    return summing_in_float32(layer)


_adapter = partial(Adapter, requires=["transformers>=5.17"])
mixtral_router = _adapter(contracts.router, route_as_mixtral)
qwen_router = _adapter(contracts.router, route_as_qwen)
deepseek_router = _adapter(contracts.router, route_as_deepseek, supports={"scoring": "sigmoid", "groups": (8, 4)})
eager_experts = _adapter(contracts.experts, partial(prepare, "eager"))
grouped_experts = _adapter(
    contracts.experts, partial(prepare, "grouped_mm"), supports={"multiple_of": {"I": 8, "K": 8}}
)
