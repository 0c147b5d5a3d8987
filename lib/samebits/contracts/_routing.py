"""What routers and experts share: the sizes of real models, and ways to send tokens to experts."""

from __future__ import annotations

from collections.abc import Callable

import torch

from samebits.core.bits.seeded import Seeded
from samebits.core.errors import InputError
from samebits.harness.problem import Fields

Tensor = torch.Tensor
# Numbers of experts and top_k. 257 is DeepSeek's 256 with its shared expert routed like the others.
REAL_LAYERS = ((128, 8), (8, 2), (16, 1), (32, 4), (60, 4), (64, 6), (160, 6), (257, 9), (512, 10))
REAL_ROUTERS = (*REAL_LAYERS, (64, 8), (72, 10), (128, 1), (128, 4), (256, 8), (384, 8), (512, 22))
_BLOCK_EDGES = [0, 1, *(2**power + step for power in range(3, 9) for step in (0, 1, -1))]
TOKENS_FOR_ALL_EDGES = sum(_BLOCK_EDGES)


def with_enough_experts(fields: Fields, nearest: Callable[[str, int], int]) -> Fields:
    """Returns the sizes with whole groups of two or more experts, of which those that are kept can fill top_k slots."""
    count, kept = fields.get("groups") or (1, 1)
    for top_k in range(fields["top_k"], 0, -1):
        least = count * max(-(-top_k // kept), 2 if fields.get("groups") else 1)
        wanted = max(fields["E"], least)
        for size in (*range(wanted, 2 * wanted + 1), *range(wanted, least - 1, -1)):
            if nearest("top_k", top_k) == top_k and (experts := nearest("E", size)) >= least and experts % count == 0:
                return {**fields, "E": experts, "top_k": top_k}
    raise InputError("no supported number of experts goes with a supported top_k" + " in whole groups" * (count > 1))


def routed(pattern: str, tokens: int, experts: int, top_k: int, bits: Seeded) -> Tensor:
    """Returns int64 [tokens, top_k]: each token's experts, all different and in any order.

    With "spread" all experts are alike. With "skewed" one gets every token, one gets a single token, and many get none.
    With "same" all tokens go to the same experts. With "edges" the counts lie on both sides of the powers of two.
    """
    place = torch.arange(tokens)[:, None]
    if pattern == "spread":
        ranks = (place * top_k + torch.arange(top_k) + bits.integers(0, 1, (tokens, 1)) * (place % 7)) % experts
    elif pattern == "edges":
        # Each expert takes a run of tokens in the first slot, and the other slots go to experts that have no run.
        counts = torch.tensor(_BLOCK_EDGES)[bits.permutation(len(_BLOCK_EDGES))][: experts - top_k]
        runs = torch.bucketize(place, counts.cumsum(0), right=True)
        ranks = torch.cat([runs, (experts - 1 - torch.arange(top_k - 1)).expand(tokens, -1)], dim=1)
    else:
        ranks = torch.arange(top_k).repeat(tokens, 1)
        if pattern == "skewed":
            others = max(1, top_k - 1, (experts - 2) // 2)
            ranks[:, 1:] = 1 + (ranks[:, 1:] + bits.integers(0, others, (tokens, 1))) % others
            if top_k < experts:
                ranks[-1, -1] = experts - 1
    # The first and the last expert are where offsets go wrong, so either is often the first in rank.
    order = bits.permutation(experts)
    order = (order - order[0] + (0, -1, int(order[0]))[int(bits.integers(0, 2, ()))]) % experts
    ids, arrangement = order[ranks[bits.permutation(tokens)]], int(bits.integers(0, 7, ()))
    if arrangement < 2:  # a kernel may have a shortcut for slots that are in order, or alike in all tokens
        return ids.sort(dim=1).values if arrangement else ids
    return ids.gather(1, bits.words(ids.shape, torch.int64).argsort(dim=1, stable=True))
