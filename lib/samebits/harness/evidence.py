"""Tells whether a subject's outputs show anything. On outputs that do not, every check would pass unearned."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.elements import as_words
from samebits.core.bits.trees import leaves
from samebits.harness.rig import Rig
from samebits.harness.scenario import Inputs
from samebits.harness.values import Snapshot, SubjectError, cloned, first_difference, one_nan, one_zero

_ROWS = (2, 17, 64)
_DRAWS = 6


def why_outputs_show_nothing(rig: Rig) -> str | None:
    """Returns None as soon as two inputs give different outputs."""
    seen: list[tuple[Snapshot, Snapshot]] = []
    inputs_differ = False
    for rows in rig.scenario.within(_ROWS):
        first = None
        for draw in range(_DRAWS):
            inputs = rig.scenario.draw(rows, f"evidence {draw}").inputs
            if (outputs := _informative_outputs(rig, inputs)) is None:
                break
            seen.append(current := (rig.scenario.named(inputs), outputs))
            first = first or current
            if first_difference(current[0], first[0]):
                inputs_differ = True
                if _holds_values(outputs.values()) and _differ(outputs, first[1]):
                    return None
    tensors = [tensor for _, outputs in seen for tensor in outputs.values()]
    if not seen:
        return "it raises for every input that was tried"
    if not tensors:
        return "it returns no tensor and changes no argument"
    if not any(tensor.numel() for tensor in tensors):
        return "every output is empty"
    if not _holds_values(tensors):
        return "every output is NaN or infinite"
    # Where `inputs` ignores its generator, only the variety within the tensors can tell.
    if inputs_differ or (any(map(_is_varied, seen[-1][0].values())) and not _varies(seen)):
        return "it gives the same output for every input"
    return None


def _informative_outputs(rig: Rig, inputs: Inputs) -> Snapshot | None:
    """Returns the outputs less any text and any written argument that did not change, or None if the subject raises."""
    placed = rig.put(inputs)
    try:
        returned = rig.invoke(placed)
    except SubjectError:
        rig.wait()
        return None
    given, text = (
        rig.scenario.named(inputs, True),
        {path for path, leaf in leaves(returned, "output") if isinstance(leaf, str | bytes)},
    )
    outputs = cloned(rig.outputs_of(returned, placed))
    unchanged = {path for path, tensor in given.items() if not find_difference(outputs[path], tensor)}
    return {path: tensor for path, tensor in outputs.items() if path not in text | unchanged}


def _holds_values(tensors: Iterable[torch.Tensor]) -> bool:
    return any(bool((tensor.float() if tensor.is_floating_point() else tensor).isfinite().any()) for tensor in tensors)


def _differ(left: Snapshot, right: Snapshot) -> bool:
    """Zeros of another length, as for another ragged batch, are no difference."""
    if left.keys() == right.keys() and any(left[path].shape != right[path].shape for path in left):
        return _varies([({}, left), ({}, right)])
    return bool(first_difference(left, right, one_nan, one_zero))


def _is_varied(tensor: torch.Tensor) -> bool:
    words = as_words(one_zero(one_nan(tensor))).flatten()
    return bool((words != words[:1]).any())


def _varies(seen: list[tuple[Snapshot, Snapshot]]) -> bool:
    paths = {path for _, outputs in seen for path in outputs}
    return any(
        _is_varied(torch.cat([outputs[path].flatten() for _, outputs in seen if path in outputs])) for path in paths
    )
