"""Outputs that are single products, and how far their roundings may move them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F

from samebits.contracts._rounding import TINY
from samebits.core.bits.seeded import significant_bits

Tensor = torch.Tensor
_SATURATED = 24  # from this gate on, SiLU is the identity in float32
_OVERFLOWS_FLOAT16 = 11  # as the argument of an exponential
_HAIR = 2.0**-16
_ROUNDINGS_OF_SILU = 4  # an exponential, a sum, a quotient and a product
_QUANTIZERS_FLOOR = 2.0**-20  # what is lost by keeping the scale of tiny activations above zero


@dataclass(frozen=True)
class Factors:
    """All are float64. `x` is [T, 1, 1], `down` is [T, top_k, K], and the others are [T, top_k, 1]."""

    x: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    share: Tensor  # the routing weight

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Factors:
        """Returns the factors of some tokens, or of some of their slots."""
        return Factors(*(factor[index] for factor in (self.x, self.gate, self.up, self.down, self.share)))

    @cached_property
    def activation(self) -> Tensor:
        return F.silu(self.x * self.gate) * self.x * self.up

    @cached_property
    def terms(self) -> Tensor:
        return self.activation * self.share * self.down

    def error(self, dtype: torch.dtype, is_quantized: bool) -> Tensor:
        """Returns [T, K]: how far a kernel may be from the sum of the terms, before it rounds its result."""
        unit, count = 2.0 ** -significant_bits(dtype), partial(_roundings, dtype)
        gate, up, size = self.x * self.gate, self.x * self.up, self.activation.abs()
        is_heard, in_the_gate = (self.share != 0) & (gate != 0) & (up != 0), count(self.x) + count(self.gate)
        additions = (is_heard.sum(dim=1, keepdim=True) - 1).clamp(min=0)
        steps = in_the_gate + count(self.x) + count(self.up) + count(self.share).clamp(max=2)
        steps = steps + _ROUNDINGS_OF_SILU * (gate < _SATURATED) + count(self.down)
        # The first factor is no product. And a single rounding gives the same result wherever it comes.
        roundings = (steps - 1).clamp_(min=0).add_(additions)
        error = self.terms.abs() * (roundings * ((roundings > 1) | (additions > 0)) * unit + _HAIR)
        # SiLU's tail magnifies the rounding of the gate, and float16 may lose that tail altogether.
        doubt = size * torch.expm1((in_the_gate - 1).clamp(min=0) * unit * gate.abs() * torch.sigmoid(-gate))
        doubt += size * (gate <= -_OVERFLOWS_FLOAT16) * (dtype is torch.float16)
        # Any step may be subnormal.
        tiny = 2.0**-24 if dtype is torch.float16 else TINY
        doubt += tiny * (1 + gate.abs()) * (1 + up.abs()) + _QUANTIZERS_FLOOR * is_quantized
        error += (doubt * self.share + tiny * (1 + size)) * is_heard * self.down.abs()
        return error.sum(dim=1) + (tiny * is_heard * (2 + size * self.share)).sum(dim=1)

    def described(self, token: int, column: int) -> str:
        gate, up = (self.x[token] * weight[token] for weight in (self.gate, self.up))
        return "\n".join(
            f"in slot {slot} the gate is {float(gate[slot]):.6g}, up is {float(up[slot]):.6g},"
            f" and down's weight for column {column} is {float(self.down[token, slot, column]):.6g}"
            for slot in self.share[token].nonzero()[:, 0].tolist()
        )


def _roundings(dtype: torch.dtype, factor: Tensor) -> Tensor:
    """Returns how many roundings a factor may bring. A power of two brings none, and a value of the dtype one.

    Any other is a code times a scale: each may be a product of its own, and the scale may be rounded first.
    """
    mantissa = factor.frexp().mantissa.abs()
    return (mantissa > 0.5) * (1 + 2 * (mantissa.to(dtype) != mantissa))
