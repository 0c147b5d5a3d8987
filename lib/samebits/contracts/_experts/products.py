"""Experts in which each output is one product, so that any weight, scale and gate can be tried.

One column of a token's x reaches the output, through one gate of each expert. So a single activation
counts, and the expert's output is that times a column of `down`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from samebits.contracts._experts.explanations import Explanation
from samebits.contracts._experts.factors import Factors
from samebits.contracts._experts.matrices import activation_unit, any_routing, elements
from samebits.contracts._experts.product_weights import (
    DOWN,
    half_with_mantissas,
    has_room_for_an_outlier,
    open_gates,
    size_of_x,
)
from samebits.contracts._quantized_formats import FORMATS
from samebits.contracts._rounding import Bounds
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.answers import Answer, Exact, OneOf
from samebits.harness.problem import Problem
from samebits.harness.scenario import Case

Tensor = torch.Tensor
_TERMS_PER_ANSWER = 1 << 19  # beyond this, a batch repeats some of its tokens to spare the oracle


def factors_of(problem: Problem, x: Tensor, ids: Tensor, shares: Tensor) -> Factors:
    (gate_up, down), expert, first = problem.weights, ids[..., None], int(has_room_for_an_outlier(problem))
    column = x[:, first:].abs().argmax(dim=1)[:, None, None] + first
    inner = problem.derived(open_gates)[expert, column]
    return Factors(
        x.gather(1, column[:, 0])[..., None].double(),
        elements(gate_up, problem, expert, inner, column),
        elements(gate_up, problem, expert, inner + problem.I, column),
        elements(down, problem, expert, torch.arange(problem.K), inner),
        shares.double()[..., None],
    )


def one_hot(problem: Problem, sizes: Tensor, bits: Seeded, outliers: Tensor | bool = False) -> Tensor:
    """Returns x with these sizes [T, 1]. The tokens use up every column, starting with the last."""
    first, x = int(has_room_for_an_outlier(problem)), torch.zeros(len(sizes), problem.K, dtype=problem.dtype)
    order = torch.cat([torch.tensor([problem.K - 1]), first + bits.permutation(problem.K - 1 - first)])
    exponents = (1, 3) if problem.dtype is torch.float16 else (1, 12)
    x[:, :first] = sizes * outliers * bits.floats(sizes.shape, torch.float32, exponents).abs()
    return x.scatter_(1, order[torch.arange(len(sizes))[:, None] % len(order)], sizes.to(problem.dtype))


def draw(problem: Problem, rows: int, bits: Seeded, pattern: str | None = None) -> Case:
    distinct = min(rows, max(65, _TERMS_PER_ANSWER // (problem.top_k * problem.K)))
    dtype, is_down, shape = problem.dtype, problem.recipe.name == DOWN, (distinct, 1)

    def in_a_quarter() -> Tensor:
        return bits.integers(0, 3, shape) == 0

    sizes = bits.floats(shape, torch.float32, (0, 1), bits=1) * activation_unit(problem) * size_of_x(problem)
    if problem.format is None:
        sizes = bits.floats(shape, dtype, (0, 1)).where(in_a_quarter(), sizes)
        exponents = bits.integers(0, 17, shape) if is_down else bits.integers(-30, 0, shape)
        sizes = sizes * powers_of_two(exponents * in_a_quarter() * (dtype is not torch.float16))
    # Beside an outlier, x and the activation do not survive a quantizer.
    x = one_hot(problem, sizes.abs() if is_down else sizes, bits, ~in_a_quarter() & (not problem.quantizing))
    ids = any_routing(problem, distinct, bits, pattern)
    shares = half_with_mantissas(bits, ids.shape, torch.float32, (-3, 0)).abs()
    factors = factors_of(problem, x, ids, shares)
    # In most tokens one slot alone adds to the output, so that no sum blurs its roundings. It may be the faintest.
    is_open = factors.activation[..., 0] != 0
    chosen = (bits.integers(0, 255, ids.shape) + 256 * is_open).argmax(dim=1, keepdim=True)
    is_heard = (torch.arange(problem.top_k) == chosen) | in_a_quarter()
    shares *= powers_of_two(bits.integers(-30, 0, shape) * in_a_quarter() * is_open) * (is_heard | ~is_open)
    tokens = torch.cat([torch.arange(distinct), bits.integers(0, distinct - 1, (rows - distinct,))])
    return case(problem, x, ids, replace(factors, share=shares.double()[..., None]), tokens)


def case(problem: Problem, x: Tensor, ids: Tensor, factors: Factors, tokens: Tensor) -> Case:
    """Returns a batch of these `tokens`. Each output must be as near as its roundings allow, in whatever order."""
    inputs = x[tokens], ids[tokens], factors.share[tokens, :, 0].float()
    y, error = factors.terms.sum(dim=1), factors.error(problem.dtype, is_quantized=problem.quantizing)

    def remark(token: int, column: int) -> str:
        return factors.described(int(tokens[token]), column)

    def steps(x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        one = factors_of(problem, x, ids[:, None], torch.ones(len(x), 1))
        return (one.x * one.gate)[:, 0], (one.x * one.up)[:, 0], one.down[:, 0]

    def within(slack: Tensor) -> Answer:
        bounds: Any = Bounds.near(y, 0, slack).answer(problem.dtype, str)
        low, high, explain = (
            bounds.returned[tokens],
            bounds.other.returned[tokens],
            Explanation(problem, *inputs, steps, remark),
        )
        return replace(bounds, returned=low, other=Exact(high), explain=explain)

    if not problem.quantizing or problem.format == "int8-row" or problem.recipe.name == DOWN:
        return Case(inputs, within(error))
    # A scale that is a power of two, or that other tokens share, does not keep even a block's largest value.
    size, coarse = factors.activation.abs(), 1 / 3 if FORMATS[problem.format].dtype is torch.uint8 else 1 / 8
    lost = (size * coarse + size.max().clamp(min=256) * 2.0**-14 * (size > 0)) * factors.share * factors.down.abs()
    levels = {"kept": within(error), "rounded to a narrow format": within(2 * error + lost.sum(dim=1))}
    return Case(inputs, OneOf("largest activation of a token", levels, nested=True, any_zero_sign=True))
