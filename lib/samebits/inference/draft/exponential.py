"""An exponential made of IEEE additions and multiplications alone, so that every device gives the same last bit."""

from __future__ import annotations

import math

import torch

from samebits.core.bits.seeded import powers_of_two

LOWEST = -700.0  # below this the result is of no interest, and would be subnormal
LOG2_E = 1 / math.log(2)
# ln 2 in two parts. The first has 32 bits, so its product with a small integer is exact.
LN2_HIGH, LN2_LOW = float.fromhex("0x1.62e42fee00000p-1"), float.fromhex("0x1.a39ef35793c76p-33")
TAYLOR = tuple(1 / math.factorial(power) for power in range(13, -1, -1))


def portable_exp(x: torch.Tensor) -> torch.Tensor:
    """Returns exp(x) for float64 x <= 0, within 2 ULP. Each step is its own torch operation, so none is fused."""
    x = x.clamp(min=LOWEST)
    twos = (x * LOG2_E).round()
    rest = (x - twos * LN2_HIGH) - twos * LN2_LOW
    series = torch.full_like(x, TAYLOR[0])
    for coefficient in TAYLOR[1:]:
        series.mul_(rest).add_(coefficient)
    return series * powers_of_two(twos.long())
