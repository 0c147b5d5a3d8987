"""Seeded data that is the same on every device and release, because it comes from raw integer bits."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch


class Seeded:
    """A stream of random bits, whose seed is the given labels."""

    def __init__(self, *labels: object) -> None:
        key = hashlib.sha256("/".join(map(str, labels)).encode()).digest()
        self._stream = np.random.PCG64(int.from_bytes(key, "little"))

    def words(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor in which every bit pattern of `dtype` is equally likely."""
        count = math.prod(shape)
        raw = self._stream.random_raw(max(1, -(-count * dtype.itemsize // 8)))
        return torch.from_numpy(raw).view(dtype)[:count].view(tuple(shape))

    def integers(self, low: int, high: int, shape: Sequence[int]) -> torch.Tensor:
        """Returns int64 values from `low` to `high`, both included."""
        return torch.from_numpy(self._integers(low, high, math.prod(shape))).view(tuple(shape))

    def _integers(self, low: int, high: int, count: int) -> np.ndarray:
        values, choices = self._stream.random_raw(max(1, count)).view(np.int64)[:count], int(high - low + 1)
        if count and not choices:
            raise ValueError(f"there is no integer from {low} to {high}")
        if choices & (choices - 1):
            values -= values // choices * choices  # numpy divides by a constant four times as fast as `%` does
        else:
            values &= choices - 1
        values += int(low)
        return values

    def signs(self, shape: Sequence[int]) -> torch.Tensor:
        return self.integers(0, 1, shape).mul_(2).sub_(1)

    def permutation(self, count: int) -> torch.Tensor:
        return self.words((count,), torch.int64).argsort(stable=True)

    def uniform(
        self, shape: Sequence[int], dtype: torch.dtype, *, bound: float = 1.0, device: torch.device | str = "cpu"
    ) -> torch.Tensor:
        """Returns values that are evenly spread between -bound and bound."""
        return self.words(shape, torch.int16).to(device).float().mul_(bound / 32768).to(dtype)

    def floats(
        self, shape: Sequence[int], dtype: torch.dtype, exponents: tuple[int, int], *, bits: int | None = None
    ) -> torch.Tensor:
        """Returns floats of either sign, with exponents from the range and `bits` significant bits (default: all)."""
        fraction_bits, count = (bits or significant_bits(dtype)) - 1, math.prod(shape)
        words = self._integers(0, (1 << fraction_bits) - 1, count)  # these become the bits of float64 values
        words <<= 52 - fraction_bits
        words |= self._integers(1, 2, count) << 63
        words |= self._integers(exponents[0] + 1023, exponents[1] + 1023, count) << 52
        return torch.from_numpy(words.view(np.float64)).to(dtype).view(tuple(shape))


def significant_bits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """Returns 2 ** exponents in float64. It sets the bits itself, since no library promises an exact `pow`."""
    return ((exponents + 1023) << 52).view(torch.float64)
