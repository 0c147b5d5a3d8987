"""Seeded INT4 weights and their right answers, made in numpy without any of the library's INT4 code."""

from __future__ import annotations

import numpy as np
import torch

from samebits.core.bits.seeded import Seeded, significant_bits

_ELEMENTS_AT_ONCE = 1 << 20


def exact_bits(dtype: torch.dtype) -> int:
    """Returns how many significant bits a scale may have, so that `nibble * scale - 8 * scale` is exact in float32."""
    return min(significant_bits(dtype), 20)


def random_nibbles(bits: Seeded, rows: int, columns: int) -> torch.Tensor:
    """Returns uint8 in 0..15. The first row counts up, and where there is room one row is all 0 and one all 15."""
    nibbles = bits.words((rows, columns), torch.uint8).bitwise_and_(15)
    nibbles[0, :16] = torch.arange(16)[:columns]
    if rows > 8:
        nibbles[3], nibbles[4] = 0, 15
    return nibbles


def paired(nibbles: torch.Tensor) -> torch.Tensor:
    """Returns the stored form: the even column in the low nibble, and a spare nibble of 0."""
    values = nibbles.numpy()
    codes = values[:, 0::2].copy()
    codes[:, : values.shape[1] // 2] += 16 * values[:, 1::2]
    return torch.from_numpy(codes)


def dense_weight(codes: torch.Tensor, scales: torch.Tensor, group_size: int, zeros: torch.Tensor | int) -> torch.Tensor:
    """Returns (codes - zeros) * scales, which is exact in float32, rounded once to the scales' dtype."""
    rows, columns = codes.shape
    dense, step = torch.empty(rows, columns, dtype=scales.dtype), max(1, _ELEMENTS_AT_ONCE // columns)

    def per_column(per_group: torch.Tensor) -> np.ndarray:
        return np.repeat(per_group.float().numpy(), min(group_size, columns), axis=1)[:, :columns]

    for band in (slice(start, start + step) for start in range(0, rows, step)):
        offset = zeros if isinstance(zeros, int) else per_column(zeros[band])
        exact = (codes[band].numpy().astype(np.float32) - offset) * per_column(scales[band])
        dense[band] = torch.from_numpy(exact)
    return dense
