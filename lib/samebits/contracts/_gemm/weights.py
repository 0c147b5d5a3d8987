"""The weight that each recipe multiplies."""

from __future__ import annotations

import math
from dataclasses import replace
from enum import StrEnum

import torch

from samebits.contracts._gemm.operands import (
    FP8,
    Gemm,
    Matrix,
    drawn_from,
    every_number,
    with_any_scales,
    with_exponents,
)
from samebits.contracts._quantized_formats import Format
from samebits.core.bits.seeded import Seeded, significant_bits
from samebits.harness.problem import Problem

Tensor = torch.Tensor
_POWERS_OF_TWO = torch.tensor([-4.0, -2, -1, 0, 1, 2, 4])
_BITS_OF_A_NIBBLE = 4


class Kind(StrEnum):
    SUMS = "sums"  # small integers times two adjacent powers of two; every partial sum is exact
    ONE_HOT = "one-hot"  # any codes and scales; each output is one dequantized weight
    MANTISSA = "mantissa"  # powers of two times one full activation, which must pass through
    TIES = "ties"  # two terms that tie in the output, and a far smaller one that decides
    CANCELLING = "cancelling"  # not exact at all: huge terms cancel, and what is left shows the order


def draw_weight(problem: Problem, bits: Seeded) -> tuple[Tensor, ...]:
    """Returns the values and the scales, then the zero points or the global scale if there are any."""
    gemm, kind = problem.gemm, Kind(problem.recipe.name)
    draw = {Kind.SUMS: _small, Kind.ONE_HOT: _any, Kind.MANTISSA: _powers, Kind.TIES: _two_sizes}.get(kind, _mirrored)
    weight, silent = draw(problem, bits), silent_columns(problem)
    weight.values.view(torch.uint8)[:, silent] = 0
    scales = weight.scales.float()
    if gemm.is_int4_linear:
        signs = bits.signs((problem.N, 1) if kind in (Kind.TIES, Kind.CANCELLING) else scales.shape)
        scales = (scales * signs).to(gemm.dtype)
    if not gemm.zero_points:
        return weight.values, scales, *[torch.as_tensor(weight.global_scale).float()] * gemm.weights.scales_are_fp8
    if (zeros := weight.zeros) is None:  # the values are the differences, from -4 to 4
        zeros = bits.integers(-4, 3, scales.shape).to(torch.int8)
        weight.values.add_(gemm.weights.spread(zeros, weight.values.shape))
    weight.values[:, silent] = zeros[:, silent // problem.group]
    return weight.values, scales, zeros


def silent_columns(problem: Problem) -> Tensor:
    """Returns the columns whose weights are all zero, so that an activation there adds nothing, however large.

    A layer that quantizes x has one in each block, for the entry that sets the block's scale.
    """
    gemm, columns = problem.gemm, problem.K
    if gemm.quantizes:
        starts = torch.arange(0, columns, width := gemm.activations.block[1] or columns)
        bits, widths = problem.bits("silent"), (columns - starts).clamp(max=width)
        places = bits.integers(0, width - 1, starts.shape) % widths
        if problem.recipe.name == Kind.SUMS:  # only there does a maximum that skips either end of a block show
            ends = torch.stack([widths - 1, torch.zeros_like(widths), places])
            places = ends[0 if columns % 2 else bits.integers(0, 2, ())]
        return starts + places
    return torch.arange(int(problem.recipe.name == Kind.MANTISSA and gemm.activations is None and columns > 1))


def small_numbers(form: Format) -> Tensor:
    """Returns the numbers of a weight in sums."""
    return torch.arange(-4.0, 5) if form.dtype is FP8 else every_number(form)


def exponents_of_two_sizes(form: Format) -> tuple[int, int]:
    """Returns the exponents of the weights in the even and in the odd columns, in the recipe of ties."""
    return int(math.log2(form.limit)) - (form.dtype is torch.int8), -1


def column_signs(problem: Problem) -> Tensor:
    """Returns the sign that each column has in the recipe of ties."""
    return problem.bits("signs").signs((problem.K,))


def mirrored_columns(problem: Problem) -> int:
    """Returns how many of its first columns a cancelling weight repeats."""
    forms = filter(None, (problem.gemm.weights, problem.gemm.activations))
    step = max(form.block[1] or 1 for form in forms)
    return problem.K // step // 2 * step


def mirror(form: Format, per_block: Tensor, columns: int) -> None:
    """Repeats the scales of the first `columns` columns for as many more."""
    blocks = columns // form.block[1] if form.block[1] else 0
    per_block[:, blocks : 2 * blocks] = per_block[:, :blocks]


def _values(problem: Problem, choices: Tensor, bits: Seeded) -> tuple[Gemm, Tensor, tuple[int, ...]]:
    """Returns the variant, values among these numbers, and the shape of their scales."""
    form, shape = problem.gemm.weights, (problem.N, problem.K)
    return problem.gemm, drawn_from(form, choices, bits, shape), form.scales_shape(shape)


def _any_zeros(problem: Problem, blocks: tuple[int, ...], bits: Seeded) -> Tensor | None:
    # A second instance may get these zero points with other codes, and its silent columns must stay silent.
    bits = problem.bits("zeros") if problem.gemm.quantizes else bits
    return bits.integers(-8, 7, blocks).to(torch.int8) if problem.gemm.zero_points else None


def _small(problem: Problem, bits: Seeded) -> Matrix:
    gemm, values, blocks = _values(problem, small_numbers(problem.gemm.weights), bits)
    lowest = -6 if gemm.scale_dtype is FP8 else -15 if gemm.weights.limit == 127 else -11
    exponents = bits.integers(lowest, lowest + 4, (blocks[0], 1)) + bits.integers(0, 1, blocks)
    return replace(with_exponents(gemm.weights, values, exponents), zeros=_any_zeros(problem, blocks, bits))


def _any(problem: Problem, bits: Seeded) -> Matrix:
    gemm, values, blocks = _values(problem, every_number(problem.gemm.weights), bits)
    form, extreme = gemm.weights, bits.integers(*_widest_exponents(gemm), blocks)
    is_usual = (bits.integers(0, 3, blocks) > 0) & (gemm.scale_dtype is not FP8)
    exponents = bits.integers(-10, -3, blocks).where(is_usual, extreme)
    weight = with_any_scales(form, values, exponents, gemm.scale_dtype, gemm.dtype, bits)
    scales, zeros = _shortened(weight.scales, gemm.scale_bits), _any_zeros(problem, blocks, bits)
    # Some kernels round a part of the weight on the way. So a full scale comes only with what keeps that exact.
    is_full = bits.integers(0, 2, blocks) == 0
    if zeros is not None:  # they round the zero point times the scale, and the nibble times the scale
        zeros = zeros.masked_fill(is_full, -8)
        scales = scales.where(is_full, _shortened(scales, significant_bits(gemm.dtype) - _BITS_OF_A_NIBBLE))
    elif gemm.scale_dtype is FP8 and not form.scales_are_fp8:  # they round the code times the scale to E4M3
        powers = _values(problem, _POWERS_OF_TWO, bits)[1].view(torch.uint8)
        values = powers.where(form.spread(is_full, values.shape), values.view(torch.uint8)).view(form.dtype)
        scales = scales.where(is_full, _shortened(scales, 1))
    return replace(weight, values=values, scales=scales, zeros=zeros)


def _widest_exponents(gemm: Gemm) -> tuple[int, int]:
    if gemm.scale_dtype is FP8:
        return -6, 4
    if gemm.dtype is torch.float16:  # a dequantized weight stays finite
        return -24, 5 if gemm.weights.scales_are_fp8 else 13 - math.ceil(math.log2(gemm.weights.limit))
    if gemm.weights.scale_type == "e8m0":
        return -60, 60
    return -40, 30 if gemm.is_int4_linear else 6  # kernels that decode FP8 by shifting bits put 2^120 into the scale


def _shortened(scales: Tensor, bits: int) -> Tensor:
    """Returns float64 values cut to this many significant bits."""
    return (scales.view(torch.int64) & -1 << (53 - bits)).view(torch.float64)


def _powers(problem: Problem, bits: Seeded) -> Matrix:
    gemm, values, blocks = _values(problem, _POWERS_OF_TWO, bits)
    # A subnormal result would be rounded twice by a kernel that dequantizes x.
    lowest = 0 if gemm.dtype is torch.float16 and gemm.takes_scaled else -6
    return with_exponents(gemm.weights, values, bits.integers(lowest, 0 if gemm.is_int4_linear else 5, blocks))


def _two_sizes(problem: Problem, bits: Seeded) -> Matrix:
    form, shape = problem.gemm.weights, (problem.N, problem.K)
    scale_exponent = -(form.dtype is torch.int8)  # integers have no 1/2
    sizes = torch.tensor([2.0 ** (exponent - scale_exponent) for exponent in exponents_of_two_sizes(form)])
    row = sizes[torch.arange(problem.K) % 2] * column_signs(problem)
    values = form.stored(torch.stack([row, -row])).view(torch.uint8)[bits.integers(0, 1, (problem.N,))]
    return with_exponents(form, values.view(form.dtype), torch.full(form.scales_shape(shape), scale_exponent))


def _mirrored(problem: Problem, bits: Seeded) -> Matrix:
    form, half = problem.gemm.weights, mirrored_columns(problem)
    numbers = every_number(form)
    numbers = numbers[(numbers.abs() >= 0.25) & (numbers.abs() < 8)] if form.dtype is FP8 else numbers
    gemm, values, blocks = _values(problem, numbers, bits)
    weight = with_exponents(form, values, bits.integers(-6, -5, blocks))
    scale_bits = {"e8m0": 1, "e4m3": 4}.get(form.scale_type, min(gemm.scale_bits, 8))
    scales = weight.scales * bits.floats(blocks, torch.float32, (0, 0), bits=scale_bits).abs()
    zeros = _any_zeros(problem, blocks, bits)
    for per_block in (scales, zeros) if zeros is not None else (scales,):
        mirror(form, per_block, half)
    values[:, half : 2 * half] = values[:, :half]
    return replace(weight, scales=scales, zeros=zeros)
