"""Seeded weights that reach the corners of the INT4 arithmetic."""

from __future__ import annotations

import math

import torch

from samebits.core.bits.seeded import Seeded, powers_of_two, significant_bits
from samebits.inference.packed.reference import join_nibbles
from samebits.inference.packed.weight import PackedWeight


def exponent_range(dtype: torch.dtype) -> tuple[int, int]:
    """Returns the exponents of the smallest subnormal, and of the largest scale that keeps every code finite."""
    limits = torch.finfo(dtype)
    return round(math.log2(limits.tiny)) - significant_bits(dtype) + 1, math.frexp(limits.max)[1] - 5


def awkward_weight(rows: int, columns: int, group_size: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Returns a weight with five kinds of row in turn: ordinary, any magnitude, ties, subnormal and mostly zero."""
    bits, shape = Seeded("awkward", seed), (rows, columns)
    lowest, highest = exponent_range(dtype)
    weight = bits.floats(shape, dtype, (-8, -3)).double()
    weight[1::5] *= powers_of_two(bits.integers(lowest + 3, highest, (rows, 1)))[1::5]
    ties = bits.integers(-14, 14, shape) / 2
    ties[:, ::group_size] = 7
    weight[2::5] = (ties * bits.integers(1, 15, (rows, 1)) / 64)[2::5]
    weight[3::5] = (bits.integers(-24, 24, shape).double() * math.ldexp(1, lowest))[3::5]
    weight[4::5] *= (bits.integers(0, 63, shape) == 0)[4::5]
    return weight.to(dtype)


def every_scale_and_code(dtype: torch.dtype) -> PackedWeight:
    """Returns all 16 codes under every 16-bit scale that keeps them finite, or 65,536 seeded float32 scales."""
    if dtype.itemsize == 2:
        scales = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    else:
        scales = Seeded("scales").words((1 << 16,), dtype)
    scales = scales[(scales * 8).isfinite()].unsqueeze(1)
    nibbles = torch.arange(16, dtype=torch.uint8).repeat(len(scales), 2)
    return PackedWeight(join_nibbles(nibbles), scales, (len(scales), 32), 32)
