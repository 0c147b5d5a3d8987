"""The claim that a captured CUDA graph replays what the subject computes eagerly."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from samebits.core.bits.trees import leaves, tensors_in
from samebits.harness.checks.history import overwrite
from samebits.harness.fences import soil_free_card_memory
from samebits.harness.graphs.capture import StalledCopies, stall
from samebits.harness.rig import Probes, Rig
from samebits.harness.rows import Rows, find_rows
from samebits.harness.scenario import Function, Inputs
from samebits.harness.values import CannotTest, Fault, Snapshot, snapshot

_LABELS = ("first", "second", "third")


class _Bucket:
    """One captured size, with inputs whose eager answers are known and differ."""

    def __init__(self, rig: Rig, function: Function, rows: int) -> None:
        self._rig, self._function, self.rows = rig, function, rows
        self.inputs = [rig.put(rig.scenario.draw(rows, label).inputs) for label in _LABELS]
        if len({tuple(tensor.shape for tensor in tensors_in(inputs)) for inputs in self.inputs}) > 1:
            raise CannotTest(
                "a graph has fixed shapes, and inputs(rows, generator) gives different ones for equal rows"
            )
        # All eager calls come before the capture: a later one could refresh what the graph leaves stale.
        self.answers = [rig.run(inputs, function) for inputs in self.inputs]
        self.tells_stale = any(rig.difference(answer, self.answers[0]) for answer in self.answers)

    def capture(self, pool: Any = None) -> None:
        self._buffers = self._rig.put(self.inputs[0])
        # The copy is work downstream of any break, and only it is compared.
        self._step = self._rig.subject.capture(lambda: snapshot(self._function(*self._buffers)), pool)
        self._rig.notes["eager breaks"] = max(self._rig.notes["eager breaks"], self._step.breaks)

    def replay(self, inputs: Inputs) -> Snapshot:
        overwrite(self._buffers, inputs)
        return {path: tensor.clone() for path, tensor in self._step.replay().items()}

    def require_follows(self, order: Sequence[int], when: str) -> None:
        for number in order:
            actual = self.replay(self.inputs[number])
            self._rig.wait()
            self.require_answer(actual, number, f"replay of {self.rows} rows {when}")

    def require_answer(self, actual: Snapshot, number: int, what: str) -> None:
        if not (difference := self._rig.difference(actual, self.answers[number])):
            return
        lines = [f"{what} differs from the eager call on the {_LABELS[number]} input", difference]
        for label, answer in zip(_LABELS, self.answers, strict=True):
            if not self._rig.difference(actual, answer):
                lines.append(f"it is stale: that is the answer to the {label} input")
        if _plain_arguments(self.inputs[number]) != _plain_arguments(self.inputs[0]):
            lines.append("a Python argument differs from the one at capture, which a graph freezes: pass a tensor")
        raise Fault(*lines)


def _plain_arguments(inputs: Inputs) -> list[str]:
    return [repr(leaf) for _, leaf in leaves(inputs) if not isinstance(leaf, torch.Tensor)]


def replays_like_eager(rig: Rig) -> Probes:
    scenario = rig.scenario

    def captured(rows: int) -> _Bucket:
        bucket = _Bucket(rig, rig.function, rows)
        bucket.capture()
        return bucket

    def changed_inputs(rows: int) -> None:
        bucket = captured(rows)
        if rows > 8 and not bucket.tells_stale:
            raise CannotTest("three different inputs have one answer, so a stale replay would look right")
        bucket.require_follows((1, 2, 0), "with changed inputs")
        rig.run(scenario.draw(min(4 * rows + 1, scenario.max_rows)).inputs)
        soil_free_card_memory(0xFF, rig.device)
        bucket.require_follows((1, 0), "after a larger eager call")

    def one_pool(sizes: Sequence[int]) -> None:
        function, pool, buckets = rig.build(), torch.cuda.graph_pool_handle(), []
        for rows in sizes:
            buckets.append(_Bucket(rig, function, rows))
            buckets[-1].capture(pool)
        for number in (1, 2, 0):
            for bucket in (*buckets, buckets[0]):
                bucket.require_follows([number], f"in a pool shared by {list(sizes)} rows")

    def stalled(rows: int) -> None:
        bucket = captured(rows)
        calls = {"an eager call": lambda inputs: snapshot(rig.function(*rig.put(inputs))), "replay": bucket.replay}
        for what, call in calls.items():
            stall()
            with StalledCopies():
                outputs = [call(inputs) for inputs in bucket.inputs]
            rig.wait()
            for number, output in enumerate(outputs):
                bucket.require_answer(output, number, f"{what} on a stalled stream")

    def padded(rows: int, live: int) -> None:
        try:
            layout = find_rows(rig)
        except CannotTest:
            rig.notes["no rows to pad"] += 1
            return
        _require_inert_padding(rig, layout, captured(rows), live)

    for rows in scenario.within((1, 16, 129)):
        yield f"rows={rows}", partial(changed_inputs, rows)
    sizes = scenario.within((1, 8, 64))
    yield "buckets-rising", partial(one_pool, sizes)
    yield "buckets-falling", partial(one_pool, sizes[::-1])
    rows = min(8, scenario.max_rows)
    for live in sorted({1, rows - 1}):
        yield f"rows={rows}-live={live}", partial(padded, rows, live)
    yield "stalled-stream", partial(stalled, rows)


def _require_inert_padding(rig: Rig, layout: Rows, bucket: _Bucket, live: int) -> None:
    index = rig.subject.padding_index

    def replay_with_padding(source: Inputs, poisoned: bool) -> tuple[Inputs, Snapshot]:
        inputs = rig.put(bucket.inputs[0])
        for tensor, other, axis in zip(tensors_in(inputs), tensors_in(source), layout.inputs, strict=True):
            if axis:
                where = (*[slice(None)] * axis.axis, slice(live * axis.per_row, None))
                if tensor.is_floating_point() and poisoned:
                    other = torch.full(other.shape, torch.nan, device=other.device).to(other.dtype)
                elif index is not None and not tensor.is_floating_point() and tensor.dtype is not torch.bool:
                    other = torch.full_like(other, index)
                tensor[where] = other[where]
        return inputs, bucket.replay(inputs)

    def of_live_rows(outputs: Snapshot) -> Snapshot:
        kept = layout.of_outputs(outputs, torch.arange(live))
        return {path: tensor for path, tensor in kept.items() if index is not None or layout.outputs[path]}

    plain, *others = (of_live_rows(replay_with_padding(source, False)[1]) for source in bucket.inputs)
    inputs, actual = replay_with_padding(bucket.inputs[1], True)
    if index is None and (not plain or any(rig.difference(other, plain) for other in others)):
        rig.notes["rows interact, so padding is live"] += 1
    else:
        for outputs in (of_live_rows(actual), *others):
            rig.require_same(outputs, plain, f"what lies in the padding after {live} live row(s) reaches the answer")
    if rig.accepts(inputs) and (difference := rig.difference(actual, rig.run(inputs), made_up=True)):
        raise Fault("with NaN in the padding, replay differs from the eager call", difference)
