"""What a quantized GEMM multiplies, and how its operands are drawn and read."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from samebits.contracts._int4_data import exact_bits
from samebits.contracts._quantized_formats import Format
from samebits.core.bits.seeded import Seeded, powers_of_two, significant_bits
from samebits.harness.problem import Problem
from samebits.inference.scaled import Scaled

Tensor = torch.Tensor
FP8 = torch.float8_e4m3fn
_FP8_TENSOR_CORE_BITS = 14
_DENSE_BITS = 17  # leaves float32 room for a kernel that adds an offset to the codes and takes it off later
_HAIR = 2.0**-21  # a few float32 roundings


@dataclass(frozen=True)
class Gemm:
    """One variant of a kernel. Its weight is drawn as values and scales, then zero points or a global scale."""

    dtype: torch.dtype
    weights: Format
    activations: Format | None  # None if they stay in `dtype`
    quantizes: bool  # x comes in `dtype`, and the layer itself rounds it to `activations`
    rounds_partial_sums: bool
    scale_dtype: torch.dtype = torch.float32
    is_int4_linear: bool = False  # whose scales have either sign, and come in `dtype`
    zero_points: bool = False

    @property
    def takes_scaled(self) -> bool:
        return self.activations is not None and not self.quantizes

    @property
    def least_sum_bits(self) -> int:
        """Returns how many bits every partial sum must keep."""
        if self.rounds_partial_sums:
            return significant_bits(torch.bfloat16)
        if self.activations is None:
            return _DENSE_BITS
        return significant_bits(torch.float32) if self.activations.dtype is torch.int8 else _FP8_TENSOR_CORE_BITS

    @property
    def scale_bits(self) -> int:
        return exact_bits(self.dtype) if self.is_int4_linear else significant_bits(self.scale_dtype)

    @property
    def x_scale_dtype(self) -> torch.dtype:
        """A kernel with E4M3 scales for its weight's groups still takes float32 ones for x."""
        return torch.float32 if self.scale_dtype is FP8 else self.scale_dtype


@dataclass(frozen=True)
class Matrix:
    """An operand as the answers read it, without the code of `Scaled`."""

    form: Format
    values: Tensor
    scales: Tensor
    global_scale: Tensor | float = 1.0
    zeros: Tensor | None = None

    def numbers_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Returns the unscaled elements at these indices, which broadcast, in float64."""
        numbers = self.form.numbers(self.values.view(torch.uint8)[rows, columns].view(self.values.dtype))
        return numbers if self.zeros is None else numbers - self._per_block(self.zeros, rows, columns)

    def scales_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._per_block(self.scales, rows, columns) * self.global_scale

    def at(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.numbers_at(rows, columns) * self.scales_at(rows, columns)

    def columns(self, columns: Tensor) -> Tensor:
        """Returns [len(columns), rows]: what one-hot rows of x pick out of a weight."""
        return self.at(torch.arange(len(self.values)), columns[:, None])

    def band(self, start: int, stop: int) -> Tensor:
        """Returns these rows in float64."""
        numbers, rows = self.form.numbers(self.values[start:stop]), torch.arange(len(self.values))[start:stop]
        width = min(self.form.block[1] or numbers.shape[1], numbers.shape[1])

        def spread(per_block: Tensor) -> Tensor:
            blocks = self._per_block(per_block, rows[:, None], torch.arange(0, numbers.shape[1], width))
            return blocks[:, :, None].expand(-1, -1, width).flatten(1)[:, : numbers.shape[1]]

        numbers = numbers if self.zeros is None else numbers.sub_(spread(self.zeros))
        return numbers.mul_(spread(self.scales.double() * self.global_scale))

    def _per_block(self, per_block: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        height, width = (step or size for step, size in zip(self.form.block, self.values.shape, strict=True))
        return per_block[rows // height, columns // width].double()

    def as_scaled(self) -> Scaled:
        return self.form.with_scales(self.values, self.scales, self.global_scale)


def weight_of(problem: Problem) -> Matrix:
    gemm, (values, scales, *third) = problem.gemm, problem.weights
    if gemm.zero_points:
        return Matrix(gemm.weights, values, scales, zeros=third[0])
    return Matrix(gemm.weights, values, scales, *third)


def drawn_from(form: Format, choices: Tensor, bits: Seeded, shape: tuple[int, int]) -> Tensor:
    """Returns stored values among these numbers. The first row counts up, and two more hold the extremes alone."""
    picks = bits.words(shape, torch.uint8)
    if shape[0] > 8:
        picks[0, :256], picks[3], picks[4] = torch.arange(256)[: shape[1]], choices.argmin(), choices.argmax()
    table = form.stored(choices).view(torch.uint8)[torch.arange(256) % len(choices)]
    # Indexing would widen every pick to eight bytes.
    values = bytearray(picks.numpy()).translate(table.numpy().tobytes())
    return torch.frombuffer(values, dtype=form.dtype).view(shape)


def every_number(form: Format) -> Tensor:
    return form.grid if form.dtype is torch.int8 else torch.cat([form.grid, torch.tensor([-0.0]).double()])


def with_exponents(form: Format, values: Tensor, exponents: Tensor) -> Matrix:
    """Returns a matrix whose scales are these powers of two. Where they are E4M3, a global scale has their middle."""
    middle = (exponents.min() + exponents.max()) // 2 - 1 if form.scales_are_fp8 else torch.tensor(0)
    return Matrix(form, values, powers_of_two(exponents - middle), powers_of_two(middle))


def with_any_scales(
    form: Format, values: Tensor, exponents: Tensor, scale_dtype: torch.dtype, dtype: torch.dtype, bits: Seeded
) -> Matrix:
    """Returns a matrix whose scales have these exponents and full mantissas. A few are zero.

    E4M3 scales take every value instead, and the global scale has the first exponent.
    """
    limits, precision = torch.finfo(scale_dtype), significant_bits(scale_dtype)
    lowest, highest = (int(math.log2(end)) for end in (limits.tiny * limits.eps, limits.max / 2))
    if form.scales_are_fp8 and scale_dtype.itemsize == 2:  # the product of both scales must fit, too
        lowest, highest, precision = int(math.log2(limits.tiny)) + 11, highest - 7, precision - significant_bits(FP8)
    exponents = exponents.clamp(lowest, highest)
    if form.scale_type == "e8m0" or precision == 1:
        return with_exponents(form, values, exponents)
    mantissas = bits.floats(exponents.shape, torch.float32, (0, 0), bits=precision).abs()
    if scale_dtype is torch.float32 and dtype.itemsize == 2:
        # Just above a tie of the output, so that the loss of any low bits shows.
        half = 1 << (23 - significant_bits(dtype))
        near_ties = (mantissas.view(torch.int32) & -4 * half | half | 32).view(torch.float32)
        mantissas = mantissas.where(bits.integers(0, 2, exponents.shape) > 0, near_ties)
    scales = (mantissas * powers_of_two(exponents)).to(scale_dtype).double()
    if form.scales_are_fp8:
        every = bits.integers(0, 126, exponents.shape).to(torch.uint8).view(FP8).double()
        return Matrix(form, values, every, scales[0, 0] / 4)
    return Matrix(form, values, scales * (bits.integers(0, 31, scales.shape) >= (scales.numel() > 8)))


def hair_of(form: Format | None, scale_bits: int) -> float:
    """Returns the relative error that float32 may add to a number times its scale."""
    return _HAIR if form and form.has_inexact_scales and scale_bits == significant_bits(torch.float32) else 0.0
