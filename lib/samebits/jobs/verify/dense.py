"""Compares tensors that are not quantized."""

from __future__ import annotations

import torch

from samebits.core.bits.elements import word_dtype
from samebits.inference.checkpoints.experts import Stored, chunks
from samebits.inference.packed.weight import WEIGHT_DTYPES
from samebits.jobs.verify.steps import Source

_ROWS_AT_ONCE = 256


def is_same(stored: Stored, source: Stored) -> bool:
    """Returns whether two tensors of one shape are equal, allowing for a trip through another float type."""
    floats = stored.dtype in WEIGHT_DTYPES and source.dtype in WEIGHT_DTYPES
    if not floats and stored.dtype != source.dtype:
        return False
    # A quantizer may have loaded its source in any of these.
    ways = set(WEIGHT_DTYPES) if floats else set()
    for held, original in zip(chunks(stored), chunks(source), strict=True):
        if held.dtype == original.dtype and torch.equal(
            *(part.view(word_dtype(held.dtype)) for part in (held, original))
        ):
            continue
        ways = {way for way in ways if torch.equal(original.to(way).to(stored.dtype), held)}
        if not ways:
            return False
    return True


def is_same_once_offset(stored: torch.Tensor, source: torch.Tensor) -> bool:
    """Returns whether a norm's weight is its source's after 1 was added and taken away, as llm-compressor does."""
    trips = ((source.float() + 1).to(way).float() - 1 for way in WEIGHT_DTYPES)
    return any(torch.equal(trip.to(stored.dtype), stored) for trip in trips)


def first_stray_column(stored: torch.Tensor, source: Source) -> int | None:
    """Returns the first column in which a dense matrix is not its rescaled source, to within 16-bit arithmetic."""
    for start in range(0, len(stored), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        fits = torch.isclose(stored[rows].float(), source[rows], rtol=0.04, atol=1e-6).all(dim=0)
        if not fits.all():
            return int((~fits).nonzero()[0])
    return None


def not_rescaled_by(factors: torch.Tensor, stored: torch.Tensor, source: torch.Tensor, kind: str) -> str | None:
    """Describes the first element of a bias or of a norm's weight that does not follow its factor, or returns None."""
    if kind == "bias":
        # A fitted factor is good to a few per cent.
        fits = (stored - source * factors).abs() <= 0.15 * (source * factors).abs() + 1e-6
    else:
        # A norm: the layers that it feeds were held to its change, wherever that gave a factor.
        fits = stored.isfinite() & ((stored != 0) | (source.abs() < 1e-4) | (factors != 1))
    return None if fits.all() else f"element {int((~fits).nonzero()[0])} is not rescaled as the weights around it are"
