"""Sends each INT4 operation to Triton on a GPU and to the plain reference elsewhere."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from samebits.inference.packed import reference

_HOST_ELEMENTS_AT_ONCE = 1 << 19  # the float32 temporaries stay in the cache


def pack(weight: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = weight.shape
    if weight.is_cuda and rows:
        from samebits.inference.packed import kernels

        return kernels.pack(weight, group_size)
    codes = weight.new_empty((rows, -(-columns // 2)), dtype=torch.uint8)
    scales = weight.new_empty((rows, -(-columns // group_size)))
    for band in _bands(rows, columns):
        codes[band], scales[band] = reference.pack(weight[band], group_size)
    return codes, scales


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, columns: int, group_size: int
) -> torch.Tensor:
    # The compiler gets an opaque op, so that it cannot fuse the rounding away; eager calls skip that op's overhead.
    run = _dequantize_op if torch.compiler.is_compiling() else _dequantize
    return run(codes, scales, zeros, columns, group_size)


def _dequantize(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, columns: int, group_size: int
) -> torch.Tensor:
    rows = codes.shape[0]
    if codes.is_cuda and rows:
        from samebits.inference.packed import kernels

        return kernels.dequantize(codes, scales, zeros, columns, group_size)
    dense = scales.new_empty((rows, columns))
    for band in _bands(rows, columns):
        band_zeros = None if zeros is None else zeros[band]
        dense[band] = reference.dequantize(codes[band], scales[band], band_zeros, columns, group_size)
    return dense


_dequantize_op = torch.library.custom_op("samebits::dequantize", _dequantize, mutates_args=())
_dequantize_op.register_fake(
    lambda codes, scales, zeros, columns, group_size: scales.new_empty(codes.shape[0], columns)
)


def _bands(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, _HOST_ELEMENTS_AT_ONCE // columns)
    return (slice(start, start + step) for start in range(0, rows, step))
