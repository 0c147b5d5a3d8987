"""Cases that measure what correct kernels may do in different ways, such as breaking ties and flushing subnormals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from samebits.contracts._rounding import TINY
from samebits.core.bits.elements import dtype_name
from samebits.harness.answers import Answer, Satisfies
from samebits.harness.answers.base import Objections, specified
from samebits.harness.answers.exact import rounded_once
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case, NamedCases
from samebits.harness.values import Snapshot

Tensor = torch.Tensor
_TIES = ("to even", "away from zero", "toward zero", "in no fixed way")
_SUBNORMALS = ("kept", "flushed in results", "flushed in inputs", "flushed in inputs and results")


@dataclass(frozen=True)
class _Measuring(Answer):
    demand: Answer
    question: str
    names: Sequence[str]
    measure: Callable[[Tensor], int]

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        output = next(iter(specified(actual, case, rig).values()))
        if output.shape == case.inputs[0].shape:
            earlier = map(self.names.index, rig.findings.conventions.get(self.question, ()))
            rig.findings.conventions[self.question] = [self.names[max([self.measure(output.cpu().double()), *earlier])]]
        return self.demand.objections(actual, case, rig)


def measuring(case: Case, question: str, names: Sequence[str], measure: Callable[[Tensor], int]) -> Case:
    """Returns the case, which now also answers `question` in the receipt. Its demand stays the same.

    `measure` gets the first output in float64, and gives a place in `names`. Of several cases, the last place counts.
    """
    assert case.answer is not None
    return replace(case, answer=_Measuring(case.answer, question, names, measure))


def ties_and_subnormals(dtype: torch.dtype, factors: Tensor, case_for: Callable[[Tensor], Case]) -> NamedCases:
    """Yields the cases that measure a kernel, which multiplies the values in `case_for(values)` by `factors`.

    Both are vectors along the last axis. Each factor above 1 is 1.5 times a power of two, and others are below 1.
    """
    if (factors > 1).sum() >= 4 and ((factors > 0) & (factors < 1)).any():
        yield "ties", partial(_ties, dtype, factors, case_for)
        yield "subnormals", partial(_subnormals, dtype, factors, case_for)


def _ties(dtype: torch.dtype, factors: Tensor, case_for: Callable[[Tensor], Case]) -> Case:
    # 1.5 times an odd mantissa is a tie. The even neighbour lies above for 1 and below for 3.
    step = torch.finfo(dtype).eps
    odd = torch.tensor([1 + step, 1 + 3 * step, -1 - step, -1 - 3 * step], dtype=torch.float64)
    values = odd[(factors > 1).cumsum(dim=0) % 4] * (factors > 1)
    ways = [rounded_once(values * factors * (1 + side * 2.0**-40), dtype) for side in (0, 1, -1)]

    def measure(output: Tensor) -> int:
        return next((place for place, way in enumerate(ways) if (output == way).all()), len(ways))

    return measuring(case_for(values.to(dtype)), f"ties in {dtype_name(dtype)}", _TIES, measure)


def _subnormals(dtype: torch.dtype, factors: Tensor, case_for: Callable[[Tensor], Case]) -> Case:
    """A subnormal value times a large factor is normal, and the least normal value times a small one is subnormal."""
    least_normal = torch.finfo(dtype).tiny
    values = (1 - 0.25 * (factors > 1).double()) * least_normal
    values[factors.argmax()] = 1  # so that zeros alone do not pass
    exact = values * factors
    in_inputs, in_results = values < least_normal, (exact > 0) & (exact < least_normal)
    may_flush = (in_inputs | in_results) & (least_normal == TINY)  # float16's are ordinary numbers in float32

    def complaint(output: Tensor, *further: Tensor) -> str | None:
        if output.shape[-1:] != exact.shape:
            return f"its output has the shape {list(output.shape)}"
        is_right = ((output.double() - exact).abs() <= exact / 8) | ((output == 0) & may_flush)
        for place in (~is_right).nonzero()[:1].tolist():
            product = f"{float(values[place[-1]]):.6g} times {float(factors[place[-1]]):.6g}"
            return f"the output at {place} is {float(output[tuple(place)]):.6g}, and should be {product}"
        return None

    def measure(output: Tensor) -> int:
        return int(((output == 0) & in_results).any()) + 2 * int(((output == 0) & in_inputs).any())

    case = replace(case_for(values.to(dtype)), answer=Satisfies(complaint))
    return measuring(case, f"subnormals in {dtype_name(dtype)}", _SUBNORMALS, measure)
