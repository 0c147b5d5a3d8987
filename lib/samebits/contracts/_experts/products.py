"""Experts in which each output is one product, so that any weight, scale and gate can be tried.

A token is zero but for one column of x, and for each column one gate of an expert is not zero. So a single activation
is live, and the expert's output is that times a column of `down`.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from samebits.contracts._experts.explanations import Explanation
from samebits.contracts._experts.factors import Factors
from samebits.contracts._experts.matrices import Matrices, activation_unit, any_routing, elements, repeating
from samebits.contracts._quantized_formats import FORMATS, Format
from samebits.contracts._rounding import Bounds
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.answers import Answer, OneOf
from samebits.harness.problem import Problem
from samebits.harness.scenario import Case

Tensor = torch.Tensor
DOWN, ACTIVATION = "down", "activation"  # the part whose values are arbitrary


def _open_gates(problem: Problem) -> Tensor:
    """Returns [E, K]: the gate that each column of x opens. The last columns open the last gates."""
    inner = problem.bits("gates").integers(0, problem.I - 1, (problem.E, problem.K))
    inner[::2, -1] = problem.I - 1
    return inner


def weights(problem: Problem, bits: Seeded) -> tuple[Matrices, Matrices]:
    count, inner, width = problem.E, problem.I, problem.K
    shapes, opened = ((count, 2 * inner, width), (count, width, inner)), _open_gates(problem)[:, None]
    if problem.format is None:
        gate_up, down = (repeating(partial(_dense_values, problem, bits), shape) for shape in shapes)
        gate_up[:, :inner].zero_().scatter_(1, opened, _dense_gates(problem, opened.shape, bits))
        return gate_up, down
    form = FORMATS[problem.format]
    unit = 2.0 ** -int(form.grid[-1].frexp().exponent)  # brings the format's numbers below 1
    down = _with_scales(form, repeating(partial(_any_numbers, form, bits), shapes[1]), unit / 16, True, bits)
    if problem.recipe.name == DOWN:
        numbers, gates = repeating(lambda shape: bits.signs(shape).half(), shapes[0]), torch.full(opened.shape, 4)
    else:
        numbers = repeating(partial(_any_numbers, form, bits), shapes[0])
        gates = form.nearest(bits.uniform(opened.shape, torch.float64, bound=form.limit), "to even")
    numbers[:, :inner].zero_().scatter_(1, opened, gates.half())
    is_free = problem.recipe.name == ACTIVATION
    return _with_scales(form, numbers, 2 * unit if is_free else 8, is_free, bits), down


def _half_with_mantissas(
    bits: Seeded, shape: tuple[int, ...], dtype: torch.dtype, exponents: tuple[int, int]
) -> Tensor:
    """Returns floats of which half are powers of two."""
    is_plain = bits.integers(0, 1, shape) == 0
    return bits.floats(shape, dtype, exponents, bits=1).where(is_plain, bits.floats(shape, dtype, exponents))


def _dense_values(problem: Problem, bits: Seeded, shape: tuple[int]) -> Tensor:
    values = _half_with_mantissas(bits, shape, problem.dtype, (-4, 0))
    if problem.dtype is torch.float16 or problem.recipe.name != DOWN:
        return values
    return values * powers_of_two(bits.integers(-30, 30, shape) * (bits.integers(0, 3, shape) == 0)).to(problem.dtype)


def _dense_gates(problem: Problem, shape: tuple[int, ...], bits: Seeded) -> Tensor:
    if problem.recipe.name == DOWN:
        return _half_with_mantissas(bits, shape, problem.dtype, (5, 5)).abs()
    usual = bits.uniform(shape, problem.dtype, bound=8)
    return usual.where(bits.integers(0, 3, shape) > 0, bits.floats(shape, problem.dtype, (-8, 6)))


def _any_numbers(form: Format, bits: Seeded, shape: tuple[int]) -> Tensor:
    return form.grid[bits.integers(0, len(form.grid) - 1, shape)].half()


def _with_scales(form: Format, numbers: Tensor, least: float, any_mantissa: bool, bits: Seeded) -> Matrices:
    """Returns the numbers with scales from `least` to under four times that."""

    def draw_scales(shape: tuple[int]) -> Tensor:
        if any_mantissa and form.has_inexact_scales:
            return _half_with_mantissas(bits, shape, torch.float32, (0, 1)).abs()
        return powers_of_two(bits.integers(0, 1, shape))

    scales = repeating(draw_scales, form.scales_shape(numbers.shape)) * least
    if not form.scales_are_fp8:
        return form.scaled(numbers, scales)
    overall = powers_of_two(bits.integers(-4, 0, (len(numbers),))) * least
    return form.scaled(numbers, (scales / overall[:, None, None]).to(torch.float8_e4m3fn), overall)


def factors_of(problem: Problem, x: Tensor, ids: Tensor, shares: Tensor) -> Factors:
    (gate_up, down), expert, column = problem.weights, ids[..., None], x.abs().argmax(dim=1)[:, None, None]
    inner = problem.derived(_open_gates)[expert, column]
    return Factors(
        x.gather(1, column[:, 0])[..., None].double(),
        elements(gate_up, problem, expert, inner, column),
        elements(gate_up, problem, expert, inner + problem.I, column),
        elements(down, problem, expert, torch.arange(problem.K), inner),
        shares.double()[..., None],
    )


def one_hot(problem: Problem, sizes: Tensor, bits: Seeded) -> Tensor:
    """Returns x with these sizes [T, 1]. The tokens use up every column, starting with the last."""
    order = torch.cat([torch.tensor([problem.K - 1]), bits.permutation(problem.K - 1)])
    columns = order[torch.arange(len(sizes))[:, None] % problem.K]
    return torch.zeros(len(sizes), problem.K, dtype=problem.dtype).scatter_(1, columns, sizes.to(problem.dtype))


def draw(problem: Problem, rows: int, bits: Seeded) -> Case:
    dtype, is_down, shape = problem.dtype, problem.recipe.name == DOWN, (rows, 1)

    def in_a_quarter() -> Tensor:
        return bits.integers(0, 3, shape) == 0

    sizes = bits.floats(shape, torch.float32, (0, 1), bits=1) * activation_unit(problem)
    if problem.format is None:
        sizes = bits.floats(shape, dtype, (0, 1)).where(in_a_quarter(), sizes)
        exponents = bits.integers(0, 17, shape) if is_down else bits.integers(-30, 0, shape)
        sizes = sizes * powers_of_two(exponents * in_a_quarter() * (dtype is not torch.float16))
    x, ids = one_hot(problem, sizes.abs() if is_down else sizes, bits), any_routing(problem, rows, bits)
    shares = _half_with_mantissas(bits, ids.shape, torch.float32, (-3, 0)).abs()
    shares *= powers_of_two(bits.integers(-20, 0, shape) * in_a_quarter())
    # Most tokens have a weight in one slot only, so that no sum blurs their roundings.
    shares *= (torch.arange(problem.top_k) == bits.integers(0, problem.top_k - 1, shape)) | in_a_quarter()
    return Case((x, ids, shares), answer(problem, x, ids, shares))


def answer(problem: Problem, x: Tensor, ids: Tensor, shares: Tensor) -> Answer:
    """Returns the demand that each output be as near as its roundings allow, in whatever order they come."""
    factors = factors_of(problem, x, ids, shares)
    y, error = factors.terms.sum(dim=1), factors.error(problem.dtype, is_quantized=problem.format is not None)

    def steps(x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        one = factors_of(problem, x, ids[:, None], torch.ones(len(x), 1))
        return (one.x * one.gate)[:, 0], (one.x * one.up)[:, 0], one.down[:, 0]

    def within(slack: Tensor) -> Answer:
        bounds: Any = Bounds.near(y, 0, slack).answer(problem.dtype, str)
        return replace(bounds, explain=Explanation(problem, x, ids, shares, steps, factors.described))

    if problem.format in (None, "int8-row") or problem.recipe.name == DOWN:
        return within(error)
    # A scale that is a power of two, or that other tokens share, does not keep even a block's largest value.
    size, coarse = factors.activation.abs(), 1 / 3 if FORMATS[problem.format].dtype is torch.uint8 else 1 / 8
    lost = (size * coarse + size.max().clamp(min=256) * 2.0**-14) * factors.share * factors.down.abs()
    levels = {"kept": within(error), "rounded to a narrow format": within(2 * error + lost.sum(dim=1))}
    return OneOf("a token's largest activation", levels, nested=True, any_zero_sign=True)
