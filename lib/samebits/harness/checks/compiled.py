"""The claim that torch.compile changes no byte."""

from __future__ import annotations

from functools import cache, partial

import torch

from samebits.harness.rig import Rig, Trials
from samebits.harness.scenario import Function

_COMPLAINT = (
    "compiled with fullgraph=True, it gives other bytes than eagerly. Ordinary fused code does that too, because it "
    "rounds its intermediates less often: that is no bug, but then it cannot claim `compile`"
)


def compiles_to_the_same_bytes(rig: Rig) -> Trials:
    @cache
    def compiled() -> Function:
        torch.compiler.reset()  # what earlier subjects compiled must not decide which sizes are dynamic
        return torch.compile(rig.function, fullgraph=True)

    def trial(rows: int) -> None:
        for label in ("", "other"):
            for case, made_up in rig.variants(rows, label):
                eager = rig.run_case(case)
                rig.require_same(rig.run(case.inputs, compiled()), eager, _COMPLAINT, made_up)

    # The first size compiles for one row, the second for any number.
    for rows in rig.scenario.within((1, 5, 64, 257)) if rig.is_first else ():
        yield f"rows={rows}", partial(trial, rows)
