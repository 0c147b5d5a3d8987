"""Ouro's architecture in vLLM's layers. It tells packed weights which loop is running."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import nn
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.qwen3 import Qwen3MLP, Qwen3Model
from vllm.model_executor.models.utils import AutoWeightsLoader

from samebits.inference.packed.linear import in_loop


class OuroConfig(transformers.PreTrainedConfig):
    model_type = "ouro"


class _Attention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, number: int) -> None:
        super().__init__()
        config, prefix = vllm_config.model_config.hf_config, f"model.layers.{number}.self_attn"
        hidden, heads = config.hidden_size, config.num_attention_heads
        size = hidden // heads
        self.qkv_proj = QKVParallelLinear(hidden, size, heads, bias=False, prefix=f"{prefix}.qkv_proj")
        self.o_proj = RowParallelLinear(hidden, hidden, bias=False, prefix=f"{prefix}.o_proj")
        theta = (getattr(config, "rope_parameters", None) or vars(config))["rope_theta"]
        rope = {"rope_type": "default", "rope_theta": theta}
        self.rotary_emb = get_rope(size, max_position=config.max_position_embeddings, rope_parameters=rope)
        # vLLM keeps a cache for each attention layer that it knows by number, and each loop needs its own.
        numbers = range(number, config.total_ut_steps * config.num_hidden_layers, config.num_hidden_layers)
        self.by_loop = nn.ModuleList(
            Attention(heads, size, size**-0.5, cache_config=vllm_config.cache_config, prefix=f"model.layers.{n}.attn")
            for n in numbers
        )

    def forward(self, x: torch.Tensor, positions: torch.Tensor, loop: int) -> torch.Tensor:
        q, k, v = self.qkv_proj(x)[0].chunk(3, dim=-1)
        return self.o_proj(self.by_loop[loop](*self.rotary_emb(positions, q, k), v))[0]


class _Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, number: int) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.self_attn = _Attention(vllm_config, number)
        self.mlp = Qwen3MLP(config.hidden_size, config.intermediate_size, "silu", prefix=f"model.layers.{number}.mlp")
        self.input_layernorm, self.input_layernorm_2, self.post_attention_layernorm, self.post_attention_layernorm_2 = (
            RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(4)
        )

    def forward(self, x: torch.Tensor, positions: torch.Tensor, loop: int) -> torch.Tensor:
        x = x + self.input_layernorm_2(self.self_attn(self.input_layernorm(x), positions, loop))
        return x + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(x)))


class _Stack(nn.Module):
    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Layer(vllm_config, number) for number in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class OuroForCausalLM(nn.Module):
    """Ouro's model. It always runs every loop, with no early exit."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        if vllm_config.parallel_config.world_size > 1 or vllm_config.quant_config is not None:
            raise NotImplementedError("samebits' Ouro runs dense weights or a bundle, on one rank")
        config = vllm_config.model_config.hf_config
        self.loops, self.model = config.total_ut_steps, _Stack(vllm_config)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix="lm_head")
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, inputs_embeds: torch.Tensor | None = None, **_: Any
    ) -> torch.Tensor:
        hidden = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        for loop in range(self.loops):
            with in_loop(loop):
                for layer in self.model.layers:
                    hidden = layer(hidden, positions, loop)
            hidden = self.model.norm(hidden)
        return hidden

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        used = ((name, tensor) for name, tensor in weights if "early_exit_gate" not in name)
        return AutoWeightsLoader(self).load_weights(used, mapper=Qwen3Model.hf_to_vllm_mapper)


def register() -> None:
    """Registers Ouro with transformers and vLLM, unless someone else already has."""
    if "ouro" not in transformers.CONFIG_MAPPING:
        transformers.AutoConfig.register("ouro", OuroConfig)
    if "OuroForCausalLM" not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model("OuroForCausalLM", OuroForCausalLM)
