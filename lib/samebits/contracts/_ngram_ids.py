"""The contract of the n-gram hash."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch

from samebits.bits.seeded import Seeded
from samebits.checks.scenario import THRESHOLD_ROWS, Case, Contract, Function, Purpose, Scenario
from samebits.checks.subject import Subject
from samebits.contracts._subjects import Claims, KnownFailures, subject_of
from samebits.table.config import NGramConfig

Build = Callable[[NGramConfig, torch.device], Function]

_FIELDS = ("vocab_size", "ngram_size", "heads_per_ngram", "eos_token_id", "ngram_vocab_size_base", "layer")
# The values of those fields, and the most tokens in a batch. The second has a real model's size.
_CONFIGS = (
    ((100, 3, 2, 0, 17, 0), 257),
    ((248_320, 3, 8, 248_044, 20_000_000, 0), THRESHOLD_ROWS[-1]),
    ((7, 2, 1, 6, 2, 0), 65),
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

    def draw(self, rows: int, label: str = "", requests: int = 0, decoding: bool = False) -> Case:
        """Boundaries fall anywhere, so requests may be empty; when decoding, each request has one token."""
        config, requests = self.config, rows if decoding else requests or min(rows, 4) + 1
        bits = Seeded(config.seed, self.name, rows, label, requests)

        def some_tokens(*shape: int) -> torch.Tensor:
            tokens, lot = bits.integers(0, config.vocab_size - 1, shape), bits.integers(0, 23, shape)
            tokens = tokens.masked_fill(lot == 0, 0).masked_fill(lot == 1, config.vocab_size - 1)
            return tokens.masked_fill(lot >= 20, config.eos_token_id)

        cuts = torch.arange(1, rows) if decoding else bits.integers(0, rows, (requests - 1,)).sort().values
        starts = torch.cat([torch.tensor([0]), cuts, torch.tensor([rows])])
        inputs = (some_tokens(rows), starts, some_tokens(requests, config.ngram_size - 1))
        ids = _ids_by_definition(config, *(tensor.tolist() for tensor in inputs))
        return Case(inputs, torch.tensor(ids, dtype=torch.int64).view(rows, config.heads), may_refuse=rows == 0)

    def cases(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        for rows in self.within(THRESHOLD_ROWS):
            yield f"rows={rows}", partial(self.draw, rows)
            if rows <= 1025 or rows == self.max_rows:
                yield f"rows={rows}-other-split", partial(self.draw, rows, "other")
                yield f"rows={rows}-one-request", partial(self.draw, rows, requests=1)
                yield f"rows={rows}-decoding", partial(self.draw, rows, decoding=True)
                yield f"rows={rows}-many-empty", partial(self.draw, rows, requests=rows + 3)
        yield "rows=0", partial(self.draw, 0)

    def sibling(self) -> Scenario:
        return replace(self, config=replace(self.config, layer=self.config.layer + 1))
