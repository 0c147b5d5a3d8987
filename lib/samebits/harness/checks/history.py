"""The checks on what one call does to another, and to its caller's tensors."""

from __future__ import annotations

from functools import cache, partial

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.trees import tensors_in, with_tensors
from samebits.harness import made_up
from samebits.harness.fences import span
from samebits.harness.rig import FEW_ROWS, Rig, Trials
from samebits.harness.scenario import Case, Inputs
from samebits.harness.values import Fault, cloned

BUILDS_DIFFER = "builds differ, so none were compared"
# The rows of the call under test, and of the call that comes between: equal, in one tile, and far apart.
_PAIRS = ((1, 1), (1, 2), (3, 3), (3, 4), (5, 8), (8, 5), (16, 1), (17, 32), (33, 64), (64, 64), (2, 129), (129, 513))
_FIRST_CALLS = ((3, 3), (3, 17), (17, 3))
_LATER_CALLS = 40  # more than any ring of output buffers is likely to hold


def history_independent(rig: Rig) -> Trials:
    scenario = rig.scenario

    def drawn(rows: int, label: str = "") -> Case:
        return scenario.draw(min(rows, scenario.max_rows), label)

    def between(rows: int, other_rows: int) -> None:
        before = rig.run(inputs := (case := drawn(rows)).inputs)
        for other, _ in rig.variants(min(other_rows, scenario.max_rows), "other"):
            rig.run(other.inputs)
            rig.require_same(rig.run(inputs), before, f"its answer changed after a call with {other_rows} rows")
        rig.require_contracts_answer(before, case)

    def reused(rows: int) -> None:
        old, new = drawn(rows).inputs, drawn(rows, "other").inputs
        for values in [new, *rig.accepted(made_up.halved(scenario, new))]:
            elsewhere, buffers = rig.put(values), rig.put(old)
            expected = cloned(rig.call(elsewhere))
            rig.call(buffers)
            actual = cloned(rig.call(overwrite(buffers, rig.put(values))))
            rig.require_same(actual, expected, "it missed new values written into its old input")

    @cache
    def builds_alike() -> bool:
        first, second = (rig.run(drawn(3).inputs, rig.build()) for _ in range(2))
        alike = not rig.difference(first, second)
        rig.findings.counts[BUILDS_DIFFER] += not alike
        return alike

    def first_call(inputs: Inputs, earlier: Inputs | None, what: str) -> None:
        if earlier is not None and builds_alike() and rig.accepted(earlier, used := rig.build()):
            actual = rig.run(inputs, used)
            rig.require_same(actual, rig.run(inputs, rig.build()), f"after {what}, it differs from a fresh build")

    def after_a_first_call(rows: int, other_rows: int) -> None:
        first_call(drawn(rows).inputs, drawn(other_rows, "other").inputs, f"a first call with {other_rows} rows")

    def after_a_near_twin() -> None:
        inputs = drawn(3).inputs
        first_call(inputs, made_up.near_twin(scenario, inputs), "a call with nearly the same input")

    def beside_a_sibling() -> None:
        before = rig.run_case(ours := drawn(3))
        for sibling in scenario.siblings():
            case = sibling.draw(min(3, scenario.max_rows), "other")
            actual = rig.run(case.inputs, sibling.build(rig.device, rig.place))
            # A user's reference may hold the weights of the first instance.
            if rig.subject.contract and ours.answer and not ours.answer.objections(before, ours, rig):
                rig.require_right(actual, case, "a second instance of the same shapes gives a wrong answer")
        complaint = "its answer changed after a second instance was built and called"
        rig.require_same(rig.run(ours.inputs), before, complaint)

    for rows, other in [*_PAIRS, *[(2, scenario.max_rows)] * rig.is_first]:
        yield f"rows={rows}-after-{other}", partial(between, rows, other)
    for rows in scenario.within((1, 3, 16, 64)):
        yield f"rows={rows}-reused-buffer", partial(reused, rows)
    for rows, other in _FIRST_CALLS:
        yield f"rows={rows}-first-call-{other}", partial(after_a_first_call, rows, other)
    yield "near-twin", after_a_near_twin
    yield "second-instance", beside_a_sibling


def overwrite(buffers: Inputs, new: Inputs) -> Inputs:
    """Returns `new`, held in the old tensors where they fit. Like a kernel's, these writes leave `_version` alone."""
    if len(tensors_in(buffers)) != len(tensors_in(new)):
        return new
    kept = []
    for buffer, values in zip(tensors_in(buffers), tensors_in(new), strict=True):
        fits = (buffer.shape, buffer.stride(), buffer.dtype) == (values.shape, values.stride(), values.dtype)
        if fits:
            span(buffer.data).copy_(span(values))
        kept.append(buffer if fits else values)
    return with_tensors(new, kept)


def inputs_unchanged(rig: Rig) -> Trials:
    scenario, weights = rig.scenario, list[tuple[torch.Tensor, torch.Tensor]]()

    def place_and_remember(tensor: torch.Tensor) -> torch.Tensor:
        weights.append((rig.place(tensor), tensor))
        return weights[-1][0]

    build = cache(lambda: scenario.build(rig.device, place_and_remember))

    def trial(rows: int) -> None:
        variants = [case.inputs for case, _ in rig.variants(rows)]
        for inputs in [*variants, *rig.accepted(made_up.with_zeros(scenario, variants[0]))]:
            placed, written = rig.put(inputs), scenario.named(inputs, only_written=True)
            # Taken before the call, which may also replace a tensor in a dict or a dataclass.
            given = scenario.named(placed)
            rig.call(placed, build())
            for name, before in scenario.named(inputs).items():
                if name not in written and (difference := find_difference(given[name], before)):
                    raise Fault(
                        f"it changed {name}", difference, "if that is meant, give its position in mutates=(...)"
                    )
            for number, (after, before) in enumerate(weights):
                if difference := find_difference(after, before):
                    raise Fault(f"it changed tensor {number} of those that it was built from", difference)

    for rows in scenario.within(FEW_ROWS):
        yield f"rows={rows}", partial(trial, rows)


def outputs_survive(rig: Rig) -> Trials:
    def trial(rows: int, later_rows: list[int]) -> None:
        case = rig.scenario.draw(rows)
        outputs = rig.call(rig.put(case.inputs))
        original = cloned(outputs)
        for number, count in enumerate(later_rows, start=1):
            rig.run(rig.scenario.draw(count, f"later {number}").inputs)
            rig.require_same(outputs, original, f"an output changed {number} call(s) after it was returned")
        rig.require_contracts_answer(original, case)

    for rows in rig.scenario.within(FEW_ROWS):
        repeats = _LATER_CALLS if rig.is_first and rows <= 3 else 3
        yield f"rows={rows}", partial(trial, rows, [*[rows] * repeats, *rig.scenario.within((1, rows + 1))])
