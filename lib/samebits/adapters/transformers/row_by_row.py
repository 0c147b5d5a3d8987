"""transformers' norm, activations, rotary embeddings and logits warpers."""

from __future__ import annotations

from functools import partial

import torch
from torch.func import functional_call

from samebits import contracts
from samebits.harness.adapter import Adapter

Tensor = torch.Tensor


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return functional_call(LlamaRMSNorm(1, eps), {"weight": weight}, (x,))


def activate(name: str, gate: Tensor, up: Tensor) -> Tensor:
    from transformers.activations import ACT2FN

    return ACT2FN[name](gate) * up


def rotate_halves(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

    return apply_rotary_pos_emb(x, x[:, :0], cos[positions].repeat(1, 2), sin[positions].repeat(1, 2))[0]


def rotate_adjacent(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from transformers.models.glm.modeling_glm import apply_rotary_pos_emb

    return apply_rotary_pos_emb(x, x[:, :0], cos[positions].repeat(1, 2), sin[positions].repeat(1, 2))[0]


def keep(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Its warpers take one k and one p, so each row gets its own."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    settings = zip(logits.split(1), top_k.tolist(), top_p.tolist(), strict=True)
    return torch.cat([TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, row)) for row, k, p in settings])


_adapter = partial(Adapter, requires=["transformers>=5.17"])
rms_norm = _adapter(contracts.rms_norm, normalize)
silu = _adapter(contracts.gated_activation, partial(activate, "silu"))
gelu = _adapter(contracts.gated_activation, partial(activate, "gelu"), supports={"kind": "gelu"})
gelu_tanh = _adapter(contracts.gated_activation, partial(activate, "gelu_pytorch_tanh"), supports={"kind": "gelu-tanh"})
rotary_halves = _adapter(contracts.rotary, rotate_halves)
rotary_adjacent = _adapter(contracts.rotary, rotate_adjacent, supports={"pairs": "adjacent"})
top_k_top_p = _adapter(contracts.logit_filter, keep, supports={"max_rows": 17})
