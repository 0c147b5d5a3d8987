"""The contract of a quantizer that takes each block's scale from its largest magnitude."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from samebits.contracts._options import one_of
from samebits.contracts._quantized_formats import FORMATS, Format
from samebits.contracts._rows import (
    A_PREFILL,
    MODEL_WIDTHS,
    MOST_ELEMENTS,
    every_value,
    hostile_rows,
    rows_for_every_value,
    variants,
)
from samebits.core.bits.elements import dtype_name
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.answers import Answer, OneOf, Satisfies
from samebits.harness.answers.base import Objections, specified
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case, Function, NamedCases
from samebits.harness.subject import Subject
from samebits.harness.values import Snapshot

Tensor = torch.Tensor
_HAIR = 2.0**-21  # a float32 division may be a product with the reciprocal


def quantize(
    quantize: Function, to: str = "fp8-group", dtypes: Sequence[torch.dtype] = (torch.bfloat16,), **options: Any
) -> Subject:
    """`quantize(x[T, K])` gives `(values, scales)`, as in a `Scaled` of the format `to`.

    For `"nvfp4"` it may give a global scale as well. The receipt names how it chooses scales, and how it breaks ties.
    """
    one_of("to", to, *FORMATS)
    contract = Contract(
        "quantize",
        ["x"],
        [Recipe("rows", _hostile), Recipe("ties", _on_the_grid, at_every_size=False)],
        axes={"K": Axis(256, 28672, large=MODEL_WIDTHS)},
        variants=variants(dtypes, to=to),
        special_cases=_special_cases,
        points=A_PREFILL,
        most_work=MOST_ELEMENTS,
        timed=lambda device: {"K": 4096, "rows": 1025},
    )
    return contract(quantize, **options)


def _case(problem: Problem, x: Tensor) -> Case:
    return Case((x,), _Quantized(FORMATS[problem.to], any_zero_sign=True))


def _hostile(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns rows of every size, in which each block has a size of its own, and some are zero."""
    form, x = FORMATS[problem.to], hostile_rows(bits, rows, problem.K, problem.dtype)
    if form.block[0] != 1 or form.scales_are_fp8:  # one huge row would leave nothing of the others
        x = bits.uniform(x.shape, torch.float32) * bits.floats((rows, 1), torch.float32, (1, 3))
        x[bits.integers(0, rows - 1, ()), bits.integers(0, problem.K - 1, ())] *= 16
    # A maximum that skips part of a row shows only if the row has one peak, and it lies there.
    peaks = bits.integers(0, problem.K - 1, (rows, 1))
    peaks[0::3], peaks[2::6] = problem.K - 1, 0
    x.scatter_(1, peaks, x.abs().amax(dim=1, keepdim=True) * 1.25 * bits.signs((rows, 1)))
    blocks = form.largest_in_blocks(x).shape
    sizes = powers_of_two(bits.integers(-3, 1, blocks)) * (bits.integers(0, 15, blocks) > 0)
    return _case(problem, (x * form.spread(sizes, x.shape)).to(problem.dtype))


def _on_the_grid(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns blocks whose scale is a power of two, full of the format's values and of the ties between them."""
    form, shape = FORMATS[problem.to], (rows, problem.K)
    grid = form.grid[form.grid.abs() <= form.limit]
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    x = points[bits.integers(0, len(points) - 1, shape)]
    x[:, :: form.block[1] or problem.K] = form.limit * bits.signs((rows, 1)).double()
    sizes = powers_of_two(bits.integers(-4, 4, form.largest_in_blocks(x).shape))
    return _case(problem, (x * form.spread(sizes, shape)).to(problem.dtype))


def _special_cases(problem: Problem) -> NamedCases:
    def of_every_value(bits: Seeded) -> Case:
        form, shape = FORMATS[problem.to], (rows_for_every_value(problem, problem.K), problem.K)
        x = every_value(shape, problem.dtype, bits).nan_to_num(0, 0, 0)
        return _case(problem, x.clamp(-form.limit, form.limit))

    if problem.is_usual:
        rows = problem.nearest_rows(3)
        yield "zeros", partial(_case, problem, torch.zeros(rows, problem.K, dtype=problem.dtype))
        yield "every-value", partial(of_every_value, problem.bits("every"))


@dataclass(frozen=True)
class _Quantized(Answer):
    """The scales follow one of the format's rules, and the values are correctly rounded given those very scales."""

    form: Format

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        form, (x,) = self.form, case.inputs
        outputs = [tensor.cpu() for tensor in specified(actual, case, rig).values()]
        largest = form.largest_in_blocks(x.double())
        wanted = [(form.dtype, list(x.shape)), (torch.float32, list(largest.shape))]
        found = [(tensor.dtype, list(tensor.shape)) for tensor in outputs]
        has_global_scale = form.scales_are_fp8 and len(outputs) == 3 and outputs[2].numel() == 1
        if found[: 2 if has_global_scale else None] != wanted:
            gives, should = (" and ".join(f"{dtype_name(d)} {shape}" for d, shape in side) for side in (found, wanted))
            return [f"it gives {gives}, and should give {should}"]
        values, scales = form.numbers(outputs[0]), outputs[1].double()
        overall = float(outputs[2]) if has_global_scale else 1.0
        rules = {name: partial(_wrong_scale, form, name, largest / (overall or 1), scales) for name in form.scale_rules}
        ties = {name: partial(_wrong_value, form, name, x.double(), values, scales * overall) for name in form.ties}
        for question, conventions in (("scale", rules), ("rounding of ties", ties)):
            answer = OneOf(
                question, {name: Satisfies(lambda *_, rule=rule: rule()) for name, rule in conventions.items()}
            )
            if objections := answer.objections(actual, case, rig):
                return objections
        return []


def _wrong_scale(form: Format, rule: str, largest: Tensor, scales: Tensor) -> str | None:
    low, high = (form.scale_rules[rule](largest * (1 + side * _HAIR * form.has_inexact_scales)) for side in (-1, 1))
    # Kernels keep a scale from falling to zero, each at a floor of its own.
    highest = high.clamp(min=form.highest_floor).masked_fill(largest == 0, torch.finfo(torch.float32).max)
    is_right = (low * (largest > 0) <= scales) & (scales <= highest) & form.can_store(scales)
    for block in (~is_right).nonzero()[:1].tolist():
        at = tuple(block)
        return (
            f"the scale of block {block} is {float(scales[at]):.9g}, and should be {float((low + high)[at] / 2):.9g}:"
            f" its largest magnitude is {float(largest[at]):.9g} ({int((~is_right).sum()):,} scales are wrong)"
        )
    return None


def _wrong_value(form: Format, ties: str, x: Tensor, values: Tensor, scales: Tensor) -> str | None:
    hair, scale = (form.spread(part, x.shape) for part in (_HAIR * (scales.frexp().mantissa != 0.5), scales))
    quotient = (x / scale).nan_to_num(0)
    one, other = (form.nearest(quotient * (1 + side * hair), ties) for side in (-1, 1))
    is_wrong = (values != one) & (values != other) & ((scale != 0) | values.isnan())
    for place in is_wrong.nonzero()[:1].tolist():
        at = tuple(place)
        return (
            f"the value at {place} is {float(values[at]):g}, and should be {float(one[at]):g}: x is {float(x[at]):.9g},"
            f" or {float(quotient[at]):.9g} times its scale ({int(is_wrong.sum()):,} values are wrong)"
        )
    return None
