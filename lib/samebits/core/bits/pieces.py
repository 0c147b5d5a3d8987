"""Walks a tensor of any layout in row-major order, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from samebits.core.bits.elements import as_words

PIECE_BYTES = 1 << 23


def row_major_pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the tensor as flat, contiguous words. Tensors of one shape and dtype are cut at the same places."""
    if tensor.nbytes <= PIECE_BYTES:
        if tensor.numel():
            yield flat_words(tensor)
    elif len(tensor) == 1:
        yield from row_major_pieces(tensor[0])
    else:
        rows = max(1, PIECE_BYTES // (tensor.nbytes // len(tensor)))
        for start in range(0, len(tensor), rows):
            yield from row_major_pieces(tensor[start : start + rows])


def flat_words(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's words in row-major order, as a view if it is stored that way."""
    words = as_words(tensor.resolve_conj().resolve_neg()).contiguous()
    # view(-1) would keep the odd stride that a one-element tensor may have.
    return words.as_strided((words.numel(),), (1,))


def is_stored_flat(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
