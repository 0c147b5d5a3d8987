"""A digest that is equal exactly when the comparator finds no difference."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import torch

from samebits.core.bits.elements import dtype_name
from samebits.core.bits.pieces import row_major_pieces


def tensor_digest(*tensors: torch.Tensor) -> str:
    """Returns the SHA-256 of each tensor's dtype and shape, as in `bfloat16[2, 3]`, and its row-major bytes."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(_label(tensor.dtype, tensor.shape))
        for piece in row_major_pieces(tensor.detach()):
            digest.update(piece.cpu().numpy().data)
    return digest.hexdigest()


def start_digest(dtype: torch.dtype, shape: Sequence[int]) -> hashlib._Hash:
    """Returns the unfinished digest of a tensor whose bytes will come in pieces."""
    return hashlib.sha256(_label(dtype, shape))


def _label(dtype: torch.dtype, shape: Sequence[int]) -> bytes:
    return f"{dtype_name(dtype)}{list(shape)}".encode()
