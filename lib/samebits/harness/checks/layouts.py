"""The checks on inputs that are views into something larger."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.trees import tensors_in, with_tensors
from samebits.harness import made_up
from samebits.harness.rig import Rig, Trials
from samebits.harness.scenario import Case
from samebits.harness.values import Fault, Snapshot, SubjectError, cloned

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
    """Returns what to put in the gaps. Integers may be indices, so theirs are values that the input holds too."""
    if tensor.is_floating_point() or tensor.is_complex():
        fills = [torch.full((tensor.element_size(),), fill, dtype=torch.uint8) for fill in (0x00, 0xFF, 0x7B)]
        return [fill.view(tensor.dtype) for fill in fills]
    values = tensor.flatten().long()
    return [value.to(tensor.dtype).view(1) for value in (values.min(), values.max())]


def _run_sliced(rig: Rig, case: Case, number: int, layout: Layout, filler: torch.Tensor) -> Snapshot:
    """Calls the subject with input tensor `number` as a view, and demands that the gaps stay as they were."""
    name, tensor = list(rig.scenario.named(case.inputs).items())[number]
    shape = list(tensor.shape)
    strides, offset = layout(shape, max(1, _ALIGNMENT // tensor.element_size()))
    reach = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    whole = filler.repeat(offset + reach + 256)
    whole.as_strided(shape, strides, offset).copy_(tensor)
    backing, placed = rig.place(whole), rig.put(case.inputs)
    tensors = tensors_in(placed)
    tensors[number] = backing.as_strided(shape, strides, offset)
    actual = cloned(rig.call(with_tensors(placed, tensors)))
    backing.as_strided(shape, strides, offset).copy_(tensor)  # only the gaps are in question here
    if difference := find_difference(backing, whole):
        raise Fault(f"it wrote into the gaps of {name}", replace(difference, name="its storage"))
    return actual


def _each_layout(rig: Rig, trial: Callable[[Case, int, str, Layout], None]) -> Trials:
    for rows in rig.scenario.within(_ROWS):
        case = rig.scenario.draw(rows)
        for number, (name, tensor) in enumerate(rig.scenario.named(case.inputs).items()):
            for kind, layout in _layouts(tensor, rig.device) if tensor.numel() else ():
                yield f"rows={rows}-input{number}-{kind}", partial(trial, case, number, name, layout)


def sliced_inputs(rig: Rig) -> Trials:
    def trial(case: Case, number: int, name: str, layout: Layout) -> None:
        plain = rig.run(case.inputs)  # refusing everything is not refusing views
        fillers = _fillers(tensors_in(case.inputs)[number])
        results = [rig.answer_or_refusal(partial(_run_sliced, rig, case, number, layout, fill)) for fill in fillers]
        answers = [result for result in results if not isinstance(result, SubjectError)]
        refusals = [result.__cause__ or result for result in results if isinstance(result, SubjectError)]
        if not answers:
            return rig.findings.refused(refusals[0])
        complaint = f"its answer depends on the bytes between or around the elements of {name}"
        if refusals:
            raise Fault(f"{complaint}: with some it raises {refusals[0]!r}")
        for answer in answers[1:]:
            rig.require_same(answer, answers[0], complaint)
        rig.require_contracts_answer(plain, case)
        if case.answer is None or not rig.difference(answers[0], plain) or case.answer.objections(plain, case, rig):
            return None  # what is wrong on a contiguous copy too is another check's business
        if objections := case.answer.objections_on_a_view(answers[0], case, rig):
            raise Fault(f"the answer is wrong when {name} is a view", *objections)

    return _each_layout(rig, trial)


def layout_invariant(rig: Rig) -> Trials:
    def trial(case: Case, number: int, name: str, layout: Layout) -> None:
        for variant in (case, *map(Case, rig.accepted(made_up.with_spikes(rig.scenario, case.inputs)))):
            actual = _run_sliced(rig, variant, number, layout, _fillers(tensors_in(variant.inputs)[number])[1])
            complaint = f"it gives other bytes when {name} is a view"
            rig.require_same(actual, rig.run_case(variant), complaint, variant is not case)

    return _each_layout(rig, trial)
