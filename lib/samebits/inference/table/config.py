"""The constants of the n-gram hash."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate

from samebits.core.errors import InputError

_GOLDEN, _MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1
_SEED_STEP_PER_LAYER = 10007
_MOST_PRIMES = 1 << 14
_RANGES = {
    "vocab_size": (1, 1 << 62),
    "ngram_size": (2, 64),
    "heads_per_ngram": (1, 1024),
    "seed": (-(1 << 63), _MASK),
    "ngram_vocab_size_base": (1, 1 << 40),
    "make_ngram_vocab_size_divisible_by": (1, 1 << 40),
    "layer": (0, _MOST_PRIMES),
}


@dataclass(frozen=True, kw_only=True)
class NGramConfig:
    vocab_size: int
    ngram_size: int
    heads_per_ngram: int
    eos_token_id: int
    seed: int
    ngram_vocab_size_base: int
    make_ngram_vocab_size_divisible_by: int
    layer: int = 0
    multipliers: tuple[int, ...] = field(init=False, repr=False, compare=False)  # for the token, then its predecessors
    head_sizes: tuple[int, ...] = field(init=False, repr=False, compare=False)
    head_offsets: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            _require_between(name, getattr(self, name), low, high)
        _require_between("eos_token_id", self.eos_token_id, 0, self.vocab_size - 1)
        _require_between("(layer + 1) * heads", (self.layer + 1) * self.heads, 1, _MOST_PRIMES)

        bound, seed = max(1, ((1 << 63) - 1) // self.vocab_size // 2), self.seed + _SEED_STEP_PER_LAYER * self.layer
        multipliers = (2 * (_splitmix64(seed + _GOLDEN * (i + 1)) % bound) + 1 for i in range(self.ngram_size))
        sizes = _primes_from(self.ngram_vocab_size_base, (self.layer + 1) * self.heads)[-self.heads :]
        object.__setattr__(self, "multipliers", tuple(multipliers))
        object.__setattr__(self, "head_sizes", sizes)
        object.__setattr__(self, "head_offsets", tuple(accumulate(sizes[:-1], initial=0)))

    @property
    def heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def rows(self) -> int:
        """Returns how many rows the table has."""
        return sum(self.head_sizes) + -sum(self.head_sizes) % self.make_ngram_vocab_size_divisible_by


def _require_between(name: str, value: int, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InputError(f"{name} must be an int from {low:,} to {high:,}, not {value!r}")


def _splitmix64(state: int) -> int:
    mixed = (state + _GOLDEN) & _MASK
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> shift) * factor & _MASK
    return mixed ^ mixed >> 31


def _primes_from(base: int, count: int) -> tuple[int, ...]:
    from sympy import nextprime

    return tuple(accumulate(range(count), lambda prime, _: int(nextprime(prime)), initial=base - 1))[1:]
