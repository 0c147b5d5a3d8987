"""Records what the engine's steps compute. It hooks nothing inside the model, so it works on compiled graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, takewhile
from typing import Any
from unittest.mock import patch

import torch

from samebits.engine.served.schedule import Condition
from samebits.models.parity.whole_requests import Attempt

GRAPH_REPLAYS = "CUDA graphs"
_ROWS_AT_ONCE = 256


@dataclass
class _Step:
    """Copies of one step's tensors. They stay on the device, since waiting for it would hide a race."""

    attempts: list[tuple[str, int]]  # each request's id, and how often it had been admitted
    drafts: list[int]
    starts: torch.Tensor
    lengths: torch.Tensor  # of each request, after this step
    tokens: torch.Tensor
    states: torch.Tensor
    routes: torch.Tensor | None
    sampled_rows: torch.Tensor
    sampled_logits: torch.Tensor | None = None


@dataclass
class _Rows:
    positions: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    routes: list[torch.Tensor] = field(default_factory=list)


@contextmanager
def recording_routes() -> Iterator[None]:
    """Makes an engine that starts in this block keep each step's choice of experts, in graph replays too."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    def load_model(runner: Any, *arguments: Any, **options: Any) -> None:
        load(runner, *arguments, **options)
        if runner.model_config.is_moe:
            from vllm.model_executor.layers.fused_moe import routed_experts_capturer as capturing

            capturer = capturing.RoutedExpertsCapturer(runner.max_num_tokens, runner.vllm_config)
            try:
                capturing.bind_routed_experts_capturer(runner.get_model(), capturer)
            except ValueError:  # a kernel that routes within itself
                return
            runner.samebits_routes = capturer.device_buffer

    load = GPUModelRunner.load_model
    with patch.object(GPUModelRunner, "load_model", load_model):
        yield


def _routes_buffer(runner: Any) -> torch.Tensor | None:
    """Returns the experts of the last step, [tokens, layers, experts a token], if the engine keeps them."""
    return getattr(runner, "samebits_routes", None)


class Recording:
    """`columns` are the entries of the vocabulary whose logits are kept."""

    def __init__(self, runner: Any, columns: torch.Tensor) -> None:
        self._runner, self._columns = runner, columns.to(runner.device)
        self._steps: list[_Step] = []
        self._admissions: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()

    @property
    def steps(self) -> int:
        return len(self._steps)

    @contextmanager
    def running(self) -> Iterator[None]:
        runner, model = self._runner, self._runner.get_model()
        with (
            patch.object(runner, "execute_model", partial(self._execute, runner.execute_model)),
            patch.object(model, "compute_logits", partial(self._compute_logits, model.compute_logits)),
        ):
            yield

    def _execute(self, execute: Callable[..., Any], scheduled: Any, *arguments: Any, **options: Any) -> Any:
        self._admissions.update(request.req_id for request in scheduled.scheduled_new_reqs)
        output = execute(scheduled, *arguments, **options)
        if scheduled.total_num_scheduled_tokens:
            self._keep(self._runner.execute_model_state)
        return output

    def _keep(self, state: Any) -> None:
        batch, routes = state.input_batch, _routes_buffer(self._runner)
        requests, tokens, drafts = batch.num_reqs, batch.num_tokens, batch.num_draft_tokens_per_req
        self._steps.append(
            _Step(
                attempts=[(name, self._admissions[name]) for name in batch.req_ids],
                drafts=[0] * requests if drafts is None else drafts.tolist(),
                starts=batch.query_start_loc[: requests + 1].clone(),
                lengths=batch.seq_lens[:requests].clone(),
                tokens=batch.input_ids[:tokens].clone(),
                states=state.hidden_states[:tokens].clone(),
                routes=None if routes is None else routes[:tokens].clone(),
                sampled_rows=batch.logits_indices.clone(),
            )
        )
        prefilling, reached = batch.is_prefilling_np, batch.num_computed_tokens_np + batch.num_scheduled_tokens
        self.counts[Condition.CHUNKED_PREFILL] += int((prefilling & (reached < batch.prefill_len_np)).sum())
        self.counts[Condition.MIXED_BATCHES] += bool(prefilling.any() and not prefilling.all())
        self.counts[GRAPH_REPLAYS] += "NONE" not in state.cudagraph_stats.runtime_mode

    def _compute_logits(self, compute: Callable[..., torch.Tensor], *arguments: Any, **options: Any) -> torch.Tensor:
        logits = compute(*arguments, **options)
        if self._steps[-1].sampled_logits is None:
            self._steps[-1].sampled_logits = logits[:, self._columns]
        return logits

    @torch.inference_mode()
    def attempts(self, requests: Mapping[str, tuple[int, Sequence[int]]]) -> list[Attempt]:
        """Returns what was computed, in order of admission. `requests` gives each id's number and tokens."""
        found: dict[tuple[str, int], _Rows] = {}
        for step in self._steps:
            logits, read = self._logits_of(step), step.tokens.tolist()
            spans = zip(step.attempts, pairwise(step.starts.tolist()), step.lengths.tolist(), step.drafts, strict=True)
            for key, (start, end), length, drafts in spans:
                first, given = length - (end - start), requests[key[0]][1]
                # From the first wrong draft on, the rows belong to other tokens than the given ones.
                pairs = zip(read[end - drafts : end], given[length - drafts :], strict=False)
                accepted = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
                count = max(0, min(end - start - drafts + accepted, len(given) - first))
                rows = found.setdefault(key, _Rows())
                rows.positions += range(first, first + count)
                rows.logits.append(logits[start : start + count])
                rows.routes += [] if step.routes is None else [step.routes[start : start + count].cpu()]
        return [
            Attempt(
                requests[name][0], torch.tensor(rows.positions, dtype=torch.int64), torch.cat(rows.logits),
                torch.cat(rows.routes).long() if rows.routes else None,
            )
            for (name, _), rows in found.items()
            if rows.positions
        ]  # fmt: skip

    def _logits_of(self, step: _Step) -> torch.Tensor:
        """Returns every token's logits: the engine's own where it sampled, and elsewhere from its final states."""
        compute = self._runner.get_model().compute_logits
        logits = torch.cat([compute(states)[:, self._columns] for states in step.states.split(_ROWS_AT_ONCE)])
        if step.sampled_logits is not None:
            logits[step.sampled_rows] = step.sampled_logits
        return logits.cpu()
