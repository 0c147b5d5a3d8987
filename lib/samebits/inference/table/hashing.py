"""The n-gram hash: the row that each head reads for each token."""

from __future__ import annotations

import torch

from samebits.core.errors import InputError
from samebits.inference.table.config import NGramConfig


def ngram_ids(config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
    """Returns the row that each head reads for each token, as int64 [T, heads].

    `tokens` [T] holds R requests end to end, `starts` [R + 1] their boundaries, and `context` [R, n - 1] the tokens
    before each. Values cannot be checked during capture or compiling; there, bad ones give id -1, which tables refuse.
    """
    require_batch(config, tokens, starts, context)
    ids = unchecked_ids(config, tokens, starts, context)
    if torch.compiler.is_compiling() or (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
        return ids
    if (ids[:, 0] < 0).any() | (starts[-1] != len(tokens)):
        raise InputError(explain_bad_values(config, tokens, starts, context))
    return ids


def require_batch(config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> None:
    """Refuses wrong types, shapes and devices, which can be checked without reading a value."""
    for name, tensor, dimensions in (("tokens", tokens, 1), ("starts", starts, 1), ("context", context, 2)):
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.int64, torch.int32):
            raise InputError(f"{name} must be an int64 or int32 tensor")
        if tensor.dim() != dimensions or tensor.device != tokens.device:
            raise InputError(
                f"{name} must be {dimensions}-D and on {tokens.device}, not {list(tensor.shape)} on {tensor.device}"
            )
    if context.shape != (starts.shape[0] - 1, config.ngram_size - 1):
        raise InputError(
            f"{starts.shape[0]} boundaries need a context of [{starts.shape[0] - 1}, {config.ngram_size - 1}], "
            f"not {list(context.shape)}"
        )
    if tokens.shape[0] and not context.shape[0]:
        raise InputError("there are tokens, but no request")


def unchecked_ids(
    config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor
) -> torch.Tensor:
    """Returns the ids without waiting for the GPU. Tokens from starts[-1] on are padding: they get row 0 of a head."""
    if not tokens.shape[0]:
        return tokens.new_empty((0, config.heads), dtype=torch.int64)
    if tokens.is_cuda and not torch.compiler.is_compiling():
        from samebits.inference.table import hash_kernel

        return hash_kernel.ngram_ids(config, tokens, starts, context)
    return reference_ids(config, tokens, starts, context)


def reference_ids(
    config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor
) -> torch.Tensor:
    """Hashes in plain torch. It is the CPU path, and the oracle of the Triton kernel."""
    tokens, starts, context = tokens.long(), starts.long().contiguous(), context.long()
    place, older = torch.arange(tokens.shape[0], device=tokens.device), config.ngram_size - 1
    request = torch.searchsorted(starts, place, right=True).sub(1).clamp(0, context.shape[0] - 1)
    depth = place - starts[request]

    mixed, orders = tokens * config.multipliers[0], []
    bad, ended = (tokens < 0) | (tokens >= config.vocab_size), torch.zeros_like(place, dtype=torch.bool)
    for back in range(1, config.ngram_size):
        remembered = context[request, (older + depth - back).clamp(0, older - 1)]
        token = torch.where(depth >= back, tokens[(place - back).clamp(min=0)], remembered)
        token = token.masked_fill(ended, config.eos_token_id)
        ended, bad = token == config.eos_token_id, bad | (token < 0) | (token >= config.vocab_size)
        mixed = mixed ^ token * config.multipliers[back]
        orders.append(mixed)

    live = place < starts[-1]
    per_head = torch.stack(orders, dim=1).mul(live[:, None]).repeat_interleave(config.heads_per_ngram, dim=1)
    sizes, offsets = (torch.tensor(row, device=tokens.device) for row in (config.head_sizes, config.head_offsets))
    malformed = (starts[0] != 0) | (starts[-1] > tokens.shape[0]) | (starts[1:] < starts[:-1]).any()
    return (per_head % sizes + offsets).masked_fill((bad & live | malformed)[:, None], -1)


def explain_bad_values(config: NGramConfig, tokens: torch.Tensor, starts: torch.Tensor, context: torch.Tensor) -> str:
    for name, values in (("tokens", tokens[: max(0, int(starts[-1]))]), ("context", context)):
        if len(outside := values[(values < 0) | (values >= config.vocab_size)]):
            return f"{name} holds {int(outside[0])}, which is outside the vocabulary of {config.vocab_size:,}"
    return f"starts must rise from 0 to the {len(tokens):,} tokens, and is {starts[:16].tolist()}"
