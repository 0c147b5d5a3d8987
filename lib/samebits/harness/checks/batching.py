"""The claim that a row's bytes do not depend on the rows around it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

import torch

from samebits.core.bits.elements import as_words
from samebits.core.bits.seeded import Seeded
from samebits.harness.batch_layout import BatchLayout
from samebits.harness.findings import summary_of
from samebits.harness.layout_inference import find_layout
from samebits.harness.rig import Rig, Trials
from samebits.harness.scenario import THRESHOLD_ROWS, Inputs
from samebits.harness.values import CannotTest, Snapshot, SubjectError

# Where the order of summation moves one rounding in thousands, only many outputs show it.
_OUTPUTS_WANTED = 1 << 19
_POOL_ROWS = (32, 1024)
_POOL_ROWS_WITH_A_CACHE = 129  # every call copies the whole cache
_BATCHES_PER_SIZE = 32


@dataclass(frozen=True)
class _Writes:
    """The elements of a shared argument that just one row writes when it runs alone."""

    rows: torch.Tensor
    places: torch.Tensor
    words: torch.Tensor
    before: torch.Tensor | None  # the whole argument, if no element is written by several rows

    def applied(self, tensor: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        """Returns what the argument should hold after the batch. Where that is unknown, it is `tensor`."""
        chosen = torch.isin(self.rows, batch.to(self.rows.device))
        result = (tensor if self.before is None else self.before).contiguous().clone()
        as_words(result).view(-1)[self.places[chosen]] = self.words[chosen]
        return result


class _Pool:
    """Many rows, and what each of them gives alone."""

    def __init__(self, rig: Rig, layout: BatchLayout, inputs: Inputs, made_up: bool) -> None:
        self._rig, self._layout, self._inputs, self._made_up = rig, layout, inputs, made_up
        written = rig.scenario.named(rig.put(inputs), only_written=True)
        shared = {path: as_words(tensor).flatten() for path, tensor in written.items() if path not in layout.outputs}
        self._size, parts = layout.rows_in(inputs), {path: list[torch.Tensor]() for path in layout.outputs}
        changes = {path: list[tuple[torch.Tensor, ...]]() for path in shared}
        for row in range(self._size):
            outputs = self._run(torch.tensor([row]))
            for path in layout.outputs if outputs else ():
                parts[path].append(outputs[path])
            for path, before in shared.items() if outputs else ():
                after = as_words(outputs[path]).flatten()
                places = (after != before).nonzero()[:, 0]
                changes[path].append((torch.full_like(places, row), places, after[places]))
        self._alone = {path: torch.cat(parts[path], axis.axis) for path, axis in layout.outputs.items()}
        self._writes = {
            path: _by_one_row(written[path], *map(torch.cat, zip(*changes[path], strict=True))) for path in shared
        }
        if not self._alone and not any(len(writes.rows) for writes in self._writes.values()):
            raise CannotTest(
                "no row has an output of its own: if tokens are packed, give their offsets among the inputs"
            )

    def _run(self, batch: torch.Tensor) -> Snapshot:
        """Returns no outputs for a batch of empty requests, which a kernel need not take."""
        axes = [*self._layout.outputs.values()] or [
            axis for axis in self._layout.inputs.values() if axis.offsets is not None
        ]
        if axes and not any(len(axis.positions(self._inputs, batch)) for axis in axes):
            return {}
        try:
            return self._rig.run(self._rig.scenario.rebatched(self._layout.of_inputs(self._inputs, batch)))
        except SubjectError as raised:
            self._rig.wait()
            if self._rig.subject.contract is not None:
                raise
            # The other checks show whether it takes real batches of this size.
            raise CannotTest(
                f"it raises on rows that samebits took out of a batch: {summary_of(raised.__cause__ or raised)}"
            ) from raised

    def require_same_in_batches_of(self, rows: int) -> None:
        if self._writes:  # a row that came twice would write its slot twice
            rows = min(rows, self._size)
            order = Seeded("batches", rows).permutation(self._size)[: self._size // rows * rows]
        else:
            order = Seeded("batches", rows).permutation(-(-self._size // rows) * rows) % self._size
        for batch in order.split(rows)[:_BATCHES_PER_SIZE]:
            if outputs := self._run(batch):
                expected = self._layout.of_outputs(self._alone, self._inputs, batch)
                expected |= {path: writes.applied(outputs[path], batch) for path, writes in self._writes.items()}
                complaint = f"rows give other bytes in a batch of {rows} than each does alone"
                self._rig.require_same({path: outputs[path] for path in expected}, expected, complaint, self._made_up)


def _by_one_row(before: torch.Tensor, rows: torch.Tensor, places: torch.Tensor, words: torch.Tensor) -> _Writes:
    """What several rows write, such as a counter or a workspace, belongs to none of them."""
    _, which, counts = places.unique(return_inverse=True, return_counts=True)
    alone = counts[which] == 1
    return _Writes(rows[alone], places[alone], words[alone], before if alone.all() else None)


def batch_invariant(rig: Rig) -> Trials:
    scenario = rig.scenario

    @cache
    def pools() -> list[_Pool]:
        if scenario.within([1]) != [1]:
            raise CannotTest("it does not support a single row, so no row can run alone")
        layout = find_layout(rig)
        per_row = sum(
            tensor.numel() for path, tensor in rig.run(scenario.draw(1).inputs).items() if path in layout.outputs
        )
        wanted = _POOL_ROWS[0] if scenario.shows_order else _OUTPUTS_WANTED // max(1, per_row)
        size = _POOL_ROWS_WITH_A_CACHE if layout.has_cache else min(max(wanted, _POOL_ROWS[0]), _POOL_ROWS[1])
        return [
            _Pool(rig, layout, case.inputs, made_up) for case, made_up in rig.variants(min(size, scenario.max_rows))
        ]

    def trial(rows: int) -> None:
        for pool in pools():
            pool.require_same_in_batches_of(rows)

    def right_at(rows: int) -> None:
        case = scenario.draw(rows)
        rig.require_right(rig.run(case.inputs), case)

    for rows in scenario.within(THRESHOLD_ROWS):
        if scenario.one_right_answer:
            yield f"rows={rows}", partial(right_at, rows)
        elif rows > 1:
            yield f"rows={rows}", partial(trial, rows)
