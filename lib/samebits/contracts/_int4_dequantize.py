"""The contract of an INT4 decoder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from samebits.contracts._int4_data import dense_weight, exact_bits, paired, random_nibbles
from samebits.contracts._options import multiples_of_n_and_k, weight_dtypes
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Exact
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe, positive_ints
from samebits.harness.scenario import Case, Function, NamedCases
from samebits.harness.subject import Subject
from samebits.inference.packed.samples import exponent_range
from samebits.inference.packed.weight import WEIGHT_DTYPES, PackedWeight

_LARGE = (
    {"K": 64, "rows": (65537,)},
    {"K": 5632, "rows": (2048,)},
    {"K": 2048, "rows": (11264,)},
    {"K": 4096, "rows": (28672,), "gpu_only": True},
)


def int4_dequantize(
    decode: Callable[[PackedWeight], torch.Tensor],
    zero_points: bool = False,
    *,
    group_sizes: Sequence[int] = (32, 128, 16, 64),
    dtypes: Sequence[torch.dtype] = WEIGHT_DTYPES,
    multiple_of: tuple[int, int] | Mapping[str, int] = (1, 1),
    **options: Any,
) -> Subject:
    """`decode(weight)` gives the dense matrix. With `zero_points`, weights carry `zeros`.

    `multiple_of` states the N and K that it supports. N is the contract's `rows`.
    """
    formats = list(product(weight_dtypes(dtypes), positive_ints("group_sizes", group_sizes)))

    def build(decode: Function, problem: Problem) -> Function:
        columns, group = problem.K, problem.group
        return lambda codes, scales, zeros: decode(PackedWeight(codes, scales, (len(codes), columns), group, zeros))

    def without_zeros(problem: Problem) -> NamedCases:
        if zero_points:
            yield (
                "no-zeros",
                partial(_draw, False, problem, problem.nearest_rows(17), problem.bits("no zeros"), may_refuse=True),
            )

    contract = Contract(
        "int4_dequantize",
        ["codes", "scales", "zeros"],
        [Recipe("", partial(_draw, zero_points))],
        axes={
            "K": Axis(
                256,
                65537,
                tile="group",
                large=(1023, 1025, 2049, 4096, 4097, 8193, 11008, 14336, 16385, 32769, 65536, 65537),
            )
        },
        # The formats differ in details, so only the first is tried at every number of rows.
        variants=[
            {"dtype": dtype, "group": group} | ({"rows": 257} if number else {})
            for number, (dtype, group) in enumerate(formats)
        ],
        points=_LARGE,
        build=build,
        special_cases=without_zeros,
        one_right_answer=True,
        timed=lambda device: {"K": 3 * formats[0][1] + 17},
    )
    return contract(decode, multiple_of=multiples_of_n_and_k(multiple_of, n_is="rows"), **options)


def random_weight(
    bits: Seeded, rows: int, columns: int, group_size: int, dtype: torch.dtype, zero_points: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Returns nibbles, scales and zeros. Scales have either sign and any exponent, and a few are zero."""
    shape, lot = (rows, -(-columns // group_size)), partial(bits.integers, 0, 31)
    usual = bits.floats(shape, dtype, (-10, -3), bits=exact_bits(dtype))
    extreme = bits.floats(shape, dtype, exponent_range(dtype), bits=exact_bits(dtype))
    scales = torch.where(lot(shape) < 8, extreme, usual)
    scales[lot(shape) == 0] *= 0  # keeps the sign
    zeros = bits.words(shape, torch.uint8) & 15
    # Some weights begin or end with uniform rows, which tempt a shortcut that looks at a sample.
    plain = [slice(0), slice(-(-rows // 2)), slice(rows // 2, None)][int(bits.integers(0, 2, ()))]
    if rows > 1:
        zeros[plain], scales[plain][:1] = 8, 1
    return random_nibbles(bits, rows, columns), scales, zeros if zero_points else None


def _draw(zero_points: bool, problem: Problem, rows: int, bits: Seeded, may_refuse: bool = False) -> Case:
    nibbles, scales, zeros = random_weight(bits, rows, problem.K, problem.group, problem.dtype, zero_points)
    expected = dense_weight(nibbles, scales, problem.group, 8 if zeros is None else zeros)
    return Case((paired(nibbles), scales, zeros), Exact(expected, any_zero_sign=True), may_refuse)
