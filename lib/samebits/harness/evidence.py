"""Tells whether a subject's outputs show anything. On outputs that do not, every check would pass unearned."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from samebits.core.bits.elements import as_words
from samebits.core.bits.trees import leaves
from samebits.harness.answers.base import without_echoes
from samebits.harness.known_failures import entries_of
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case, Inputs
from samebits.harness.values import Snapshot, SubjectError, cloned, first_difference, one_nan, one_zero

_ROWS = (2, 17, 64)
_DRAWS = 6


def why_outputs_show_nothing(rig: Rig) -> str | None:
    """Returns None if every size gives values, and some two inputs give different ones."""
    seen: list[tuple[Snapshot, Snapshot]] = []
    inputs_differ = outputs_differ = False
    # The larger sizes are left alone once there is evidence, if one of them may end the process.
    may_crash = any(known.crash for known in entries_of(rig.subject.known_failures).values())
    for rows in rig.scenario.within(_ROWS):
        draws: list[tuple[Snapshot, Snapshot]] = []
        while len(draws) < _DRAWS and not (outputs_differ and (may_crash or (draws and not _why_void(draws)))):
            inputs = rig.scenario.draw(rows, f"evidence {len(draws)}").inputs
            if (outputs := _informative_outputs(rig, inputs)) is None:
                break
            draws.append((rig.scenario.named(inputs), outputs))
            if first_difference(draws[-1][0], draws[0][0]):
                inputs_differ, outputs_differ = True, outputs_differ or _differ(outputs, draws[0][1])
        seen += draws
        if draws and rows > 2 and (reason := _why_void(draws)):
            return f"at {rows} rows, {reason}"
    if not seen:
        return "it raises for every input that was tried"
    # Where `inputs` ignores its generator, only the variety within the tensors can tell.
    is_constant = (
        not outputs_differ if inputs_differ else any(map(_is_varied, seen[-1][0].values())) and not _varies(seen)
    )
    return _why_void(seen) or ("it gives the same output for every input" if is_constant else None)


def _why_void(draws: list[tuple[Snapshot, Snapshot]]) -> str | None:
    tensors = [tensor for _, outputs in draws for tensor in outputs.values()]
    if not tensors:
        return "it returns no tensor and changes no argument"
    if not any(tensor.numel() for tensor in tensors):
        return "every output is empty"
    for path in draws[0][1]:
        own = [outputs[path] for _, outputs in draws if path in outputs and outputs[path].numel()]
        if own and all(tensor.is_floating_point() and tensor.float().isnan().all() for tensor in own):
            return f"{path} is all NaN"
    return None if _holds_values(tensors) else "every output is NaN or infinite"


def _informative_outputs(rig: Rig, inputs: Inputs) -> Snapshot | None:
    """Returns the outputs less any text, or None if the subject raises. Written arguments give what changed."""
    placed = rig.put(inputs)
    before = cloned(rig.scenario.named(placed, only_written=True))
    try:
        returned = rig.invoke(placed)
    except SubjectError:
        rig.wait()
        return None
    text = {path for path, leaf in leaves(returned, "output") if isinstance(leaf, str | bytes)}
    outputs = without_echoes(cloned(rig.outputs_of(returned, placed)), {}, Case(inputs), rig)
    for path, first in before.items():
        if (written := outputs.pop(path)).shape != first.shape or written.is_complex():
            outputs[path] = written
        elif len(changed := as_words(written)[as_words(written) != as_words(first)]):
            # A mask writes only -inf, and what it shows is where.
            is_a_mask = written.is_floating_point() and changed.view(written.dtype).float().isneginf().all()
            outputs[path] = written if is_a_mask else changed.view(written.dtype)
    return {path: tensor for path, tensor in outputs.items() if path not in text}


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
