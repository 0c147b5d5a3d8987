"""The contract of the n-gram hash."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from samebits.contracts._subjects import Claims, KnownFailures, subject_of
from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import Difference
from samebits.core.bits.seeded import Seeded
from samebits.harness.scenario import THRESHOLD_ROWS, Case, Contract, Function, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import Snapshot
from samebits.inference.table.config import NGramConfig

Build = Callable[[NGramConfig, torch.device], Function]

_FIELDS = ("vocab_size", "ngram_size", "heads_per_ngram", "eos_token_id", "ngram_vocab_size_base", "layer")
# The values of those fields, and the most tokens in a batch. The second has a real model's size.
_CONFIGS = (
    ((100, 3, 2, 0, 17, 0), 257),
    ((248_320, 3, 8, 248_044, 20_000_000, 0), THRESHOLD_ROWS[-1]),
    ((7, 2, 1, 6, 2, 0), 65),
    ((150_000, 3, 1, 70_000, 65_537, 0), 257),
    ((1000, 4, 3, 2, 100, 2), 257),
    ((50_000, 5, 1, 49_999, 3_000_000_000, 1), 65),
)


def ngram_ids(build: Build, *, claims: Claims = (), known_failures: KnownFailures = None) -> Subject:
    """`build(config, device)` returns `hash`, and `hash(tokens, starts, context)` gives int64 [tokens, heads]."""

    def domain(purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
        for values, max_rows in _CONFIGS if purpose is Purpose.ANSWERS else [(_CONFIGS[1][0], 513)]:
            fields = dict(zip(_FIELDS, values, strict=True))
            yield _Hash(build, NGramConfig(**fields, seed=1234 + seed, make_ngram_vocab_size_divisible_by=8), max_rows)

    return subject_of(Contract("ngram_ids", build, domain), claims, known_failures)


def _ids_by_definition(
    config: NGramConfig, tokens: list[int], starts: list[int], context: list[list[int]]
) -> list[list[int]]:
    """In Python's own integers, one token at a time."""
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


@dataclass
class _Hash(Scenario):
    make: Build
    config: NGramConfig
    max_rows: int

    one_right_answer = True

    def __post_init__(self) -> None:
        config = self.config
        self.name = f"vocab{config.vocab_size}-order{config.ngram_size}-heads{config.heads}-layer{config.layer}"

    def build(self, device: torch.device, place: Callable[[torch.Tensor], torch.Tensor]) -> Function:
        return self.make(self.config, device)

    def draw(self, rows: int, label: str = "", requests: int = 0) -> Case:
        """Boundaries fall anywhere, so requests may be empty."""
        bits = Seeded(self.config.seed, self.name, rows, label, requests)
        cuts = bits.integers(0, rows, ((requests or min(rows, 4) + 1) - 1,)).sort().values
        return self._case([0, *cuts.tolist(), rows], label)

    def _case(self, starts: list[int], label: str = "") -> Case:
        config, bits = self.config, Seeded(self.config.seed, self.name, starts, label)
        # The ends of the vocabulary, what a narrow comparison takes for EOS, and what a head's size divides.
        near_eos = (config.eos_token_id + sign * step for sign in (1, -1) for step in (1, 1 << 8, 1 << 16))
        special = [0, config.vocab_size - 1, *near_eos, *config.head_sizes]
        special_tokens = torch.tensor([token for token in special if 0 <= token < config.vocab_size])

        def some_tokens(*shape: int) -> torch.Tensor:
            tokens, lot = bits.integers(0, config.vocab_size - 1, shape), bits.integers(0, 23, shape)
            tokens = torch.where(lot < 5, special_tokens[bits.integers(0, len(special_tokens) - 1, shape)], tokens)
            return tokens.masked_fill(lot >= 20, config.eos_token_id)

        tokens, context = some_tokens(starts[-1]), some_tokens(len(starts) - 1, config.ngram_size - 1)
        if label == "after-zeros":  # the hash is then a multiple of the token
            tokens, context = special_tokens[torch.arange(len(tokens)) % len(special_tokens)], context * 0
        ids = _ids_by_definition(config, tokens.tolist(), starts, context.tolist())
        expected = torch.tensor(ids, dtype=torch.int64).view(len(tokens), config.heads)
        return Case((tokens, torch.tensor(starts), context), expected, may_refuse=not len(tokens))

    def cases(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        for rows in self.within(THRESHOLD_ROWS):
            yield f"rows={rows}", partial(self.draw, rows)
            if rows <= 1025 or rows == self.max_rows:
                yield f"rows={rows}-other-split", partial(self.draw, rows, "other")
                yield f"rows={rows}-one-request", partial(self.draw, rows, requests=1)
                yield f"rows={rows}-decoding", partial(self._case, list(range(rows + 1)))
                yield f"rows={rows}-many-empty", partial(self.draw, rows, requests=rows + 3)
        for length in (1, 2, 3, 5):
            starts = list(range(0, 6 * length + 1, length))
            yield f"all-of-length-{length}", partial(self._case, starts)
            yield f"nearly-all-of-length-{length}", partial(self._case, [*starts[:3], starts[3] - 1, *starts[4:]])
        yield "after-zeros", partial(self._case, list(range(33)), "after-zeros")
        yield "rows=0", partial(self.draw, 0)

    def hint(self, case: Case, actual: Snapshot) -> str:
        difference = find_difference(next(iter(actual.values())), case.expected)
        if not isinstance(difference, Difference):
            return ""
        tokens, starts, context = (tensor.tolist() for tensor in case.inputs)
        place = difference.samples[0].index[0]
        request = bisect_right(starts, place) - 1
        window = [*context[request], *tokens[starts[request] : place + 1]][-self.config.ngram_size :]
        where, eos = f"token {place - starts[request]} of request {request}", self.config.eos_token_id
        return f"the first wrong row is {where}; its n-gram is {window}, oldest first, and EOS is {eos}"

    def siblings(self) -> list[Scenario]:
        changes: list[dict[str, Any]] = [
            {"layer": self.config.layer + 1},
            {"seed": self.config.seed + 1},
            {"eos_token_id": 1},
        ]
        return [replace(self, config=replace(self.config, **change)) for change in changes]

    def name_of_input(self, number: int) -> str:
        return ("tokens", "starts", "context")[number]
