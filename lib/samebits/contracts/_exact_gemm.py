"""Weights and activations on which every correct INT4 GEMM gives the same bytes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

import torch

from samebits.contracts._int4_data import exact_bits, random_nibbles
from samebits.core.bits.seeded import Seeded, powers_of_two

_SPARSE_ENTRIES = 8
_WIDEST_SUM_BITS = 16  # leaves float32 room for a kernel that adds an offset to the codes and takes it off later
_POWER_OF_TWO_CODES = torch.tensor([-8, -4, -2, -1, 0, 1, 2, 4], dtype=torch.int8)


class Kind(StrEnum):
    ONE_HOT = "one-hot"  # any scales; each output is one dequantized weight
    SUMS = "sums"  # small integers times two adjacent powers of two; every partial sum is exact
    MANTISSA = "mantissa"  # powers of two times one full activation, which must pass through unrounded
    CANCELLING = "cancelling"  # not exact at all: huge terms cancel, and what is left shows the order


@dataclass(frozen=True)
class Gemm:
    kind: Kind
    dtype: torch.dtype
    group_size: int
    outputs: int  # N
    columns: int  # K

    def weight(self, bits: Seeded) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns codes int8 [N, K] in -8..7, and scales [N, groups] of both signs."""
        shape, narrow = (self.outputs, -(-self.columns // self.group_size)), self.dtype is torch.float16
        codes = random_nibbles(bits, self.outputs, self.columns).view(torch.int8).sub_(8)
        if self.kind is Kind.ONE_HOT:
            usual = bits.floats(shape, self.dtype, (-10, -3), bits=exact_bits(self.dtype))
            extreme = bits.floats(shape, self.dtype, (-24, 10) if narrow else (-40, 30), bits=exact_bits(self.dtype))
            lot = bits.integers(0, 31, shape)
            return codes, torch.where(lot < 8, extreme, usual).masked_fill_(lot == 31, 0)
        if self.kind is Kind.SUMS:
            exponents = bits.integers(-11, -7, (self.outputs, 1)) + bits.integers(0, 1, shape)
            return codes, (powers_of_two(exponents) * bits.signs(shape)).to(self.dtype)
        if self.kind is Kind.MANTISSA:
            codes = _POWER_OF_TWO_CODES[(codes & 7).int()]
            codes[:, : min(1, self.columns - 1)] = 0  # an activation in this column adds nothing, however large
            return codes, bits.floats(shape, self.dtype, (-6, 0), bits=1)
        scales, groups = bits.floats(shape, self.dtype, (-7, -6), bits=exact_bits(self.dtype)), self._mirrored_groups
        scales[:, groups : 2 * groups] = scales[:, :groups]
        codes[:, self._mirrored : 2 * self._mirrored] = codes[:, : self._mirrored]
        return codes, scales

    @property
    def _mirrored_groups(self) -> int:
        return self.columns // self.group_size // 2

    @property
    def _mirrored(self) -> int:
        """Returns how many of its first columns a cancelling weight repeats."""
        return self._mirrored_groups * self.group_size

    def activations(self, bits: Seeded, rows: int, dense: torch.Tensor | None) -> torch.Tensor:
        """Returns x [rows, K]. `dense` is the weight if partial sums may outgrow bfloat16, else None."""
        if self.kind is Kind.CANCELLING:
            return self._cancelling(bits, rows)
        if self.kind is Kind.ONE_HOT:
            return self._scattered(bits, bits.signs((rows, 1)))
        if self.kind is Kind.MANTISSA:
            return self._full_mantissas(bits, rows, dense is not None)
        if dense is None:
            x = self._scattered(bits, bits.signs((rows, min(_SPARSE_ENTRIES, self.columns))))
        else:
            x = self._dense_integers(bits, rows, dense)
        # A power of two for a whole row changes no rounding, and makes every entry of some rows an outlier.
        return x * powers_of_two(bits.integers(-3, 5, (rows, 1)) * bits.integers(0, 1, (rows, 1))).to(self.dtype)

    def _scattered(self, bits: Seeded, values: torch.Tensor) -> torch.Tensor:
        """Returns rows of zeros with these values in them. Consecutive rows use up every column,
        starting with the last, where tails go wrong."""
        order = torch.cat([torch.tensor([self.columns - 1]), bits.permutation(self.columns - 1)])
        places = order[torch.arange(values.numel()).view(values.shape) % self.columns]
        return torch.zeros(len(values), self.columns, dtype=self.dtype).scatter_(1, places, values.to(self.dtype))

    def _full_mantissas(self, bits: Seeded, rows: int, sums_in_fp32: bool) -> torch.Tensor:
        exponents = (-20, 9) if self.dtype is torch.float16 else (-30, 30)
        values = bits.floats((rows, 1), self.dtype, exponents, bits=exact_bits(self.dtype))
        x, precision = self._scattered(bits, values), exact_bits(self.dtype)
        if sums_in_fp32 and precision < _WIDEST_SUM_BITS and min(self.columns, self.group_size) >= 4:
            # Beside a much larger entry, which a shared exponent or scale for the row does not survive.
            exponent = values[1::4, 0].double().frexp().exponent.long() - 1
            x[1::4, 0] = powers_of_two(exponent + _WIDEST_SUM_BITS - precision).to(self.dtype)
            # A tie in the output and a far smaller term that breaks it, which rounding in two steps loses.
            ties = x[2::4].zero_()
            sizes = powers_of_two(bits.integers(2, 6, (len(ties), 1)) - torch.tensor([0, precision, _WIDEST_SUM_BITS]))
            ties[:, 1:4] = sizes * bits.signs((len(ties), 3))
        return x

    def _dense_integers(self, bits: Seeded, rows: int, weight: torch.Tensor) -> torch.Tensor:
        x = bits.words((rows, self.columns), torch.uint8).float().mul_(9 / 256).floor_().sub_(4)
        # Every other row follows the signs of one weight row, then opposes them: that sum climbs high and comes
        # back, which a narrow accumulator does not survive.
        turn = torch.where(torch.arange(self.columns) < self.columns // 2, 1, -1)
        followed = weight[bits.integers(0, self.outputs - 1, (len(x[1::2]),))]
        x[1::2] = x[1::2].abs() * followed.sign() * turn + 0.0
        return x.to(self.dtype)

    def _cancelling(self, bits: Seeded, rows: int) -> torch.Tensor:
        # The spread stays within 53 bits, so a kernel that sums in float64 is exact here, and so invariant.
        shape, half = (rows, self._mirrored), self._mirrored
        x = bits.floats((rows, self.columns), self.dtype, (-4, -3), bits=8)
        huge, chosen = bits.floats(shape, self.dtype, (8, 9), bits=8), bits.integers(0, 3, shape) == 0
        x[:, :half] = torch.where(chosen, huge, x[:, :half])
        x[:, half : 2 * half] = torch.where(chosen, -huge, x[:, half : 2 * half])
        return x
