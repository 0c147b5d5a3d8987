"""What a quantizer must give: scales by one of its format's rules, and the values that are nearest given those."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from samebits.contracts._options import one_of
from samebits.contracts._quantized_formats import Format
from samebits.core.bits.elements import dtype_name
from samebits.core.bits.seeded import powers_of_two
from samebits.harness.answers import Answer, OneOf, Satisfies
from samebits.harness.answers.base import Objections, specified
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case
from samebits.harness.values import Snapshot

Tensor = torch.Tensor
ScaleRule = Callable[[Tensor], Tensor]  # from each block's largest magnitude to its scale
_HAIR = 2.0**-21  # a float32 division may be a product with the reciprocal


def allowed_scale_rules(form: Format, stated: str | None) -> Mapping[str, ScaleRule]:
    """Returns by name the rules that the user's option admits."""
    rules, top = dict(form.scale_rules), math.frexp(form.limit)[1] - 1
    if form.scale_type == "e8m0":
        half_a_step = float(form.grid[-1] - form.grid[-2]) / 2 ** (top + 2)  # of a mantissa from 0.5 to 1
        rules["even"] = lambda largest: rules["floor"](largest + half_a_step * 2.0 ** largest.frexp().exponent)
        rules["ceil of amax"] = lambda largest: _power_of_two_from(largest / 2**top)
    if stated is None:
        return rules
    if form.dtype.is_floating_point:  # such scales lose up to a bit, so they pass only where they are meant
        rules.setdefault("ceil", lambda largest: _power_of_two_from(largest / form.limit))
    one_of("scale", stated, *rules)
    return {stated: rules[stated]}


def _power_of_two_from(least: Tensor) -> Tensor:
    return powers_of_two((least * (1 - 2.0**-40)).frexp().exponent.long())


@dataclass(frozen=True)
class Quantized(Answer):
    """The scales follow one of the format's rules, and the values are correctly rounded given those very scales."""

    form: Format
    scale_rules: Mapping[str, ScaleRule]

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
        if not (0 < overall < math.inf or (overall == 0 and not x.any())):
            return [f"its global scale is {overall:g}, which leaves nothing of x"]
        largest = largest / (overall or 1)
        rules = {name: partial(_wrong_scale, form, rule, largest, scales) for name, rule in self.scale_rules.items()}
        ties = {name: partial(_wrong_value, form, name, x.double(), values, scales * overall) for name in form.ties}
        for question, conventions in (("scale", rules), ("rounding of ties", ties)):
            answer = OneOf(
                question, {name: Satisfies(lambda *_, rule=rule: rule()) for name, rule in conventions.items()}
            )
            if objections := answer.objections(actual, case, rig):
                return objections
        if form.dtype is not torch.int8 and ((values > 0) & (values < _least_normal(form))).any():
            rig.findings.conventions["subnormal values"] = ["kept"]
        if not x.any():
            rig.findings.conventions["scale of a block of zeros"] = [f"{float(scales.max()):.3g}"]
        return []


def _least_normal(form: Format) -> float:
    return torch.finfo(form.dtype).tiny if form.dtype.is_floating_point else 1.0  # E2M1's


def _wrong_scale(form: Format, rule: ScaleRule, largest: Tensor, scales: Tensor) -> str | None:
    low, high = (rule(largest * (1 + side * _HAIR * form.has_inexact_scales)) for side in (-1, 1))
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
