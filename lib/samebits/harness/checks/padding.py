"""Part of the graph claim: what lies in the padded rows of a captured size must not reach the live ones."""

from __future__ import annotations

from collections.abc import Callable

import torch

from samebits.harness.batch_layout import BatchLayout, leaves_of
from samebits.harness.rig import Rig
from samebits.harness.scenario import Inputs
from samebits.harness.values import Fault, Snapshot


def require_inert_padding(
    rig: Rig, layout: BatchLayout, batches: list[Inputs], replay: Callable[[Inputs], Snapshot], live: int
) -> None:
    """`batches` have one shape. The first gives the live rows, and each in turn what lies after them."""
    index, live = rig.subject.padding_index, min(live, layout.rows_in(batches[0]) - 1)
    if live < 1:
        return

    def of_live_rows(outputs: Snapshot) -> Snapshot:
        kept = layout.of_outputs(outputs, batches[0], torch.arange(live))
        return {path: tensor for path, tensor in kept.items() if index is not None or path in layout.outputs}

    plain, *others = (of_live_rows(replay(_padded(rig, layout, batches[0], source, live))) for source in batches)
    poisoned = _padded(rig, layout, batches[0], batches[1], live, with_nan=True)
    actual = replay(poisoned)
    if index is None and (not plain or any(rig.difference(other, plain) for other in others)):
        rig.findings.counts["rows interact, so padding is live"] += 1
    else:
        for outputs in (of_live_rows(actual), *others):
            rig.require_same(outputs, plain, f"what lies in the padding after {live} live row(s) reaches the answer")
    if eager := rig.run_unless_refused(poisoned):
        # Tokens past the last request belong to nobody, so a kernel may leave their outputs unwritten.
        if layout.offsets and index is not None:
            actual, eager = of_live_rows(actual), of_live_rows(eager)
        if difference := rig.difference(actual, eager, made_up=True):
            raise Fault("with NaN in the padding, the graph replay differs from the eager call", difference)


def _padded(rig: Rig, layout: BatchLayout, batch: Inputs, source: Inputs, live: int, with_nan: bool = False) -> Inputs:
    """Returns the batch with its rows from `live` on taken from `source`, or filled as an engine fills them."""
    inputs, index, rows = rig.put(batch), rig.subject.padding_index, layout.rows_in(batch)
    ours, theirs = leaves_of(inputs), leaves_of(source)
    for number, axis in layout.inputs.items():
        tensor, other = ours[number], theirs[number]
        if tensor.is_floating_point():
            other = torch.full(other.shape, torch.nan, device=other.device).to(other.dtype) if with_nan else other
        elif index is not None and tensor.dtype is not torch.bool:
            other = torch.full_like(other, index)
        elif layout.offsets or layout.has_cache:
            continue  # another batch's lengths and slots would not fit this one's
        padding = (*[slice(None)] * axis.axis, slice(int(axis.starts(batch, rows)[live]), None))
        tensor[padding] = other[padding]
    for number in layout.offsets if index is not None else ():
        ours[number][live:] = ours[number][live].clone()  # padded requests have no tokens
    return inputs
