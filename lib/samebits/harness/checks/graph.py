"""The claim that a captured CUDA graph replays what the subject computes eagerly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from samebits.core.bits.seeded import Seeded
from samebits.core.bits.trees import tensors_in
from samebits.harness.batch_layout import BatchLayout, leaves_of
from samebits.harness.checks.history import overwrite
from samebits.harness.checks.padding import require_inert_padding
from samebits.harness.fences import fill_free_gpu_memory
from samebits.harness.graphs.capture import StalledCopies, stall
from samebits.harness.layout_inference import find_layout
from samebits.harness.rig import Rig, Trials
from samebits.harness.scenario import Case, Function, Inputs
from samebits.harness.values import CannotTest, Fault, Snapshot, cloned, in_the_subject

_LABELS = ("first", "second", "third")


def cases_of_one_shape(rig: Rig, rows: int, layout: Callable[[], BatchLayout]) -> list[Case]:
    """Returns three cases that one graph can take. Ragged ones are one batch with its requests in three orders."""
    cases = [rig.scenario.draw(rows, label) for label in _LABELS]
    if len({tuple(tensor.shape for tensor in tensors_in(case.inputs)) for case in cases}) == 1:
        return cases
    first = cases[0].inputs
    orders = [Seeded("graph", label).permutation(layout().rows_in(first)) for label in _LABELS[1:]]
    # One graph reads one set of strides, and selecting rows makes every tensor contiguous.
    return [Case(layout().of_inputs(first, order)) for order in [orders[0].sort().values, *orders]]


class _Bucket:
    """One captured size, with inputs whose eager answers are known and differ."""

    def __init__(self, rig: Rig, function: Function, rows: int, layout: Callable[[], BatchLayout]) -> None:
        self._rig, self._function, self.rows = rig, function, rows
        cases = cases_of_one_shape(rig, rows, layout)
        self.inputs = [rig.put(case.inputs) for case in cases]
        # All eager calls come before the capture: a later one could refresh what the graph leaves stale.
        self.answers = [rig.run_case(case, function) for case in cases]
        self.tells_stale = any(rig.difference(answer, self.answers[0]) for answer in self.answers)

    def capture(self, pool: Any = None) -> None:
        rig, self._buffers = self._rig, self._rig.put(self.inputs[0])
        with in_the_subject():
            # The copy is work downstream of any break, and only it is compared.
            self._step = rig.subject.capture(lambda: cloned(rig.call(self._buffers, self._function, wait=False)), pool)
        rig.findings.counts["eager breaks"] = max(rig.findings.counts["eager breaks"], self._step.breaks)

    def replay(self, inputs: Inputs) -> Snapshot:
        overwrite(self._buffers, inputs)
        with in_the_subject():
            return cloned(self._step.replay())

    def require_follows(self, order: Sequence[int], when: str) -> None:
        for number in order:
            actual = self.replay(self.inputs[number])
            self._rig.wait()
            self.require_answer(actual, number, f"the graph replay of {self.rows} rows {when}")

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
    return [repr(leaf) for leaf in leaves_of(inputs) if not isinstance(leaf, torch.Tensor)]


def graph_replay_equals_eager(rig: Rig) -> Trials:
    scenario, layout = rig.scenario, cache(partial(find_layout, rig))

    def captured(rows: int) -> _Bucket:
        bucket = _Bucket(rig, rig.function, rows, layout)
        bucket.capture()
        return bucket

    def changed_inputs(rows: int) -> None:
        bucket = captured(rows)
        if rows > 8 and not bucket.tells_stale:
            raise CannotTest("three different inputs have one answer, so a stale graph replay would look right")
        bucket.require_follows((1, 2, 0), "with changed inputs")
        rig.run(scenario.draw(min(4 * rows + 1, scenario.max_rows)).inputs)
        fill_free_gpu_memory(0xFF, rig.device)
        bucket.require_follows((1, 0), "after a larger eager call")

    def one_pool(sizes: Sequence[int]) -> None:
        function, pool, buckets = rig.build(), torch.cuda.graph_pool_handle(), []
        for rows in sizes:
            buckets.append(_Bucket(rig, function, rows, layout))
            buckets[-1].capture(pool)
        for number in (1, 2, 0):
            for bucket in (*buckets, buckets[0]):
                bucket.require_follows([number], f"in a pool shared by {list(sizes)} rows")

    def stalled(rows: int) -> None:
        bucket = captured(rows)
        calls = {
            "an eager call": lambda inputs: cloned(rig.call(rig.put(inputs), wait=False)),
            "a graph replay": bucket.replay,
        }
        for what, call in calls.items():
            stall()
            with StalledCopies():
                outputs = [call(inputs) for inputs in bucket.inputs]
            rig.wait()
            for number, output in enumerate(outputs):
                bucket.require_answer(output, number, f"{what} on a stalled stream")

    def with_padding(rows: int, live: int) -> None:
        try:
            found = layout()
        except CannotTest:
            rig.findings.counts["no rows to pad"] += 1
            return
        bucket = captured(rows)
        require_inert_padding(rig, found, bucket.inputs, bucket.replay, live)

    for rows in scenario.within((1, 16, 129)):
        yield f"rows={rows}", partial(changed_inputs, rows)
    sizes = scenario.within((1, 8, 64))
    yield "buckets-rising", partial(one_pool, sizes)
    yield "buckets-falling", partial(one_pool, sizes[::-1])
    (rows,) = scenario.within([8])
    for live in sorted({1, rows - 1}):
        yield f"rows={rows}-live={live}", partial(with_padding, rows, live)
    yield "stalled-stream", partial(stalled, rows)
