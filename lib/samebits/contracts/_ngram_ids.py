"""The contract of the n-gram hash."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from samebits.core.bits.difference import Difference
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Exact
from samebits.harness.contract import Contract
from samebits.harness.problem import Problem, Recipe
from samebits.harness.scenario import THRESHOLD_ROWS, Case, Function, NamedCases
from samebits.harness.subject import Subject
from samebits.inference.table.config import NGramConfig

Build = Callable[[NGramConfig, torch.device], Function]

_SETTINGS = ("vocab", "order", "heads", "eos", "base", "layer")  # heads for each order; the size of a head's table
_REAL = dict(zip(_SETTINGS, (248_320, 3, 8, 248_044, 20_000_000, 0), strict=True))
_OTHERS = [
    dict(zip(_SETTINGS, values, strict=True)) | {"rows": [rows for rows in THRESHOLD_ROWS if rows <= most_rows]}
    for values, most_rows in (
        ((100, 3, 2, 0, 17, 0), 257),
        ((7, 2, 1, 6, 2, 0), 65),
        ((150_000, 3, 1, 70_000, 65_537, 0), 257),
        ((1000, 4, 3, 2, 100, 2), 257),
        ((50_000, 5, 1, 49_999, 3_000_000_000, 1), 65),
    )
]


def ngram_ids(build: Build, **options: Any) -> Subject:
    """`build(config, device)` returns `hash`, and `hash(tokens, starts, context)` gives int64 [tokens, heads]."""
    contract = Contract(
        "ngram_ids",
        ["tokens", "starts", "context"],
        [Recipe("", _draw)],
        variants=[_REAL],
        points=_OTHERS,
        weights=_layer_seed_and_eos,
        build=lambda build, problem, *_: build(problem.derived(_config), problem.device),
        special_cases=_splits,
        one_right_answer=True,
    )
    return contract(build, **options)


def _layer_seed_and_eos(problem: Problem, bits: Seeded) -> tuple[int, int, int]:
    return (
        problem.layer + problem.instance,
        1234 + problem.seed + problem.instance,
        1 if problem.instance else problem.eos,
    )


def _config(problem: Problem) -> NGramConfig:
    layer, seed, eos = problem.weights
    return NGramConfig(
        vocab_size=problem.vocab, ngram_size=problem.order, heads_per_ngram=problem.heads, eos_token_id=eos, seed=seed,
        ngram_vocab_size_base=problem.base, make_ngram_vocab_size_divisible_by=8, layer=layer,
    )  # fmt: skip


def _ids_by_definition(
    config: NGramConfig, tokens: list[int], starts: list[int], context: list[list[int]]
) -> list[list[int]]:
    """Returns the ids, worked out one token at a time in Python's own integers."""
    rows = []
    for (start, end), history in zip(pairwise(starts), context, strict=True):
        for token in tokens[start:end]:
            mixed, mixes, ended = token * config.multipliers[0], [], False
            for multiplier, earlier in zip(config.multipliers[1:], reversed(history), strict=False):
                ended = ended or earlier == config.eos_token_id
                mixed ^= (config.eos_token_id if ended else earlier) * multiplier
                mixes += [mixed] * config.heads_per_ngram
            rows.append(
                [mix % size + at for mix, size, at in zip(mixes, config.head_sizes, config.head_offsets, strict=True)]
            )
            history.append(token)
    return rows


def _draw(problem: Problem, rows: int, bits: Seeded, requests: int = 0) -> Case:
    """Boundaries fall anywhere, so requests may be empty."""
    cuts = bits.integers(0, rows, ((requests or min(rows, 4) + 1) - 1,)).sort().values
    return _case(problem, [0, *cuts.tolist(), rows], bits)


def _case(problem: Problem, starts: list[int], bits: Seeded, after_zeros: bool = False) -> Case:
    config = problem.derived(_config)
    # The ends of the vocabulary, what a narrow comparison takes for EOS, and what a head's size divides.
    near_eos = (config.eos_token_id + sign * step for sign in (1, -1) for step in (1, 1 << 8, 1 << 16))
    special = [0, config.vocab_size - 1, *near_eos, *config.head_sizes]
    special_tokens = torch.tensor([token for token in special if 0 <= token < config.vocab_size])

    def some_tokens(*shape: int) -> torch.Tensor:
        tokens, lot = bits.integers(0, config.vocab_size - 1, shape), bits.integers(0, 23, shape)
        tokens = torch.where(lot < 5, special_tokens[bits.integers(0, len(special_tokens) - 1, shape)], tokens)
        return tokens.masked_fill(lot >= 20, config.eos_token_id)

    tokens, context = some_tokens(starts[-1]), some_tokens(len(starts) - 1, config.ngram_size - 1)
    if after_zeros:  # the hash is then a multiple of the token
        tokens, context = special_tokens[torch.arange(len(tokens)) % len(special_tokens)], context * 0

    def explain(difference: Difference, actual: torch.Tensor) -> str:
        place = difference.samples[0].index[0]
        request = bisect_right(starts, place) - 1
        window = [*context[request].tolist(), *tokens[starts[request] : place + 1].tolist()][-config.ngram_size :]
        where = f"token {place - starts[request]} of request {request}"
        return f"the first wrong row is {where}; its n-gram is {window}, oldest first, and EOS is {config.eos_token_id}"

    ids = _ids_by_definition(config, tokens.tolist(), starts, context.tolist())
    expected = torch.tensor(ids, dtype=torch.int64).view(len(tokens), config.heads)
    return Case((tokens, torch.tensor(starts), context), Exact(expected, explain=explain), may_refuse=not len(tokens))


def _splits(problem: Problem) -> NamedCases:
    """Yields other ways to split a number of tokens into requests."""
    for rows in problem.rows:
        if rows <= 1025 or rows == problem.rows[-1]:
            for name, requests in {"split": 0, "other-split": 0, "one-request": 1, "many-empty": rows + 3}.items():
                yield f"rows={rows}-{name}", partial(_draw, problem, rows, problem.bits(rows, name), requests)
            yield (
                f"rows={rows}-decoding",
                partial(_case, problem, list(range(rows + 1)), problem.bits(rows, "decoding")),
            )
    chosen = {"after-zeros": list(range(33))}
    for length in (1, 2, 3, 5):
        starts = chosen[f"all-of-length-{length}"] = list(range(0, 6 * length + 1, length))
        chosen[f"nearly-all-of-length-{length}"] = [*starts[:3], starts[3] - 1, *starts[4:]]
    for name, starts in chosen.items():
        if problem.nearest_rows(starts[-1]) == starts[-1]:
            yield name, partial(_case, problem, starts, problem.bits(name), name == "after-zeros")
    yield "rows=0", partial(_draw, problem, 0, problem.bits(0))
