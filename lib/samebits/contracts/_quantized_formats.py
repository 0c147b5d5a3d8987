"""The formats of quantized matrices: their numbers, their blocks and their rules for a scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from samebits.core.bits.seeded import powers_of_two
from samebits.harness.answers.exact import rounded_once
from samebits.inference.scaled import FP4_VALUES, Scaled

Tensor = torch.Tensor
_FP8 = torch.float8_e4m3fn
_E4M3 = torch.arange(256, dtype=torch.uint8).view(_FP8).double()
_E2M1 = torch.tensor([*FP4_VALUES, *[torch.nan] * 240], dtype=torch.float64)  # by code


@dataclass(frozen=True, eq=False)
class Format:
    dtype: torch.dtype
    grid: Tensor  # its numbers, rising
    block: tuple[int, int]  # 0 stands for all the rows, or all the columns
    scale_type: str = "float32"

    @property
    def limit(self) -> float:
        return float(self.grid[-1])

    @property
    def scales_are_fp8(self) -> bool:
        return self.scale_type == "e4m3"

    @property
    def has_inexact_scales(self) -> bool:
        return self.scale_type != "e8m0"

    @property
    def ties(self) -> tuple[str, ...]:
        """Floats have one rule. For integers, C's `round` and `rint` differ."""
        return ("to even", "away from zero") if self.dtype is torch.int8 else ("to even",)

    @property
    def scale_rules(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        """Returns, by name, the ways from a block's largest magnitude to its scale."""
        limit, top = self.limit, int(self.grid[-1].frexp().exponent)
        if self.scale_type == "e8m0":
            return {
                "floor": lambda largest: powers_of_two(largest.frexp().exponent.long() - top),
                "ceil": lambda largest: powers_of_two((largest / limit * (1 - 2.0**-40)).frexp().exponent.long()),
            }
        if self.scales_are_fp8:
            return {f"amax / {limit:g}": lambda largest: rounded_once((largest / limit).clamp(max=448), _FP8).double()}
        divisors = (limit, limit + 0.5) if self.dtype is torch.int8 else (limit,)
        return {f"amax / {by:g}": torch.tensor(1 / by, dtype=torch.float64).mul for by in divisors}

    @property
    def highest_floor(self) -> float:
        """Returns the scale up to which a kernel may raise that of a tiny block."""
        return 2.0**-6 if self.scales_are_fp8 else 2.0**-8 / self.limit

    def can_store(self, scales: Tensor) -> Tensor:
        if self.scale_type == "e8m0":
            return (scales.frexp().mantissa == 0.5) | (scales == 0)
        return scales.to(_FP8).double() == scales if self.scales_are_fp8 else scales.isfinite()

    def numbers(self, values: Tensor) -> Tensor:
        """Returns stored values as float64."""
        if self.dtype is torch.int8:
            return values.double()
        by_code = _E4M3 if self.dtype is _FP8 else _E2M1
        return by_code.index_select(0, values.view(torch.uint8).flatten().int()).view(values.shape)

    def stored(self, numbers: Tensor) -> Tensor:
        """Returns the stored form of numbers that the format has."""
        if self.dtype is not torch.uint8:
            return numbers.to(self.dtype)
        # E2M1 has the same bits as the smallest numbers of float16.
        words = (numbers.half() * 2.0**-14).view(torch.int16)
        return ((words >> 12) & 8 | (words >> 9) & 7).to(torch.uint8)

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the scales of a matrix, or of a stack of matrices."""
        steps = self._block_in(shape[-2:])
        return (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], steps, strict=True)))

    def scaled(self, numbers: Tensor, scales: Tensor, global_scale: Tensor | float = 1.0) -> Scaled:
        """Returns a matrix, or a stack of them, from numbers and scales that the format holds exactly.

        Every format has the integers from -4 to 4, and as scales the powers of two from 2^-6 to 2^8.
        """
        return self.with_scales(self.stored(numbers), scales, global_scale)

    def with_scales(self, values: Tensor, scales: Tensor, global_scale: Tensor | float = 1.0) -> Scaled:
        """Like `scaled`, for values in their stored form."""
        block = (self.block[0] or values.shape[-2], self.block[1] or values.shape[-1])
        return Scaled(values, scales.float(), block, torch.as_tensor(global_scale))

    def nearest(self, quotients: Tensor, ties: str) -> Tensor:
        """Returns the nearest numbers of the format. Those beyond its range saturate."""
        middles = (self.grid[1:] + self.grid[:-1]) / 2
        below = torch.bucketize(quotients.contiguous(), middles)
        is_odd = (below - int((self.grid < 0).sum())) % 2 == 1
        goes_up = (quotients == middles[below.clamp(max=len(middles) - 1)]) & (
            is_odd if ties == "to even" else quotients > 0
        )
        return self.grid[below + goes_up]

    def largest_in_blocks(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x.abs().double()[None], self._block_in(x.shape), ceil_mode=True)[0]

    def spread(self, per_block: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns each block's value for all of its elements."""
        steps = self._block_in(shape[-2:])
        rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], steps, strict=True))
        return per_block.index_select(-2, rows).index_select(-1, columns)

    def _block_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(min(step or size, size) for step, size in zip(self.block, shape, strict=True))


_FP8_GRID, _FP4_GRID = (numbers[~numbers.isnan()].unique() for numbers in (_E4M3, _E2M1))
FORMATS = {
    "fp8-tensor": Format(_FP8, _FP8_GRID, (0, 0)),
    "fp8-row": Format(_FP8, _FP8_GRID, (1, 0)),
    "fp8-group": Format(_FP8, _FP8_GRID, (1, 128)),
    "fp8-block": Format(_FP8, _FP8_GRID, (128, 128)),
    "int8-row": Format(torch.int8, torch.arange(-128.0, 128).double(), (1, 0)),
    "int4-group": Format(torch.int8, torch.arange(-8.0, 8).double(), (1, 128)),
    "mxfp8": Format(_FP8, _FP8_GRID, (1, 32), "e8m0"),
    "mxfp4": Format(torch.uint8, _FP4_GRID, (1, 32), "e8m0"),
    "nvfp4": Format(torch.uint8, _FP4_GRID, (1, 16), "e4m3"),
}
