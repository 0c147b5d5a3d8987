"""The claim that a row's bytes do not depend on the rows around it."""

from __future__ import annotations

from functools import cache, partial

import torch

from samebits.core.bits.seeded import Seeded
from samebits.harness.rig import Probes, Rig
from samebits.harness.rows import Rows, find_rows
from samebits.harness.scenario import THRESHOLD_ROWS, Inputs
from samebits.harness.values import CannotTest, Snapshot

# Where the order of summation moves one rounding in thousands, only many outputs show it.
_OUTPUTS_WANTED = 1 << 19
_POOL_ROWS = (32, 1024)
_BATCHES_PER_SIZE = 32


def batch_invariant(rig: Rig) -> Probes:
    scenario = rig.scenario

    @cache
    def pools() -> tuple[Rows, int, list[tuple[Inputs, Snapshot, bool]]]:
        """Many rows, and what each of them gives alone."""
        layout = find_rows(rig)
        layout = Rows(layout.inputs, {path: axis for path, axis in layout.outputs.items() if axis})
        if not layout.outputs:
            raise CannotTest("no output grows with the rows, so no row has an answer of its own")
        per_row = sum(tensor.numel() for tensor in rig.run(scenario.draw(1).inputs).values())
        wanted = _POOL_ROWS[0] if scenario.order_shows else _OUTPUTS_WANTED // max(1, per_row)
        size = min(max(wanted, _POOL_ROWS[0]), _POOL_ROWS[1], scenario.max_rows)
        found = []
        for inputs, made_up in rig.variants(size):
            alone = [rig.run(layout.of_inputs(inputs, row)) for row in torch.arange(size).split(1)]
            axes = {path: axis.axis for path, axis in layout.outputs.items() if axis}
            joined = {path: torch.cat([row[path] for row in alone], axis) for path, axis in axes.items()}
            found.append((inputs, joined, made_up))
        return layout, size, found

    def probe(rows: int) -> None:
        layout, size, found = pools()
        order = Seeded("batches", rows).permutation(-(-size // rows) * rows) % size
        for inputs, alone, made_up in found:
            for batch in order.split(rows)[:_BATCHES_PER_SIZE]:
                outputs = rig.run(layout.of_inputs(inputs, batch))
                actual = {path: outputs[path] for path in layout.outputs}
                complaint = f"rows give other bytes in a batch of {rows} than each does alone"
                rig.require_same(actual, layout.of_outputs(alone, batch), complaint, made_up)

    def right_at(rows: int) -> None:
        case = scenario.draw(rows)
        rig.require_right(rig.run(case.inputs), case)

    for rows in scenario.within(THRESHOLD_ROWS):
        if scenario.one_right_answer:
            yield f"rows={rows}", partial(right_at, rows)
        elif rows > 1:
            yield f"rows={rows}", partial(probe, rows)
