"""The checks on what one call does to another, and to its caller's tensors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.trees import map_tensors, named_tensors, tensors_in, with_tensors
from samebits.harness.fences import span
from samebits.harness.rig import FEW_ROWS, Probes, Rig
from samebits.harness.scenario import Inputs
from samebits.harness.values import Fault, is_arithmetic, snapshot

# The rows of the call under test, and of the call that comes between: equal, in one tile, and far apart.
_PAIRS = ((1, 1), (1, 2), (3, 3), (3, 4), (5, 8), (8, 5), (16, 1), (17, 32), (33, 64), (64, 64), (2, 129), (129, 513))
_FIRST_CALLS = ((3, 3), (3, 17), (17, 3))
_LATER_CALLS = 40  # more than any ring of output buffers is likely to hold


def history_independent(rig: Rig) -> Probes:
    scenario = rig.scenario

    def drawn(rows: int, label: str = "") -> Inputs:
        return scenario.draw(min(rows, scenario.max_rows), label).inputs

    def between(rows: int, other_rows: int) -> None:
        before = rig.run(drawn(rows))
        for inputs, _ in rig.variants(min(other_rows, scenario.max_rows), "other"):
            rig.run(inputs)
            rig.require_same(rig.run(drawn(rows)), before, f"its answer changed after a call with {other_rows} rows")

    def reused(rows: int) -> None:
        old, new = drawn(rows), drawn(rows, "other")
        # Halving also changes the inputs that are the same in every draw, such as a weight.
        halved = map_tensors(lambda tensor: tensor / 2 if is_arithmetic(tensor) else tensor, new)
        for values in [new, halved] if rig.subject.contract is None and rig.accepts(halved) else [new]:
            elsewhere, buffers = rig.put(values), rig.put(old)
            expected = snapshot(rig.call(elsewhere))
            rig.call(buffers)
            actual = snapshot(rig.call(overwrite(buffers, elsewhere)))
            rig.require_same(actual, expected, "it missed new values written into its old input")

    @cache
    def builds_alike() -> bool:
        alike = not rig.difference(rig.run(drawn(3), rig.build()), rig.run(drawn(3), rig.build()))
        rig.notes["builds differ, so none were compared"] += not alike
        return alike

    def first_call(inputs: Inputs, earlier: Inputs | None, what: str) -> None:
        if earlier is not None and builds_alike() and rig.accepts(earlier, used := rig.build()):
            actual = rig.run(inputs, used)
            rig.require_same(actual, rig.run(inputs, rig.build()), f"after {what}, it differs from a fresh build")

    def after_a_first_call(rows: int, other_rows: int) -> None:
        first_call(drawn(rows), drawn(other_rows, "other"), f"a first call with {other_rows} rows")

    def beside_a_sibling() -> None:
        ours = scenario.draw(min(3, scenario.max_rows))
        before = rig.run(ours.inputs)
        for sibling in scenario.siblings():
            case = sibling.draw(min(3, scenario.max_rows), "other")
            actual = rig.run(case.inputs, sibling.build(rig.device, rig.place))
            if case.expected is not None and not rig.difference(before, named_tensors(ours.expected)):
                rig.require_right(actual, case, "a second instance of the same shapes gives a wrong answer")
        rig.require_same(rig.run(drawn(3)), before, "its answer changed after a second instance was built and called")

    for rows, other in [*_PAIRS, *[(2, scenario.max_rows)] * rig.is_first]:
        yield f"rows={rows}-after-{other}", partial(between, rows, other)
    for rows in scenario.within((1, 3, 16, 64)):
        yield f"rows={rows}-reused-buffer", partial(reused, rows)
    for rows, other in _FIRST_CALLS:
        yield f"rows={rows}-first-call-{other}", partial(after_a_first_call, rows, other)
    if scenario.takes_any_floats:
        yield "near-twin", lambda: first_call(drawn(3), _near_twin(drawn(3)), "a call with nearly the same input")
    yield "second-instance", beside_a_sibling


def overwrite(buffers: Inputs, new: Inputs) -> Inputs:
    """`new`, held in the old tensors where they fit. Like a kernel's, these writes leave version counters alone."""
    kept = []
    for buffer, values in zip(tensors_in(buffers), tensors_in(new), strict=True):
        fits = (buffer.shape, buffer.stride(), buffer.dtype) == (values.shape, values.stride(), values.dtype)
        if fits:
            span(buffer.data).copy_(span(values))
        kept.append(buffer if fits else values)
    return with_tensors(new, kept)


def _near_twin(inputs: Inputs) -> Inputs | None:
    """Two inner values exchanged, which a cache keyed on a sum or a sample does not notice."""

    def exchanged(tensor: torch.Tensor) -> torch.Tensor:
        if not is_arithmetic(tensor) or tensor.numel() < 6:
            return tensor
        twin = tensor.clone()
        inner = twin.as_strided((twin.numel(),), (1,))[twin.numel() // 2 : -1]
        places = torch.stack([inner.argmin(), inner.argmax()])
        inner[places] = inner[places.flip(0)]
        return twin

    return map_tensors(exchanged, inputs) if any(map(is_arithmetic, tensors_in(inputs))) else None


def _with_zeros(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros are what in-place guards, such as a clamp before a division, act on."""
    if not is_arithmetic(tensor):
        return tensor
    return tensor.masked_fill(torch.arange(tensor.numel()).view(tensor.shape) % 4 == 0, 0)


def inputs_unchanged(rig: Rig) -> Probes:
    built_from: list[tuple[torch.Tensor, torch.Tensor]] = []

    def place_and_remember(tensor: torch.Tensor) -> torch.Tensor:
        built_from.append((rig.place(tensor), tensor))
        return built_from[-1][0]

    build = cache(lambda: rig.scenario.build(rig.device, place_and_remember))

    def watched(inputs: Inputs, placed: Inputs) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        for number, (after, before) in enumerate(zip(tensors_in(placed), tensors_in(inputs), strict=True)):
            yield rig.scenario.name_of_input(number), after, before
        for number, (after, before) in enumerate(built_from):
            yield f"tensor {number} of those that it was built from", after, before

    def probe(rows: int) -> None:
        variants = [inputs for inputs, _ in rig.variants(rows)]
        if rig.scenario.takes_any_floats and rig.accepts(with_zeros := map_tensors(_with_zeros, variants[0])):
            variants.append(with_zeros)
        for inputs in variants:
            placed = rig.put(inputs)
            rig.call(placed, build())
            for what, after, before in watched(inputs, placed):
                if difference := find_difference(after, before):
                    raise Fault(f"it changed {what}", difference)

    for rows in rig.scenario.within(FEW_ROWS):
        yield f"rows={rows}", partial(probe, rows)


def outputs_survive(rig: Rig) -> Probes:
    def probe(rows: int, later_rows: list[int]) -> None:
        placed = rig.put(rig.scenario.draw(rows).inputs)
        output = rig.call(placed)
        original = snapshot(output)
        for number, count in enumerate(later_rows, start=1):
            rig.run(rig.scenario.draw(count, f"later {number}").inputs)
            rig.require_same(
                named_tensors(output), original, f"an output changed {number} call(s) after it was returned"
            )

    for rows in rig.scenario.within(FEW_ROWS):
        repeats = _LATER_CALLS if rig.is_first and rows <= 3 else 3
        yield f"rows={rows}", partial(probe, rows, [*[rows] * repeats, *rig.scenario.within((1, rows + 1))])
