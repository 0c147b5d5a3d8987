"""Drives an engine in this process through the schedule, with any of its conditions switched off."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any
from unittest.mock import patch

import torch

from samebits.engine.served.recording import Recording
from samebits.engine.served.schedule import Condition, Request, Schedule, Wave
from samebits.models.parity.whole_requests import Attempt

ACCEPTED_DRAFTS, REJECTED_DRAFTS = "accepted drafts", "rejected drafts"
_PREEMPTIONS_WANTED = 3
_IDLE_STEPS_ALLOWED = 4  # with async scheduling, a step or two may only gather results
_IDLE_STEPS_OF_A_HANG = 1000


@dataclass(frozen=True)
class Served:
    """One run of the schedule."""

    attempts: list[Attempt]
    emitted: dict[int, list[int]]  # the tokens that each request got back
    counts: Counter[str]  # how often each condition came about, by the engine's own records


def scheduler_of(llm: Any) -> Any:
    return llm.llm_engine.engine_core.engine_core.scheduler


def runner_of(llm: Any) -> Any:
    return llm.llm_engine.model_executor.driver_worker.model_runner


def tokens_to_emit(request: Request) -> list[int]:
    """Returns what the engine is told to sample. The last token is never read, and only ends the request."""
    return [*request.tokens[request.prompt_length :], request.tokens[0]]


def serve(llm: Any, schedule: Schedule, conditions: Collection[str], columns: torch.Tensor) -> Served:
    """Runs the schedule. With no condition, each request runs alone, in one prefill and in blocks that held zeros."""
    scheduler, runner = scheduler_of(llm), runner_of(llm)
    llm.reset_prefix_cache()
    if Condition.RECYCLED_BLOCKS not in conditions:
        with torch.inference_mode():
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.zero_, runner.kv_caches)
    recording, blocks = Recording(runner, columns), _Blocks(scheduler.kv_cache_manager.block_pool)
    before = _metrics(llm)
    with (
        recording.running(),
        blocks.managed(recycling=Condition.RECYCLED_BLOCKS in conditions),
        patch.object(scheduler, "max_num_scheduled_tokens", scheduler.max_num_scheduled_tokens),
    ):
        driver = _Driver(llm, schedule, conditions, recording, blocks)
        for wave in schedule.waves:
            driver.run(wave)
    counts = recording.counts + (_metrics(llm) - before) + Counter({Condition.RECYCLED_BLOCKS: blocks.recycled})
    return Served(recording.attempts(driver.admitted), driver.emitted, counts)


def _metrics(llm: Any) -> Counter[str]:
    values = Counter({metric.name: int(metric.value) for metric in llm.get_metrics() if hasattr(metric, "value")})
    accepted = values["vllm:spec_decode_num_accepted_tokens"]
    return Counter({
        Condition.PREFIX_CACHE: values["vllm:prefix_cache_hits"], Condition.PREEMPTION: values["vllm:num_preemptions"],
        ACCEPTED_DRAFTS: accepted, REJECTED_DRAFTS: values["vllm:spec_decode_num_draft_tokens"] - accepted,
    })  # fmt: skip


class _Blocks:
    """Takes blocks from the engine's pool, as other requests would, and counts those that it hands out twice."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._allocate, self._free = pool, pool.get_new_blocks, pool.free_blocks
        self._taken: list[Any] = []
        self._retired: list[Any] = []
        self._used: set[int] = set()
        self.recycled = 0

    @contextmanager
    def managed(self, recycling: bool) -> Iterator[None]:
        self.evict_all()  # so that every run begins with the same order of blocks
        with ExitStack() as undo:
            undo.callback(self.release_all)
            undo.enter_context(patch.object(self._pool, "get_new_blocks", self._counted))
            if not recycling:
                undo.enter_context(patch.object(self._pool, "free_blocks", self._retire))
            yield

    def _counted(self, *arguments: Any, **options: Any) -> list[Any]:
        blocks = self._allocate(*arguments, **options)
        numbers = {block.block_id for block in blocks}
        self.recycled += len(numbers & self._used)
        self._used |= numbers
        return blocks

    def _retire(self, blocks: Iterable[Any], *_: Any, **__: Any) -> None:
        self._retired += blocks

    def take_all(self) -> None:
        self._taken += self._allocate(self._pool.get_num_free_blocks())

    def give_back(self) -> None:
        """Frees what was taken. The lowest numbers are handed out next, and those are the ones that were used."""
        self._free(sorted(self._taken, key=lambda block: block.block_id))
        self._taken = []

    def evict_all(self) -> None:
        self.take_all()
        self.give_back()

    def release_all(self) -> None:
        self.give_back()
        self._free(self._retired)
        self._retired = []


class _Driver:
    def __init__(
        self, llm: Any, schedule: Schedule, conditions: Collection[str], recording: Recording, blocks: _Blocks
    ) -> None:
        self._engine, self._scheduler = llm.llm_engine, scheduler_of(llm)
        self._conditions, self._recording, self._blocks = conditions, recording, blocks
        most = self._scheduler.max_num_scheduled_tokens
        budgets = schedule.budgets if Condition.CHUNKED_PREFILL in conditions else [most]
        self._budgets = cycle(min(budget, most) for budget in budgets)
        self._idle_steps = 0
        self.admitted: dict[str, tuple[int, tuple[int, ...]]] = {}
        self.emitted: dict[int, list[int]] = {}

    def run(self, wave: Wave) -> None:
        if wave.evicts_first and Condition.RECYCLED_BLOCKS in self._conditions:
            self._blocks.evict_all()
        waiting, together = deque(wave.requests), Condition.MIXED_BATCHES in self._conditions
        preemptions_left = _PREEMPTIONS_WANTED * (wave.runs_out_of_blocks and Condition.PREEMPTION in self._conditions)
        for step in count():
            while waiting and (waiting[0].arrival <= step if together else not self._engine.has_unfinished_requests()):
                self._admit(waiting.popleft())
            if not waiting and not self._engine.has_unfinished_requests():
                return self._blocks.give_back()
            all_decode = len(self.emitted) == len(self.admitted) and not self._scheduler.get_request_counts()[1]
            if preemptions_left and not waiting and all_decode:
                self._blocks.take_all()
                self._step()
                if self._scheduler.get_request_counts()[1]:  # a request that was running now waits
                    preemptions_left -= 1
                    self._blocks.give_back()
            else:
                self._step()

    def _admit(self, request: Request) -> None:
        from vllm import SamplingParams

        number, emitted = len(self.admitted), tokens_to_emit(request)
        sampling = SamplingParams(
            temperature=0, max_tokens=len(emitted), trace_decode_token_ids=emitted, detokenize=False,
            skip_reading_prefix_cache=Condition.PREFIX_CACHE not in self._conditions,
        )  # fmt: skip
        prompt = {"prompt_token_ids": list(request.tokens[: request.prompt_length])}
        self.admitted[self._engine.add_request(str(number), prompt, sampling)] = (number, request.tokens)

    def _step(self) -> None:
        self._scheduler.max_num_scheduled_tokens, before = next(self._budgets), self._recording.steps
        for output in self._engine.step():
            self.emitted[int(output.request_id)] = list(output.outputs[0].token_ids)
        self._idle_steps = 0 if self._recording.steps > before else self._idle_steps + 1
        if self._idle_steps > _IDLE_STEPS_OF_A_HANG:
            raise RuntimeError("the engine has unfinished requests, and schedules none of them")
        if self._idle_steps > _IDLE_STEPS_ALLOWED:  # a small pool needs the blocks that were held back
            self._blocks.release_all()
