"""The number formats of quantized weights. A *code* is what is stored, and its *level* is the number that it means."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_FLOAT32_EXPONENT = 0x7F800000


@dataclass(frozen=True)
class Grid:
    """An integer's code is its level plus a zero point, which is `middle` unless one is stored."""

    name: str
    bits: int
    exponent_bits: int = 0
    largest: float = 0  # of a float's levels
    finest: float = 1  # the distance between the two closest levels

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def middle(self) -> int:
        return 0 if self.is_float else 1 << (self.bits - 1)

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest and the highest level, with the zero point in the middle."""
        return (-self.largest, self.largest) if self.is_float else (-self.middle, self.middle - 1)

    def levels(self, codes: torch.Tensor) -> torch.Tensor:
        """Returns the float32 levels of uint8 codes. E4M3's NaN reads as 480."""
        if not self.is_float:
            return (codes - self.middle).view(torch.int8).float()
        # The code's bits are moved to their places in a float16. That is several times faster than torch's own cast.
        mantissa_bits = self.bits - 1 - self.exponent_bits
        signed = (codes if self.bits == 8 else codes << 4).view(torch.int8).to(torch.int16)
        magnitude = (1 << (self.bits - 1)) - 1
        signed <<= 2 + self.bits - mantissa_bits
        signed &= -0x8000 | magnitude << (10 - mantissa_bits)
        return signed.view(torch.float16).float().mul_(2.0 ** (16 - 2 ** (self.exponent_bits - 1)))

    def steps(self, levels: torch.Tensor) -> torch.Tensor:
        """Returns the distance between a float grid's levels, at each of `levels` [rows, K].

        Error compensation moves small elements as far as typical ones, so no step is finer than a typical element's.
        """
        mantissa_bits = self.bits - 1 - self.exponent_bits
        typical = levels.new_full((1, 1), 2)  # FP4's scales are so local that 2 is always typical
        if self.bits == 8:
            typical = (levels.norm(dim=1, keepdim=True) / levels.shape[1] ** 0.5).clamp_(min=8 * self.finest)
        binades = [(part.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32) for part in (levels, typical)]
        return torch.maximum(*binades, out=binades[0]).mul_(2.0**-mantissa_bits)


INT4, INT8 = Grid("INT4", 4), Grid("INT8", 8)
FP4 = Grid("FP4", 4, exponent_bits=2, largest=6, finest=0.5)
FP8 = Grid("FP8", 8, exponent_bits=4, largest=448, finest=2**-9)
