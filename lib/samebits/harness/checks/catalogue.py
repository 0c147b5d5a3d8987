"""The one list of checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from samebits.harness.checks import answers, batching, compiled, graph, history, layouts, memory
from samebits.harness.rig import Probes, Rig
from samebits.harness.scenario import Purpose
from samebits.harness.subject import CLAIMS, Subject, knows_the_answers


@dataclass(frozen=True)
class Check:
    name: str
    probes: Callable[[Rig], Probes]
    purpose: Purpose = Purpose.BEHAVIOUR
    needs_gpu: bool = False

    def applies_to(self, subject: Subject) -> bool:
        if self.name == "reference":
            return knows_the_answers(subject)
        return self.name not in CLAIMS or self.name in subject.claims


# Bounds come first: once a subject is known to overrun, its later calls get room to do so harmlessly.
BOUNDS = Check("stays-in-bounds", memory.stays_in_bounds)
CHECKS = (
    BOUNDS,
    Check("reference", answers.reference, Purpose.ANSWERS),
    Check("repeatable", answers.repeatable, Purpose.ORDER),
    Check("history-independent", history.history_independent),
    Check("inputs-unchanged", history.inputs_unchanged),
    Check("outputs-survive", history.outputs_survive),
    Check("sliced-inputs", layouts.sliced_inputs),
    Check("no-unwritten-reads", memory.no_unwritten_reads),
    Check("batch-invariant", batching.batch_invariant, Purpose.ORDER),
    Check("layout-invariant", layouts.layout_invariant, Purpose.ORDER),
    Check("compile", compiled.compiles_to_the_same_bytes, Purpose.ORDER),
    Check("graph", graph.replays_like_eager, needs_gpu=True),
)
CHECK_NAMES = tuple(check.name for check in CHECKS)
