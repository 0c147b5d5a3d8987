"""A matrix of narrow numbers with a scale for each block: the operand of a scaled GEMM."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from samebits.core.errors import InputError

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4_VALUES = (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES))  # E2M1, by code
_VALUE_DTYPES = (torch.float8_e4m3fn, torch.int8, torch.uint8)


@dataclass(frozen=True, eq=False)
class Scaled:
    """Element (n, k) is values[n, k] * scales[n // block[0], k // block[1]] * global_scale."""

    values: torch.Tensor  # [rows, K]: E4M3, int8, or uint8 with one FP4 code in each byte
    scales: torch.Tensor  # float32 [ceil(rows / block[0]), ceil(K / block[1])]
    block: tuple[int, int]  # the rows and the columns that share a scale
    global_scale: torch.Tensor = field(default_factory=lambda: torch.tensor(1.0))  # a float32 scalar; a number will do

    def __post_init__(self) -> None:
        if self.values.ndim != 2 or self.values.dtype not in _VALUE_DTYPES:
            raise InputError(f"values must be an E4M3, int8 or uint8 matrix, not {_described(self.values)}")
        if len(self.block) != 2 or not all(type(size) is int and size > 0 for size in self.block):
            raise InputError(f"block must be two positive ints, not {self.block!r}")
        blocks = [-(-size // step) for size, step in zip(self.values.shape, self.block, strict=True)]
        if (self.scales.dtype, list(self.scales.shape), self.scales.device) != (torch.float32, blocks, self.device):
            raise InputError(f"scales must be torch.float32 {blocks} on {self.device}, not {_described(self.scales)}")
        global_scale = torch.as_tensor(self.global_scale, dtype=torch.float32, device=self.device)
        if global_scale.numel() != 1:
            raise InputError(f"global_scale must be one number, not {_described(global_scale)}")
        object.__setattr__(self, "block", tuple(self.block))
        object.__setattr__(self, "global_scale", global_scale.reshape(()))

    @property
    def device(self) -> torch.device:
        return self.values.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the dense matrix. It is multiplied in float32, or in float64 if that is asked for."""
        wide = torch.promote_types(dtype, torch.float32)
        if self.values.dtype == torch.uint8:
            numbers = torch.tensor(FP4_VALUES, dtype=wide, device=self.device)[self.values.int()]
        else:
            numbers = self.values.to(wide)
        rows, columns = (torch.arange(size, device=self.device) for size in self.values.shape)
        scales = self.scales[rows // self.block[0]][:, columns // self.block[1]]
        return numbers.mul_(scales).mul_(self.global_scale).to(dtype)

    def to(self, device: torch.device | str) -> Scaled:
        return Scaled(self.values.to(device), self.scales.to(device), self.block, self.global_scale)


def _described(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
