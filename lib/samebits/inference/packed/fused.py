"""The fused mode of dispatch: a weight reordered once, without loss, into the order in which its kernel reads it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from samebits.core.errors import InputError
from samebits.inference.packed.reference import split_nibbles
from samebits.inference.packed.weight import PackedWeight

_BLOCK, _QUARTER, _WIDEST_TILE = 128, 32, 64
_MOST_OUTPUTS = 16 * 65535  # the limit of a grid's second dimension


def require_fusable(weight: PackedWeight) -> None:
    if not weight.codes.is_cuda or torch.cuda.get_device_capability(weight.device)[0] < 8:
        raise InputError("the fused mode needs its weights on an NVIDIA GPU, Ampere or newer")
    if weight.dtype is torch.float32 or weight.zeros is not None or not 0 < weight.shape[0] <= _MOST_OUTPUTS:
        raise InputError(f"the fused mode takes 16-bit weights of 1 to {_MOST_OUTPUTS:,} rows, without zero points")
    if weight.group_size % _QUARTER and weight.group_size < weight.shape[1]:
        raise InputError(f"the fused mode needs a group size that is a multiple of 32, not {weight.group_size}")


def split_for(outputs: int) -> int:
    """Returns how many warps share one output's sum.

    That fixes the order of summation, so it depends on the weight's shape alone and never on the batch.
    """
    return 16 if outputs <= 2048 else 8 if outputs <= 4096 else 4


def reordered(weight: PackedWeight) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the kernel's int32 words [N / 8, blocks, 8, 16] and scales [N / 8, blocks, 8], padded with zeros.

    A block is 128 columns of one row, in 16 words. Its j-th 16 bits hold columns j, 32 + j, 64 + j and 96 + j. A block
    has one scale as int16 or, with smaller groups, four in an int64.
    """
    outputs, columns = weight.shape
    blocks = -(-columns // _BLOCK)
    nibbles = F.pad(split_nibbles(weight.codes, columns), (0, blocks * _BLOCK - columns), value=8)
    first, second, third, fourth = nibbles.view(outputs, blocks, 4, _QUARTER).unbind(dim=2)
    words = torch.stack([first | second << 4, third | fourth << 4], dim=3).flatten(2).view(torch.int32)

    span = _BLOCK if weight.group_size % _BLOCK == 0 or weight.group_size >= columns else _QUARTER
    starts = torch.arange(0, blocks * _BLOCK, span, device=weight.device).clamp(max=columns - 1)
    scales = (
        weight.scales[:, starts // weight.group_size].contiguous().view(torch.int16 if span == _BLOCK else torch.int64)
    )

    def in_tiles(by_row: torch.Tensor) -> torch.Tensor:
        padded = torch.cat([by_row, by_row.new_zeros(-outputs % _WIDEST_TILE, *by_row.shape[1:])])
        return padded.unflatten(0, (-1, 8)).transpose(1, 2).contiguous()

    return in_tiles(words), in_tiles(scales)


class FusedWeight(nn.Module):
    """Holds a weight in the kernel's order, and multiplies by it without making the dense matrix."""

    words: torch.Tensor
    scales: torch.Tensor

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        require_fusable(weight)
        self.dtype, (self.outputs, self.columns) = weight.dtype, weight.shape
        self.split = split_for(self.outputs)
        for name, tensor in zip(("words", "scales"), reordered(weight), strict=True):
            self.register_buffer(name, tensor)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        words = self.words
        if x.dtype != self.dtype or x.shape[-1:] != (self.columns,) or x.device != words.device or not x.is_cuda:
            wanted = f"{self.dtype} [..., {self.columns}] on its own GPU"
            raise InputError(f"this fused layer takes {wanted}, not {x.dtype} {list(x.shape)} on {x.device}")
        run = _multiply_op if torch.compiler.is_compiling() else multiply
        if x.ndim == 2:
            return run(x, words, self.scales, bias, self.outputs, self.split)
        return run(x.reshape(-1, self.columns), words, self.scales, bias, self.outputs, self.split).view(
            *x.shape[:-1], self.outputs
        )


def multiply(
    x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, outputs: int, split: int
) -> torch.Tensor:
    """Returns x [M, K] times the reordered weight. It first pads and aligns x, if the kernel needs that."""
    from samebits.inference.packed import fused_kernel

    rows, columns = x.shape
    if not rows:
        return x.new_empty((0, outputs))
    if columns % _QUARTER or x.data_ptr() % 16 or not x.is_contiguous():
        aligned = x.new_zeros((rows, columns + -columns % _QUARTER))
        aligned[:, :columns] = x
        x = aligned
    return fused_kernel.multiply(x, words, scales, None if bias is None else bias.contiguous(), outputs, split)


_multiply_op = torch.library.custom_op("samebits::fused_multiply", multiply, mutates_args=())
_multiply_op.register_fake(lambda x, words, scales, bias, outputs, split: x.new_empty(x.shape[0], outputs))
