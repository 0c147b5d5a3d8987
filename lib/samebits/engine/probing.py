"""The probes inside a worker: they learn whose tokens each step holds, and leave nothing behind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from samebits.core.errors import InputError
from samebits.models.parity.recorder import Recorder
from samebits.models.parity.taps import LOGITS, tapped
from samebits.models.parity.trace import Trace


def loops_of(worker: Any) -> int:
    """Returns how often the worker's model runs its layers."""
    return getattr(worker.vllm_config.model_config.hf_config, "total_ut_steps", 1)


@contextmanager
def plain_operations(model: nn.Module) -> Iterator[None]:
    """Makes norms and activations run in plain torch. The residual is then added and rounded before its norm."""
    from vllm import ir
    from vllm.model_executor.custom_op import CustomOp

    with ExitStack() as undo:
        undo.enter_context(ir.ops.rms_norm.set_priority(["native"]))
        for module in model.modules():
            homes = {kind.__module__.rpartition(".")[2] for kind in type(module).__mro__}
            if isinstance(module, CustomOp) and homes & {"layernorm", "activation"}:
                plain = partial(_unfused, module.forward_native) if "layernorm" in homes else module.forward_native
                undo.enter_context(patch.object(module, "_forward_method", plain))
        yield


def _unfused(norm: Callable[..., torch.Tensor], x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    return norm(x) if residual is None else (norm(total := x + residual), total)


class ProbeSession:
    """The probes in a worker, from their installation until `collect`.

    An error that is raised inside a step would end the engine. So a probe's error is kept, and `collect` raises it.
    """

    def __init__(
        self,
        worker: Any,
        recorder: Recorder,
        tokens: list[list[int]] | None,
        graphs: bool,
        changes: Sequence[AbstractContextManager[Any]],
    ) -> None:
        self._recorder, self._tokens, self._copies = recorder, tokens, worker.site_copies if graphs else None
        self._numbers: dict[str, int] = {}
        self._places = self._sampled = torch.empty(0, 2, dtype=torch.int64)
        self._error: Exception | None = None
        self._ran_eagerly = False
        self.steps = self.replayed_steps = 0

        runner, model = worker.model_runner, worker.get_model()
        wrappers: dict[tuple[Any, str], Callable[..., Any]] = {
            (runner, "execute_model"): self._execute,
            (runner, "prepare_inputs"): self._prepare,
            (model, "compute_logits"): self._logits,
        }
        with ExitStack() as undo:
            for change in (tapped(model, self._visit, loops_of(worker)), *changes):
                undo.enter_context(change)
            for (owner, name), wrapper in wrappers.items():
                undo.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))
            if not graphs and runner.cudagraph_manager is not None:
                undo.enter_context(patch.object(runner.cudagraph_manager, "_graphs_captured", False))
            self._undo = undo.pop_all()

    def collect(self) -> Trace:
        self._undo.close()
        if self._error is not None:
            raise self._error
        if not self.steps:
            raise InputError("the engine ran nothing while the probes were installed")
        return self._recorder.finish()

    def _execute(self, execute: Callable[..., Any], scheduled: Any, *arguments: Any, **options: Any) -> Any:
        for request in scheduled.scheduled_new_reqs:
            self._numbers.setdefault(request.req_id, len(self._numbers))
        self._places, self._ran_eagerly = self._places[:0], False
        try:
            output = execute(scheduled, *arguments, **options)
            if len(self._places):
                self.steps += 1
                if not self._ran_eagerly:
                    self._record_graph_replay()
            return output
        except Exception as error:
            self._error = self._error or error
            raise
        finally:
            if self._error is not None:
                self._undo.close()

    def _record_graph_replay(self) -> None:
        self.replayed_steps += 1
        if self._copies is None:
            self._error = InputError("a step ran no probe, as in a compiled model: start the engine with enforce_eager")
            return
        for site, values in self._copies.take(len(self._places)):
            self._record(self._places, site, values, len(values))

    def _prepare(self, prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        batch = prepare(*arguments, **options)
        numbers = torch.tensor([self._numbers.setdefault(request, len(self._numbers)) for request in batch.req_ids])
        lengths = batch.query_start_loc[: len(numbers) + 1].diff().cpu()
        self._places = torch.stack([numbers.repeat_interleave(lengths), batch.positions[: batch.num_tokens].cpu()], 1)
        self._sampled = self._places[batch.logits_indices.cpu()]
        if self._tokens is not None:
            try:
                scripted = [self._tokens[request][position] for request, position in self._places.tolist()]
                batch.input_ids[: len(scripted)] = torch.tensor(scripted)
            except IndexError:
                self._error = InputError("the engine ran more requests or positions than `tokens` holds")
        return batch

    def _logits(self, compute: Callable[..., torch.Tensor], *arguments: Any, **options: Any) -> torch.Tensor:
        logits = compute(*arguments, **options)
        if len(logits) == len(self._sampled):  # a prompt's log-probabilities come this way too
            self._record(self._sampled, LOGITS, logits, len(logits))
            self._sampled = self._sampled[:0]
        return logits

    def _visit(self, site: str, tensor: torch.Tensor, tokens: int) -> None:
        self._ran_eagerly = True
        self._record(self._places, site, tensor, tokens)

    def _record(self, places: torch.Tensor, site: str, tensor: torch.Tensor, tokens: int) -> None:
        if self._error is None and len(places):
            try:
                self._recorder.visit(places, site, tensor, tokens)
            except Exception as error:
                self._error = error
