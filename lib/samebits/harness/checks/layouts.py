"""The checks on inputs that are views into something larger."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.trees import named_tensors, tensors_in, with_tensors
from samebits.harness.rig import Probes, Rig
from samebits.harness.scenario import Case
from samebits.harness.values import Fault, Snapshot, snapshot

_ROWS = (1, 3, 17, 64)
_ALIGNMENT = 16  # GPU kernels may assume this much, and a misaligned load would poison the context

# A layout gives the strides and the storage offset for a shape, from the number of elements in _ALIGNMENT bytes.
Layout = Callable[[list[int], int], tuple[list[int], int]]


def _strides(shape: list[int]) -> list[int]:
    return list(torch.empty(shape, device="meta").stride())


def _layouts(tensor: torch.Tensor, device: torch.device) -> Iterator[tuple[str, Layout]]:
    yield "offset", lambda shape, unit: (_strides(shape), unit)
    if device.type == "cpu":
        yield "odd-offset", lambda shape, unit: (_strides(shape), 1)
    if tensor.dim() > 0:
        yield "every-second-column", lambda shape, unit: ([2 * stride for stride in _strides(shape)], 0)
    if tensor.dim() > 1:
        yield "padded-rows", lambda shape, unit: (_strides([*shape[:-1], shape[-1] + 2 * unit]), unit)
        yield "every-second-row", lambda shape, unit: ([2 * _strides(shape)[0], *_strides(shape)[1:]], 0)
        yield "padded-transposed", lambda shape, unit: (_strides([*shape[:0:-1], shape[0] + unit])[::-1], 0)
        yield "transposed", lambda shape, unit: (_strides(shape[::-1])[::-1], 0)


def _fillers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What to put in the gaps. Integers may be indices, so theirs are values that the input holds too."""
    if tensor.is_floating_point() or tensor.is_complex():
        fills = [torch.full((tensor.element_size(),), fill, dtype=torch.uint8) for fill in (0x00, 0xFF, 0x7B)]
        return [fill.view(tensor.dtype) for fill in fills]
    values = tensor.flatten().long()
    return [value.to(tensor.dtype).view(1) for value in (values.min(), values.max())]


def _run_sliced(rig: Rig, case: Case, number: int, layout: Layout, filler: torch.Tensor) -> Snapshot | Exception:
    tensor = tensors_in(case.inputs)[number]
    shape = list(tensor.shape)
    strides, offset = layout(shape, max(1, _ALIGNMENT // tensor.element_size()))
    reach = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    whole = filler.repeat(offset + reach + 256)
    whole.as_strided(shape, strides, offset).copy_(tensor)
    backing, tensors = rig.place(whole), tensors_in(rig.put(case.inputs))
    tensors[number] = backing.as_strided(shape, strides, offset)
    function = rig.function  # a build that fails is no refusal
    try:
        output = rig.call(with_tensors(case.inputs, tensors), function)
    except Exception as refusal:
        rig.wait()  # nor is a poisoned context
        return refusal
    actual = snapshot(output)
    backing.as_strided(shape, strides, offset).copy_(tensor)  # its own elements are another check's business
    if difference := find_difference(backing, whole):
        raise Fault(
            f"it wrote into the gaps of {rig.scenario.name_of_input(number)}", replace(difference, name="its storage")
        )
    return actual


def _each_layout(rig: Rig, probe: Callable[[Case, int, Layout], None]) -> Probes:
    for rows in rig.scenario.within(_ROWS):
        case = rig.scenario.draw(rows)
        for number, tensor in enumerate(tensors_in(case.inputs)):
            for name, layout in _layouts(tensor, rig.device) if tensor.numel() else ():
                yield f"rows={rows}-input{number}-{name}", partial(probe, case, number, layout)


def sliced_inputs(rig: Rig) -> Probes:
    def probe(case: Case, number: int, layout: Layout) -> None:
        results = [_run_sliced(rig, case, number, layout, fill) for fill in _fillers(tensors_in(case.inputs)[number])]
        answers = [result for result in results if not isinstance(result, Exception)]
        if not answers:
            rig.run(case.inputs)  # refusing everything is not refusing slices
            rig.notes["refused"] += 1
            return
        complaint = (
            f"its answer depends on the bytes between or around the elements of {rig.scenario.name_of_input(number)}"
        )
        if len(answers) < len(results):
            raise Fault(f"{complaint}: with some it raises {next(r for r in results if isinstance(r, Exception))!r}")
        for answer in answers[1:]:
            rig.require_same(answer, answers[0], complaint)
        if case.expected is not None and rig.difference(answers[0], named_tensors(case.expected)):
            rig.require_right(rig.run(case.inputs), case, "the answer is wrong, on contiguous inputs too")
            rig.require_right(
                answers[0], case, f"the answer is wrong when {rig.scenario.name_of_input(number)} is a view"
            )

    return _each_layout(rig, probe)


def layout_invariant(rig: Rig) -> Probes:
    def probe(case: Case, number: int, layout: Layout) -> None:
        sharpened = rig.scenario.sharpen(case.inputs)
        made_up = [Case(sharpened)] if sharpened is not None and rig.accepts(sharpened) else []
        for variant in (case, *made_up):
            actual = _run_sliced(rig, variant, number, layout, _fillers(tensors_in(variant.inputs)[number])[1])
            if isinstance(actual, Exception):
                raise actual
            complaint = f"it gives other bytes when {rig.scenario.name_of_input(number)} is a view"
            rig.require_same(actual, rig.run(variant.inputs), complaint, variant is not case)

    return _each_layout(rig, probe)
