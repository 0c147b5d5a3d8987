"""The INT4 arithmetic in plain torch. It is the CPU path, and the oracle for the Triton kernels."""

from __future__ import annotations

import torch
import torch.nn.functional as F


def pack(weight: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Packs weight [N, K] into uint8 codes [N, ceil(K / 2)] and scales [N, ceil(K / group_size)]."""
    groups = _in_groups(weight.float(), group_size)
    # A tensor as divisor: CUDA turns division by a Python number into multiplication by its reciprocal.
    scales = (groups.abs().amax(dim=2) / groups.new_full((1, 1), 7)).to(weight.dtype)
    stored = scales.float().unsqueeze(2)
    codes = (groups / stored).round_().clamp_(-8, 7).masked_fill_(stored == 0, 0).add_(8)
    return join_nibbles(codes.flatten(1)[:, : weight.shape[1]].to(torch.uint8)), scales


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, columns: int, group_size: int
) -> torch.Tensor:
    """Returns the dense [N, K] in the scales' dtype. The arguments are the fields of a PackedWeight."""
    groups = _in_groups(split_nibbles(codes, columns), group_size).float()
    groups -= 8 if zeros is None else zeros.float().unsqueeze(2)
    groups *= scales.float().unsqueeze(2)
    return groups.flatten(1)[:, :columns].to(scales.dtype).contiguous()


def join_nibbles(nibbles: torch.Tensor) -> torch.Tensor:
    """Packs uint8 [N, K] in 0..15 into [N, ceil(K / 2)], with the even column in the low nibble."""
    even = F.pad(nibbles, (0, nibbles.shape[1] % 2))
    return even[:, 0::2] | (even[:, 1::2] << 4)


def split_nibbles(codes: torch.Tensor, columns: int) -> torch.Tensor:
    """Returns one uint8 for each nibble, and so undoes join_nibbles."""
    wide = codes.to(torch.int16, memory_format=torch.contiguous_format).flatten()
    return ((wide | (wide << 4)) & 0x0F0F).view(torch.uint8).view(len(codes), 2 * codes.shape[1])[:, :columns]


def _in_groups(matrix: torch.Tensor, group_size: int) -> torch.Tensor:
    """Reshapes [N, K] to [N, groups, group_size], with zeros after a short last group."""
    width = min(group_size, matrix.shape[1])
    short = -matrix.shape[1] % width
    return (F.pad(matrix, (0, short)) if short else matrix).unflatten(1, (-1, width))
