"""The fixed schedule: which requests arrive when, and the conditions that it provokes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import cycle, islice

SPANS = 5  # the longest request is this many spans, and a span is a whole number of cache blocks
FEWEST_TOKENS = 80
# Tokens a step. They fall on, above and below the sizes that graphs are captured for.
_BUDGETS = (61, 40, 23, 64, 13, 32, 50)
_LARGEST_USUAL_BLOCK = 128  # beyond it the budgets grow, since a hybrid model is chunked only at a block's edge
_ECHOED = 6  # n-gram speculation looks for the last five tokens by default


class Condition(StrEnum):
    """What a busy server does. Of two that would each explain a failure, the earlier is named."""

    CHUNKED_PREFILL = "chunked prefill"
    RECYCLED_BLOCKS = "recycled blocks"
    PREFIX_CACHE = "prefix cache"
    MIXED_BATCHES = "mixed batches"
    PREEMPTION = "preemption"


@dataclass(frozen=True)
class Request:
    tokens: tuple[int, ...]
    prompt_length: int  # the other tokens are decoded
    arrival: int  # in steps since its wave began


@dataclass(frozen=True)
class Wave:
    """Requests that arrive once the wave before has ended."""

    requests: Sequence[Request]
    evicts_first: bool = False  # so that it gets the blocks that earlier requests wrote
    runs_out_of_blocks: bool = False


@dataclass(frozen=True)
class Schedule:
    waves: Sequence[Wave]
    budgets: Sequence[int]  # the most tokens in each step, in turn

    @property
    def requests(self) -> list[Request]:
        return [request for wave in self.waves for request in wave.requests]


def usual_tokens(device: str, block_size: int) -> int:
    """Returns the length of the longest request, where the user gives none."""
    return max(SPANS * block_size, FEWEST_TOKENS * (1 if device == "cpu" else 4))


def make_schedule(text: Sequence[int], longest: int, block_size: int) -> Schedule:
    """Returns the schedule whose longest request has `longest` tokens. Its requests are cut from `text`."""
    span = longest // SPANS // block_size * block_size or longest // SPANS
    stretch = min(max(1, span // 32), 4)  # longer requests decode more, too
    request = partial(_request, cycle(text), stretch)
    short, long = request(span - 3, 4, 0), request(longest - 6 * stretch, 6, 0)
    one_token = request(1, 2, 2)
    forks_within_a_block = request(2 * span + 12, 2, 3, long.tokens[: 2 * span + 5])
    is_cached_whole = request(span, 1, 5, long.tokens[:span])
    # These decode across the edge of a block, each at another step.
    crowd = [request(2 * span - 3, 4, 0), request(span - 5, 6, 1), request(2 * span - 10, 12, 1)]
    was_evicted = request(2 * span + 2, 1, 0, long.tokens[: 2 * span])
    next_turn = request(len(crowd[-1].tokens) + 5, 2, 1, crowd[-1].tokens)
    waves = [
        Wave([short, long, one_token, forks_within_a_block, is_cached_whole]),
        Wave(crowd, evicts_first=True, runs_out_of_blocks=True),
        Wave([was_evicted, next_turn]),
    ]
    return Schedule(waves, [*_budgets(block_size), 2 * span + 13])


def make_brief_schedule(text: Sequence[int], block_size: int) -> Schedule:
    """Returns about the fewest tokens that provoke every condition, for a comparison that keeps every site."""
    span, request = max(block_size, 32), partial(_request, cycle(text), 1)
    first = request(span + 9, 2, 0)
    prefix = first.tokens[:span]
    waves = [
        Wave([request(3, 5, 0), first, request(span + 3, 1, 3, prefix)]),
        Wave([request(span - 3, 4, 0), request(span - 10, 12, 1)], evicts_first=True, runs_out_of_blocks=True),
        Wave([request(span + 2, 1, 0, prefix)]),
    ]
    return Schedule(waves, sorted(_budgets(block_size)))


def _budgets(block_size: int) -> list[int]:
    return [budget * (1 if block_size <= _LARGEST_USUAL_BLOCK else block_size // 32) for budget in _BUDGETS]


def _request(
    source: Iterator[int], stretch: int, prompt_length: int, decoded: int, arrival: int, prefix: Sequence[int] = ()
) -> Request:
    """Returns a request. Where there is room, decoding repeats the request's start and then departs from it.

    So n-gram speculation has drafts that are accepted, and drafts that are rejected.
    """
    decoded *= stretch
    tokens = [*prefix, *islice(source, prompt_length + decoded - len(prefix))]
    start, length = prompt_length - _ECHOED, _ECHOED + decoded // 2
    if start >= max(len(prefix), length):
        tokens[start : start + length] = tokens[:length]
    return Request(tuple(tokens), prompt_length, arrival)
