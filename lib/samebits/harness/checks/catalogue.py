"""The one list of checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from samebits.harness.checks import answers, batching, chunking, compiled, graph, history, layouts, memory
from samebits.harness.rig import Rig, Trials
from samebits.harness.scenario import Purpose
from samebits.harness.subject import CLAIMS, Subject


@dataclass(frozen=True)
class Check:
    name: str
    trials: Callable[[Rig], Trials]
    purpose: Purpose = Purpose.BEHAVIOUR
    needs_gpu: bool = False
    needs_repeatable: bool = True  # it compares one call with another

    def applies_to(self, subject: Subject) -> bool:
        if self.name == "reference":  # it also tells a subject with no answers what it lacks
            return subject.reference is not None or (subject.formula is None and not subject.behaviour_only)
        if self.name == "formula":
            return subject.formula is not None
        return self.name not in CLAIMS or self.name in subject.claims


# Bounds come first: once a subject is known to overrun, its later calls get room to do so harmlessly.
BOUNDS = Check("stays-in-bounds", memory.stays_in_bounds, needs_repeatable=False)
REPEATABLE = Check("repeatable", answers.repeatable, Purpose.ORDER, needs_repeatable=False)
CHECKS = (
    BOUNDS,
    Check("reference", answers.reference, Purpose.ANSWERS, needs_repeatable=False),
    Check("formula", answers.formula, Purpose.ANSWERS, needs_repeatable=False),
    REPEATABLE,
    Check("history-independent", history.history_independent),
    Check("inputs-unchanged", history.inputs_unchanged, needs_repeatable=False),
    Check("outputs-survive", history.outputs_survive, needs_repeatable=False),
    Check("sliced-inputs", layouts.sliced_inputs),
    Check("no-unwritten-reads", memory.no_unwritten_reads),
    Check("batch-invariant", batching.batch_invariant, Purpose.ORDER),
    Check("chunk-invariant", chunking.chunk_invariant, Purpose.ORDER),
    Check("layout-invariant", layouts.layout_invariant, Purpose.ORDER),
    Check("compile", compiled.compiles_to_the_same_bytes, Purpose.ORDER),
    Check("graph", graph.graph_replay_equals_eager, needs_gpu=True),
)
CHECK_NAMES = tuple(check.name for check in CHECKS)
