"""Weights under which each output is one product: for each column of x, at most one gate of an expert is not zero.

The first column of x reaches only the first activation, and that reaches no output. So a token can hold an outlier.
"""

from __future__ import annotations

from functools import partial

import torch

from samebits.contracts._experts.matrices import Matrices, repeating
from samebits.contracts._quantized_formats import FORMATS, Format
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.problem import Problem

Tensor = torch.Tensor
DOWN, ACTIVATION = "down", "activation"  # the part whose values are arbitrary
_BANDS, _BAND_BITS = 4, 5  # of FP8's numbers


def has_room_for_an_outlier(problem: Problem) -> bool:
    return problem.K > 2 and problem.I > 1


def size_of_x(problem: Problem) -> float:
    """Returns a factor of x by which the scales of `gate_up` are divided, so that they get as small as real ones."""
    is_large = problem.format and problem.dtype is not torch.float16 and problem.bits("size").integers(0, 1, ())
    return 2.0**7 if is_large else 1.0


def open_gates(problem: Problem) -> Tensor:
    """Returns [E, K]: the gate that each column of x reaches. The last column often reaches the last gate."""
    first = int(has_room_for_an_outlier(problem))
    inner = problem.bits("gates").integers(first, problem.I - 1, (problem.E, problem.K))
    inner[::2, -1], inner[:, :first] = problem.I - 1, 0
    return inner


def weights(problem: Problem, bits: Seeded) -> tuple[Matrices, Matrices]:
    count, inner, width = problem.E, problem.I, problem.K
    draw = _dense_parts if problem.format is None else _quantized_parts
    gate_up, gates, down = draw(problem, (count, 2 * inner, width), (count, width, inner), bits)
    gates *= (bits.integers(0, 4, gates.shape) > 0) | (width < 3)  # a closed gate lets a fainter slot be seen
    gate_up[:, :inner].zero_().scatter_(1, open_gates(problem)[:, None], gates)
    if has_room_for_an_outlier(problem):
        gate_up[:, 0, 0], gate_up[:, inner + 1 :, 0], down[:, :, 0] = problem.format is None, 0, 0
    return (gate_up, down) if problem.format is None else _with_scales(problem, gate_up, down, bits)


def half_with_mantissas(bits: Seeded, shape: tuple[int, ...], dtype: torch.dtype, exponents: tuple[int, int]) -> Tensor:
    """Returns floats of which half are powers of two."""
    is_plain = bits.integers(0, 1, shape) == 0
    return bits.floats(shape, dtype, exponents, bits=1).where(is_plain, bits.floats(shape, dtype, exponents))


def _far_exponents(problem: Problem, bits: Seeded, shape: tuple[int, ...]) -> Tensor:
    """Returns powers of two, of which a quarter are beyond or near the ends of float16, if the dtype reaches there."""
    is_far = (bits.integers(0, 3, shape) == 0) & (problem.dtype is not torch.float16) & (problem.recipe.name == DOWN)
    return powers_of_two(bits.integers(-30, 30, shape) * is_far)


def _dense_parts(
    problem: Problem, of_gate_up: tuple[int, ...], of_down: tuple[int, ...], bits: Seeded
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `gate_up`, the gates that are to replace its first half, and `down`."""
    dtype, of_gates = problem.dtype, (problem.E, 1, problem.K)

    def values(shape: tuple[int]) -> Tensor:
        return (half_with_mantissas(bits, shape, dtype, (-4, 0)) * _far_exponents(problem, bits, shape)).to(dtype)

    if problem.recipe.name == DOWN:
        gates = half_with_mantissas(bits, of_gates, dtype, (5, 5)).abs()
    else:
        usual = bits.uniform(of_gates, dtype, bound=8)
        gates = usual.where(bits.integers(0, 3, of_gates) > 0, bits.floats(of_gates, dtype, (-8, 6)))
    return repeating(values, of_gate_up), gates, repeating(values, of_down)


def _quantized_parts(
    problem: Problem, of_gate_up: tuple[int, ...], of_down: tuple[int, ...], bits: Seeded
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the same as numbers of the format, in float16."""
    form, of_gates = FORMATS[problem.format], (problem.E, 1, problem.K)

    def any_of(numbers: Tensor, shape: tuple[int]) -> Tensor:
        return numbers[bits.integers(0, len(numbers) - 1, shape)].half()

    down = repeating(partial(any_of, form.grid), of_down)
    if problem.recipe.name == DOWN:
        return repeating(partial(any_of, torch.tensor([-1, 1])), of_gate_up), torch.full(of_gates, 4.0).half(), down
    gate_up, bounds = torch.empty(of_gate_up, dtype=torch.float16), _bounds(problem)
    for band, bound in enumerate(bounds.flatten()[:_BANDS]):
        part = gate_up[band::_BANDS]
        part.copy_(repeating(partial(any_of, form.grid[form.grid.abs() <= bound]), part.shape))
    gates = form.nearest(bits.uniform(of_gates, torch.float64) * bounds, "to even")
    return gate_up, gates.half(), down


def _bound_of(form: Format) -> float:
    return 2.0 ** int(form.grid[-1].frexp().exponent)


def _bounds(problem: Problem) -> Tensor:
    """Returns [E, 1, 1]: the size up to which each expert's `gate_up` has the numbers of the format.

    Some experts have only FP8's small numbers, under larger scales. Beside large ones a quantizer would lose them.
    """
    form = FORMATS[problem.format]
    bands = (torch.arange(problem.E) + problem.bits("bands").integers(0, _BANDS - 1, ())) % _BANDS
    return _bound_of(form) * powers_of_two(-_BAND_BITS * bands * form.dtype.is_floating_point)[:, None, None]


def _with_scales(problem: Problem, gate_up: Tensor, down: Tensor, bits: Seeded) -> tuple[Matrices, Matrices]:
    form, is_down = FORMATS[problem.format], problem.recipe.name == DOWN

    def scaled(numbers: Tensor, least: Tensor, any_mantissa: bool, any_size: bool) -> Matrices:
        """`least` is [E, 1, 1]. The scales run from there to under four times that, unless they have `any_size`."""

        def draw(shape: tuple[int]) -> Tensor:
            scales = half_with_mantissas(bits, shape, torch.float32, (0, 1)).abs().double()
            scales = scales if any_mantissa and form.has_inexact_scales else powers_of_two(bits.integers(0, 1, shape))
            if any_size and form.scales_are_fp8:
                return scales * powers_of_two(bits.integers(-9, 2, shape))
            return scales * _far_exponents(problem, bits, shape) if any_size else scales

        scales = repeating(draw, form.scales_shape(numbers.shape))
        if not form.scales_are_fp8:
            return form.scaled(numbers, scales * least)
        moved = powers_of_two(bits.integers(0, 4, least.shape))
        overall = least / moved * (_far_exponents(problem, bits, least.shape) if any_size else 1)
        if any_mantissa:
            overall *= half_with_mantissas(bits, least.shape, torch.float32, (0, 0)).abs() / 2
        return form.scaled(numbers, (scales * moved).to(torch.float8_e4m3fn), overall.flatten())

    each = torch.ones(problem.E, 1, 1)
    return (
        scaled(gate_up, (8 * each if is_down else 2 / _bounds(problem)) / size_of_x(problem), not is_down, False),
        scaled(down, each / _bound_of(form) / 16, True, is_down),
    )
