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
    """Element (n, k) is values[n, k] * scales[n // block[0], k // block[1]] * global_scale.

    A stack of matrices, such as a layer's experts, has one more axis in front of all three. `stack[e]` is one of them.
    """

    values: torch.Tensor  # [rows, K]: E4M3, int8, or uint8 with one FP4 code in each byte
    scales: torch.Tensor  # float32 [ceil(rows / block[0]), ceil(K / block[1])]
    block: tuple[int, int]  # the rows and the columns that share a scale
    global_scale: torch.Tensor = field(default_factory=lambda: torch.tensor(1.0))  # a float32 scalar; a number will do

    def __post_init__(self) -> None:
        if self.values.ndim not in (2, 3) or self.values.dtype not in _VALUE_DTYPES:
            raise InputError(f"values must be an E4M3, int8 or uint8 matrix, not {_described(self.values)}")
        if len(self.block) != 2 or not all(type(size) is int and size > 0 for size in self.block):
            raise InputError(f"block must be two positive ints, not {self.block!r}")
        stack = self.values.shape[:-2]
        blocks = [*stack, *(-(-size // step) for size, step in zip(self.values.shape[-2:], self.block, strict=True))]
        if (self.scales.dtype, list(self.scales.shape), self.scales.device) != (torch.float32, blocks, self.device):
            raise InputError(f"scales must be torch.float32 {blocks} on {self.device}, not {_described(self.scales)}")
        global_scale = torch.as_tensor(self.global_scale, dtype=torch.float32, device=self.device)
        if global_scale.numel() not in (1, stack.numel()):
            raise InputError(f"global_scale must be one number for each matrix, not {_described(global_scale)}")
        object.__setattr__(self, "block", tuple(self.block))
        object.__setattr__(self, "global_scale", global_scale.flatten().expand(stack.numel()).clone().view(stack))

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __getitem__(self, matrix: int) -> Scaled:
        if self.values.ndim == 2:
            raise InputError("only a stack of matrices can be indexed")
        return Scaled(self.values[matrix], self.scales[matrix], self.block, self.global_scale[matrix])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the dense matrix. It is multiplied in float32, or in float64 if that is asked for."""
        wide = torch.promote_types(dtype, torch.float32)
        numbers = _fp4_numbers(self.values).to(wide) if self.values.dtype == torch.uint8 else self.values.to(wide)
        rows, columns = (torch.arange(size, device=self.device) for size in self.values.shape[-2:])
        scales = self.scales.index_select(-2, rows // self.block[0]).index_select(-1, columns // self.block[1])
        return numbers.mul_(scales).mul_(self.global_scale[..., None, None]).to(dtype)

    def to(self, device: torch.device | str) -> Scaled:
        return Scaled(self.values.to(device), self.scales.to(device), self.block, self.global_scale)


def _fp4_numbers(codes: torch.Tensor) -> torch.Tensor:
    """Returns FP4 codes as float16. It needs no table from the host, which a CUDA graph could not copy."""
    words = codes.to(torch.int16)
    return (((words & 8) << 12) | ((words & 7) << 9)).view(torch.float16) * 2.0**14


def _described(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
