"""Measures where a layer of experts rounds, by holding its outputs against every way of rounding that is known."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import combinations

import torch

from samebits.contracts._experts import products
from samebits.contracts._experts.factors import Factors
from samebits.contracts._experts.matrices import any_routing
from samebits.contracts._experts.product_weights import has_room_for_an_outlier, size_of_x
from samebits.contracts._quantized_formats import FORMATS
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Answer
from samebits.harness.answers.base import Objections, specified
from samebits.harness.findings import Findings
from samebits.harness.problem import Problem
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case, NamedCases
from samebits.harness.values import Snapshot

Tensor = torch.Tensor
_STEPS = ("dequantized weights", "gate and up", "sigmoid", "SiLU", "activation", "expert's output", "routing weight")
_ROUNDS, _UNKNOWN = "rounded steps", "no single known way"
# The tokens that answer each question.
_ALONE, _SUMMED, _OUTLIERS, _SUBNORMAL = slice(0, 56), slice(56, 76), slice(76, 88), slice(88, 96)
_NUDGES = (1 - 2.0**-20, 1 + 2.0**-20)
_MOST_MISSES = 0.06  # ties that are broken in both ways may still move a whole token


def cases(problem: Problem) -> NamedCases:
    rows = problem.nearest_rows(_SUBNORMAL.stop)
    if problem.dtype is not torch.float32 and 16 <= problem.K <= 512 and rows >= _SUBNORMAL.stop:
        yield f"rows={rows}-arithmetic", partial(_draw, problem, rows, problem.bits("arithmetic"))


def _draw(problem: Problem, rows: int, bits: Seeded) -> Case:
    sizes, outliers = bits.floats((rows, 1), problem.dtype, (-1, 0)) * size_of_x(problem), torch.zeros(rows, 1)
    outliers[_OUTLIERS] = 1
    x = products.one_hot(problem, sizes, bits, outliers)
    ids = any_routing(problem, rows, bits, "spread")
    shares = bits.floats(ids.shape, torch.float32, (-2, -1)).abs()
    shares[_ALONE, 1:], shares[_OUTLIERS, 1:], shares[_SUBNORMAL] = 0, 0, 0
    shares[_SUBNORMAL, 0] = torch.finfo(problem.dtype).tiny
    # A kernel that quantizes x need not keep these mantissas, so nothing is demanded of it here.
    factors = products.factors_of(problem, x, ids, shares)
    demand = None if problem.quantizing else products.case(problem, x, ids, factors, torch.arange(rows)).answer
    return Case((x, ids, shares), _Measured(problem, factors, demand), may_refuse=demand is None)


@dataclass(frozen=True)
class _Measured(Answer):
    problem: Problem
    factors: Factors
    demand: Answer | None

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        if self.demand and (objections := self.demand.objections(actual, case, rig)):
            return objections
        (x, ids, _), (y, *_) = case.inputs, specified(actual, case, rig).values()
        if y.shape != x.shape:
            return []
        y, findings = y.cpu().double(), rig.findings
        if steps := self._steps_that_fit(self.factors[_ALONE], y[_ALONE], findings):
            self._observe_the_sum(self.factors[_SUMMED], y[_SUMMED], ids[_SUMMED], steps[0], findings)
        self._observe_subnormals(self.factors[_SUBNORMAL], y[_SUBNORMAL], findings)
        if self.problem.format and has_room_for_an_outlier(self.problem):
            self._observe_quantizing(self.factors[_OUTLIERS], y[_OUTLIERS], findings)
        return []

    def _rounded(self, values: Tensor, nudge: float) -> Tensor:
        return (values * nudge).to(self.problem.dtype).double()

    def _fits(self, y: Tensor, expected_with: Callable[[float], Tensor]) -> bool:
        """Outputs that depend on a tie do not count, since a scale's error in float32 may break it either way."""
        below, above = (self._rounded(expected_with(nudge), nudge) for nudge in _NUDGES)
        return bool((y != below)[below == above].double().mean() <= _MOST_MISSES)

    def _terms(self, factors: Factors, rounded: Collection[str], nudge: float) -> Tensor:
        def step(name: str, values: Tensor) -> Tensor:
            return self._rounded(values, nudge) if name in rounded else values

        gate, up, down = (step("dequantized weights", one) for one in (factors.gate, factors.up, factors.down))
        gate, up = step("gate and up", factors.x * gate), step("gate and up", factors.x * up)
        activation = step("activation", step("SiLU", gate * step("sigmoid", gate.sigmoid())) * up)
        return step("expert's output", activation * down) * step("routing weight", factors.share)

    def _steps_that_fit(self, factors: Factors, y: Tensor, findings: Findings) -> list[tuple[str, ...]]:
        is_inexact = self.problem.format and FORMATS[self.problem.format].has_inexact_scales
        steps = _STEPS if is_inexact else _STEPS[1:]
        ways = {", ".join(way) or "nothing": way for size in range(len(steps) + 1) for way in combinations(steps, size)}
        first_slot = factors[:, :1]
        candidates = [name for name in findings.conventions.get(_ROUNDS, ways) if name in ways]
        fitting = [name for name in candidates if self._fits(y[:, None], partial(self._terms, first_slot, ways[name]))]
        findings.observed(_ROUNDS, fitting, _UNKNOWN)
        return [ways[name] for name in fitting]

    def _observe_the_sum(
        self, factors: Factors, y: Tensor, ids: Tensor, steps: Collection[str], findings: Findings
    ) -> None:
        @cache
        def sums(nudge: float) -> dict[str, Tensor]:
            terms = self._terms(factors, steps, nudge)
            rounded = self._rounded(terms, nudge)
            by_expert = rounded.gather(1, ids.argsort(dim=1)[..., None].expand_as(terms))
            running = partial(reduce, lambda total, term: self._rounded(total + term, 1))
            return {
                "in float32": terms.sum(dim=1),
                "in float32, each rounded first": rounded.sum(dim=1),
                "in the dtype, slot by slot": running(rounded.unbind(1)),
                "in the dtype, expert by expert": running(by_expert.unbind(1)),
            }

        def total(name: str, nudge: float) -> Tensor:
            return sums(nudge)[name]

        fitting = [name for name in sums(_NUDGES[0]) if self._fits(y, partial(total, name))]
        findings.observed("sum of the slots", fitting, _UNKNOWN)

    def _observe_subnormals(self, factors: Factors, y: Tensor, findings: Findings) -> None:
        size = factors.terms.sum(dim=1).abs() / torch.finfo(self.problem.dtype).tiny
        if len(kept := y[(size > 1 / 8) & (size < 1 / 2)] != 0):
            findings.observed("subnormal results", ["kept" if kept.any() else "flushed"], "kept at some sizes")

    def _observe_quantizing(self, factors: Factors, y: Tensor, findings: Findings) -> None:
        """Beside an outlier, a quantizer loses more than all roundings together. One such case is enough."""
        exact = factors.terms.sum(dim=1)
        allowed = (
            factors.error(self.problem.dtype, is_quantized=True) + exact.abs() * torch.finfo(self.problem.dtype).eps
        )
        findings.observed("activations", ["not quantized"] * bool(((y - exact).abs() <= allowed).all()), "quantized")
