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
        return self.words(shape, torch.int64).remainder(high - low + 1).add_(low)

    def signs(self, shape: Sequence[int]) -> torch.Tensor:
        return self.integers(0, 1, shape) * 2 - 1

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
        fraction_bits = (bits or significant_bits(dtype)) - 1
        significand = self.integers(1 << fraction_bits, (2 << fraction_bits) - 1, shape) * self.signs(shape)
        return (significand * powers_of_two(self.integers(*exponents, shape) - fraction_bits)).to(dtype)


def significant_bits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """Returns 2 ** exponents in float64. It sets the bits itself, since no library promises an exact `pow`."""
    return ((exponents + 1023) << 52).view(torch.float64)
