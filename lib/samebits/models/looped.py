"""A looped decoder with Ouro's architecture and seeded weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from samebits.core.bits.seeded import Seeded
from samebits.inference.packed.dispatch import dense_twin
from samebits.inference.packed.groups import GroupWeights, pack_model
from samebits.inference.packed.linear import in_loop
from samebits.inference.packed.weight import pack

# The keys and values that one layer has seen in one loop; empty at the start of a sequence.
LayerCache = list[torch.Tensor]


@dataclass(frozen=True)
class LoopedConfig:
    layers: int
    loops: int
    hidden_size: int
    intermediate_size: int
    heads: int
    vocab_size: int
    rope_theta: float = 1e6
    norm_eps: float = 1e-6


OURO_1_4B = LoopedConfig(layers=24, loops=4, hidden_size=2048, intermediate_size=5632, heads=16, vocab_size=49152)
SMALL = LoopedConfig(layers=2, loops=4, hidden_size=128, intermediate_size=344, heads=4, vocab_size=512)


class Attention(nn.Module):
    def __init__(self, config: LoopedConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(config.hidden_size, config.hidden_size, bias=False) for _ in range(4)
        )

    def forward(self, x: torch.Tensor, angles: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        q, k, v = (
            projection(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotated(q, angles), _rotated(k, angles)
        if cache:
            k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)
        cache[:] = k, v
        new, seen = q.shape[2], k.shape[2]
        future = torch.ones(new, seen, dtype=torch.bool, device=x.device).triu(seen - new + 1)
        scores = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(future, -torch.inf)
        mixed = scores.softmax(dim=3, dtype=torch.float32).to(x.dtype) @ v
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


def _rotated(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class SwiGlu(nn.Module):
    def __init__(self, config: LoopedConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: LoopedConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config), SwiGlu(config)
        self.input_layernorm, self.input_layernorm_2, self.post_attention_layernorm, self.post_attention_layernorm_2 = (
            nn.RMSNorm(config.hidden_size, config.norm_eps) for _ in range(4)
        )

    def forward(self, x: torch.Tensor, angles: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        x = x + self.input_layernorm_2(self.self_attn(self.input_layernorm(x), angles, cache))
        return x + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(x)))


class Stack(nn.Module):
    def __init__(self, config: LoopedConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)

    def forward(self, hidden: torch.Tensor, cache: list[LayerCache]) -> torch.Tensor:
        """Runs hidden [batch, tokens, hidden_size] once through the layers and the final norm."""
        start, half = cache[0][0].shape[2] if cache[0] else 0, self.config.hidden_size // self.config.heads // 2
        frequencies = self.config.rope_theta ** -(torch.arange(half, device=hidden.device) / half)
        angles = torch.arange(start, start + hidden.shape[1], device=hidden.device)[:, None] * frequencies
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            hidden = layer(hidden, angles, layer_cache)
        return self.norm(hidden)


class LoopedModel(nn.Module):
    def __init__(self, config: LoopedConfig) -> None:
        super().__init__()
        self.config, self.model = config, Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def new_cache(self) -> list[list[LayerCache]]:
        """Returns an empty cache, with one entry for each loop and layer."""
        return [[[] for _ in range(self.config.layers)] for _ in range(self.config.loops)]

    def forward(self, tokens: torch.Tensor, cache: list[list[LayerCache]] | None = None) -> list[torch.Tensor]:
        """Returns the hidden state after every loop and then the logits, for tokens [batch, tokens]."""
        hidden, states = self.model.embed_tokens(tokens), []
        for loop, loop_cache in enumerate(cache or self.new_cache()):
            with in_loop(loop):
                hidden = self.model(hidden, loop_cache)
            states.append(hidden)
        return [*states, self.lm_head(hidden)]


def seeded_model(
    config: LoopedConfig, device: torch.device | str, dtype: torch.dtype = torch.bfloat16, seed: int = 0
) -> LoopedModel:
    """Returns a frozen model whose weights are the same on every device."""
    with torch.device("meta"):
        model = LoopedModel(config)

    def draw(name: str, shape: torch.Size) -> tuple[str, torch.Tensor]:
        return name, seeded_parameter(Seeded("looped", seed, name), shape, dtype, device)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        state = dict(pool.map(lambda item: draw(item[0], item[1].shape), model.named_parameters()))
    model.load_state_dict(state, assign=True)
    return model.requires_grad_(False).eval()


def seeded_parameter(bits: Seeded, shape: torch.Size, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    if len(shape) == 1:
        return 1 + bits.uniform(shape, dtype, bound=0.25, device=device)
    return bits.uniform(shape, dtype, bound=_bound(shape[1]), device=device)


def seeded_variants(model: LoopedModel, group_size: int = 32, seed: int = 0) -> dict[str, GroupWeights]:
    """Returns the model's packed weights. The groups of the first and last layer get another weight in each loop."""
    selected = ("model.layers.0.", f"model.layers.{model.config.layers - 1}.")

    def variants(group: str, entry: GroupWeights) -> Iterator[torch.Tensor]:
        shared = entry.shared
        for loop in range(model.config.loops):
            bits = Seeded("variant", seed, group, loop)
            yield bits.uniform(shared.shape, shared.dtype, bound=_bound(shared.shape[1]), device=shared.device)

    return {
        group: GroupWeights(entry.shared, tuple(pack(dense, group_size) for dense in variants(group, entry)))
        if group.startswith(selected)
        else entry
        for group, entry in pack_model(model, group_size).items()
    }


def twin_states(
    model: LoopedModel, weights: Mapping[str, GroupWeights], steps: Sequence[torch.Tensor]
) -> list[tuple[torch.Tensor, ...]]:
    """Returns what the packed model must give for each step of one sequence, from one dense twin for each loop."""
    hidden, by_loop = [model.model.embed_tokens(step) for step in steps], []
    for loop, cache in enumerate(model.new_cache()):
        twin = dense_twin(model, weights, loop=loop)
        hidden = [twin.get_submodule("model")(state, cache) for state in hidden]
        by_loop.append(hidden)
        del twin
    return list(zip(*by_loop, [model.lm_head(state) for state in hidden], strict=True))


def _bound(columns: int) -> float:
    """Returns the bound on uniform weights that keeps a projection's output about as large as its input."""
    return (3 / columns) ** 0.5
