"""Activations on which every correct quantized GEMM gives the same bytes, with those bytes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from samebits.contracts._gemm import advice
from samebits.contracts._gemm.operands import (
    FP8,
    Gemm,
    Matrix,
    drawn_from,
    every_number,
    hair_of,
    weight_of,
    with_any_scales,
    with_exponents,
)
from samebits.contracts._gemm.weights import mirror, mirrored_columns, silent_columns, small_numbers
from samebits.contracts._int4_data import exact_bits
from samebits.core.bits.seeded import Seeded, powers_of_two, significant_bits
from samebits.harness.answers import Answer, CorrectlyRounded, Exact, Unchecked
from samebits.harness.answers.exact import rounded_once
from samebits.harness.problem import Problem
from samebits.harness.scenario import Case
from samebits.inference.scaled import Scaled

Tensor = torch.Tensor
SPARSE_ENTRIES = 8
WEIGHTS_AT_ONCE = 1 << 20
_PRODUCTS_PER_ANSWER = 1 << 28  # beyond this, a batch repeats some of its rows to spare the oracle
_DENSE_SUM_BITS = 21  # of long sums with 16-bit activations; an offset on the codes mostly cancels in them


def argument(problem: Problem, x: Matrix | Tensor) -> Scaled | Tensor:
    """Returns x as the layer takes it."""
    if isinstance(x, Tensor):
        return x.to(problem.dtype)
    if not problem.gemm.quantizes:
        return x.as_scaled()
    # With the format's largest number in each block, any quantizer finds these very scales and values.
    x.values.view(torch.uint8)[:, silent_columns(problem)] = x.form.stored(x.form.grid[-1]).view(torch.uint8)
    return x.band(0, len(x.values)).to(problem.dtype)


def scale_blocks(problem: Problem, rows: int) -> tuple[int, ...]:
    """Returns the shape of the scales of x. A dense x counts as one block for each row."""
    form = problem.gemm.activations
    return form.scales_shape((rows, problem.K)) if form else (rows, 1)


def with_powers_of_two(problem: Problem, numbers: Tensor, exponents: Tensor) -> Matrix | Tensor:
    """Returns x from numbers that its format has, and the exponents of its scales."""
    form = problem.gemm.activations
    return with_exponents(form, form.stored(numbers), exponents) if form else numbers * powers_of_two(exponents).float()


def places(problem: Problem, shape: tuple[int, ...], bits: Seeded) -> Tensor:
    """Returns columns for each row. Consecutive rows use them all up, starting with the last, where tails go wrong."""
    order = torch.cat([torch.tensor([problem.K - 1]), bits.permutation(problem.K - 1)])
    return order[torch.arange(shape[0] * shape[1]).view(shape) % problem.K]


def scattered(problem: Problem, columns: Tensor, numbers: Tensor) -> Tensor:
    return torch.zeros(len(columns), problem.K).scatter_(1, columns, numbers.float())


def sums(problem: Problem, rows: int, bits: Seeded, sparse: bool = False) -> Case:
    """Returns integers so small, or so few, that every partial sum is exact in any order."""
    gemm, dense = problem.gemm, problem.derived(_dense_weight)
    form, sparse = gemm.activations, sparse or gemm.rounds_partial_sums
    shares_scales = form is not None and form.block[0] > 1
    distinct = rows if shares_scales else min(rows, max(17, _PRODUCTS_PER_ANSWER // (problem.N * problem.K)))
    numbers = _sparse_signs(problem, distinct, bits) if sparse else _integers(problem, distinct, bits)
    # A power of two for a whole row changes no rounding, and makes every entry of some rows an outlier.
    blocks = scale_blocks(problem, distinct)
    exponents = bits.integers(-3, 5, (blocks[0], 1)) * bits.integers(0, 1, (blocks[0], 1))
    if form is not None:
        exponents = exponents + bits.integers(0, 1, blocks) - 5 * (form.limit == 127)
    x = with_powers_of_two(problem, numbers, exponents)
    # In float64 on the host, so that neither torch's settings nor the GPU has a say.
    wide = x.double() if isinstance(x, Tensor) else x.band(0, distinct)
    bands = dense.split(max(1, WEIGHTS_AT_ONCE // problem.K))
    y = torch.cat([(wide @ band.double().T).to(gemm.dtype) for band in bands], dim=1)
    given = argument(problem, x)
    if distinct < rows:
        repeated = torch.cat([torch.arange(distinct), bits.integers(0, distinct - 1, (rows - distinct,))])
        given, y = _rows_of(problem, given, repeated), y[repeated]
    return Case((given,), Exact(y, explain=partial(advice.on_sums, gemm, y), any_zero_sign=True))


def _rows_of(problem: Problem, x: Scaled | Tensor, rows: Tensor) -> Scaled | Tensor:
    if isinstance(x, Tensor):
        return x[rows]
    values, scales = x.values.view(torch.uint8)[rows], x.scales[rows] if x.block[0] == 1 else x.scales
    return problem.gemm.activations.with_scales(values.view(x.values.dtype), scales, x.global_scale)


def _dense_weight(problem: Problem) -> Tensor:
    weight, step = weight_of(problem), max(1, WEIGHTS_AT_ONCE // problem.K)
    return torch.cat([weight.band(start, start + step).bfloat16() for start in range(0, problem.N, step)])


def _most_in_a_row(gemm: Gemm, sum_bits: int) -> int:
    """Returns how much the magnitudes of a row's integers may add up to, if its sums are to fit these bits."""
    weights = small_numbers(gemm.weights).abs()
    largest = 15 if gemm.zero_points else int(weights.max() / weights[weights > 0].min())
    scales_along_k = sum(bool(form and form.block[1]) for form in (gemm.weights, gemm.activations))
    return max(1, 2 ** (sum_bits - scales_along_k) // largest)


def _sparse_signs(problem: Problem, rows: int, bits: Seeded) -> Tensor:
    shape = (rows, min(SPARSE_ENTRIES, problem.K, _most_in_a_row(problem.gemm, significant_bits(torch.bfloat16))))
    return scattered(problem, places(problem, shape, bits), bits.signs(shape))


def _integers(problem: Problem, rows: int, bits: Seeded) -> Tensor:
    gemm, columns = problem.gemm, problem.K
    most = _most_in_a_row(gemm, gemm.least_sum_bits if gemm.activations else _DENSE_SUM_BITS)
    largest = min(most // columns, 127 if gemm.activations and gemm.activations.limit == 127 else 4)
    if largest:
        x = bits.words((rows, columns), torch.uint8).float().mul_((2 * largest + 1) / 256).floor_().sub_(largest)
    else:
        x = scattered(problem, places(problem, (rows, most), bits), bits.signs((rows, most)))
    # Every other row follows the signs of one weight row, then opposes them: that sum climbs high and comes
    # back, which a narrow accumulator does not survive.
    turn = torch.where(torch.arange(columns) < columns // 2, 1, -1)
    followed = problem.derived(_dense_weight)[bits.integers(0, problem.N - 1, (len(x[1::2]),))]
    x[1::2] = x[1::2].abs() * followed.sign() * turn + 0.0
    x[10::24] = 0
    return x


def one_hot(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns rows with a single 1 or -1, so that each output is one dequantized weight."""
    gemm, columns, signs = problem.gemm, places(problem, (rows, 1), bits), bits.signs((rows, 1))
    exponents, numbers = bits.integers(-2, 0, scale_blocks(problem, rows)), scattered(problem, columns, signs)
    inverses = powers_of_two(-exponents).float()
    numbers *= gemm.activations.spread(inverses, numbers.shape) if gemm.activations else inverses
    y = weight_of(problem).columns(columns[:, 0]) * signs
    x = with_powers_of_two(problem, numbers, exponents)
    return Case((argument(problem, x),), _rounded(gemm, y, hair_of(gemm.weights, gemm.scale_bits)))


def mantissas(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns rows with a single entry of any code, scale and size, which the weights multiply by powers of two."""
    gemm, columns = problem.gemm, places(problem, (rows, 1), bits)
    form, is_narrow = gemm.activations, gemm.dtype is torch.float16
    if form is None:
        precision = exact_bits(gemm.dtype)
        entries = bits.floats((rows, 1), gemm.dtype, (-20, 9) if is_narrow else (-30, 30), bits=precision).double()
        x: Matrix | Tensor = (dense := scattered(problem, columns, entries))
        if precision < gemm.least_sum_bits - 1 and min(problem.K, problem.group) >= 4:
            # Beside a much larger entry, which a shared exponent or scale for the row does not survive.
            exponents = entries[1::4, 0].frexp().exponent.long() + gemm.least_sum_bits - 2 - precision
            dense[1::4, 0] = powers_of_two(exponents).float()
    else:
        numbers = every_number(form)
        numbers = numbers[numbers >= -form.limit] if gemm.quantizes else numbers
        numbers = numbers[bits.permutation(len(numbers))][torch.arange(rows)[:, None] % len(numbers)]
        reach = 5 if is_narrow or gemm.quantizes else 30
        exponents = bits.integers(-reach + 3 * form.scales_are_fp8, reach, scale_blocks(problem, rows))
        x = any_activations(problem, scattered(problem, columns, numbers), exponents, bits)
        entries = x.at(torch.arange(rows)[:, None], columns)
    y = weight_of(problem).columns(columns[:, 0]) * entries
    hair = hair_of(form if gemm.takes_scaled else None, significant_bits(gemm.x_scale_dtype))
    return Case((argument(problem, x),), _rounded(gemm, y, hair))


def any_activations(problem: Problem, numbers: Tensor, exponents: Tensor, bits: Seeded) -> Matrix:
    """Returns quantized x whose scales have full mantissas, unless the layer is to find them itself."""
    gemm, form = problem.gemm, problem.gemm.activations
    if gemm.quantizes:
        return with_exponents(form, form.stored(numbers), exponents)
    return with_any_scales(form, form.stored(numbers), exponents, gemm.x_scale_dtype, gemm.dtype, bits)


def _rounded(gemm: Gemm, precise: Tensor, hair: float) -> Answer:
    explain = partial(advice.on_one_product, gemm, precise)
    if hair:
        return CorrectlyRounded(precise, gemm.dtype, hair, explain=explain, any_zero_sign=True)
    return Exact(rounded_once(precise, gemm.dtype), explain=explain, any_zero_sign=True)


def cancelling(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns huge terms that cancel among small ones. They span under 53 bits, so a sum in float64 is exact."""
    form, half, shape = problem.gemm.activations, mirrored_columns(problem), (rows, problem.K)
    exponents = torch.zeros(scale_blocks(problem, rows), dtype=torch.int64)
    if form is None or form.dtype is FP8:
        precision = significant_bits(FP8 if form else torch.bfloat16)
        numbers = bits.floats(shape, torch.float32, (-4, -3), bits=precision)
        huge = bits.floats((rows, half), torch.float32, (6, 7) if form else (8, 9), bits=precision)
        is_huge = bits.integers(0, 3, huge.shape) == 0
    else:  # the numbers have little range, so whole blocks are huge
        numbers = form.numbers(drawn_from(form, form.grid, bits, shape)).float().clamp(min=-form.limit)
        exponents += 10 * (bits.integers(0, 3, exponents.shape) == 0) * bool(form.block[1]) - 4
        exponents[:, 2 * half // (form.block[1] or problem.K) :] = -4
        mirror(form, exponents, half)
        huge, is_huge = numbers[:, :half].clone(), form.spread(exponents, shape)[:, :half] > 0
    numbers[:, :half] = huge.where(is_huge, numbers[:, :half])
    numbers[:, half : 2 * half] = (-huge).where(is_huge, numbers[:, half : 2 * half])
    x = with_powers_of_two(problem, numbers, exponents)
    if isinstance(x, Matrix) and form.scale_type == "float32" and significant_bits(problem.gemm.x_scale_dtype) > 1:
        x = replace(x, scales=x.scales * 0.8125)
    return Case((argument(problem, x),), Unchecked(any_zero_sign=True))
