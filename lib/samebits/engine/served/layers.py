"""Compares a serving engine with the reference by layer, while it runs a schedule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from samebits.core.verdict import Outcome, Status
from samebits.engine.client import probes
from samebits.engine.comparisons import Comparisons
from samebits.engine.served.driving import runner_of, serve
from samebits.engine.served.schedule import Schedule
from samebits.inference.checkpoints.grids import Grid
from samebits.models.parity.matching import hold_against
from samebits.models.parity.reference import Reference, Script, run_reference
from samebits.models.parity.trace import Rows, Trace

LAYERS_GROUP = "as served, by layer"


@dataclass(frozen=True)
class LayerCheck:
    llm: Any
    folder: Path
    device: str
    schedule: Schedule
    fp8_cache: Grid | None

    def outcomes(self, conditions: Collection[str]) -> list[Outcome]:
        """Returns each layer's outcome. It raises an InputError if the model cannot be probed."""
        reference, counts = self._reference, Counter[str]()

        def run(feed: Trace) -> Trace:
            with probes(self.llm, feed=feed) as probed:
                counts.update(serve(self.llm, self.schedule, conditions, columns=torch.tensor([0])).counts)
            return {site: _completed(rows, reference.rounded.get(site)) for site, rows in probed.trace.items()}

        with _uncompiled(self.llm):
            sample = Comparisons(self.llm, Script([self.schedule.requests[0].tokens], 0)).run().trace
            outcomes = hold_against(LAYERS_GROUP, reference, sample, run)
        missed = [str(condition) for condition in conditions if not counts[condition]]
        return outcomes + [Outcome(LAYERS_GROUP, name, Status.NOT_RUN, "it did not come about") for name in missed]

    @cached_property
    def _reference(self) -> Reference:
        script = Script([request.tokens for request in self.schedule.requests], 0)
        dtype = self.llm.llm_engine.vllm_config.model_config.dtype
        try:
            return run_reference(self.folder, script, self.device, dtype, fp8_cache=self.fp8_cache)
        except torch.OutOfMemoryError:  # the engine holds the model there already
            torch.cuda.empty_cache()
        return run_reference(self.folder, script, "cpu", dtype, fp8_cache=self.fp8_cache)


@contextmanager
def _uncompiled(llm: Any) -> Iterator[None]:
    """Makes a compiled engine run its modules one by one, on the weights that it has loaded, so that hooks see them."""
    with ExitStack() as undo:
        undo.enter_context(patch.object(llm.llm_engine.vllm_config.model_config, "enforce_eager", True))
        for module in runner_of(llm).get_model().modules():
            if hasattr(module, "do_not_compile"):
                undo.enter_context(patch.object(module, "do_not_compile", True))
        yield


def _completed(actual: Rows, expected: Rows | None) -> Rows:
    """Returns the rows with the reference's own for the tokens that the engine found in its prefix cache."""
    if expected is None or expected.values.shape[1] != actual.values.shape[1]:
        return actual
    places, values = (expected.places, actual.places), (expected.values.to(actual.values.dtype), actual.values)
    return Rows(torch.cat(places), torch.cat(values)).in_order()
