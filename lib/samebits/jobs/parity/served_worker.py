"""A child process of `samebits parity --as-served`. It holds one engine, and so one choice of the engine's settings."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from samebits.core.errors import InputError
from samebits.core.files.model_files import ModelFiles, open_model
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import Reporter
from samebits.engine import inability
from samebits.engine.client import call
from samebits.engine.launch import serving_engine
from samebits.engine.served.check import LOGITS_GROUP, ServedCheck
from samebits.engine.served.driving import scheduler_of
from samebits.engine.served.recording import GRAPH_REPLAYS
from samebits.engine.served.schedule import FEWEST_TOKENS, SPANS, Schedule, make_schedule, usual_tokens
from samebits.engine.served.settings import COMPILATION
from samebits.jobs.parity.worker import cache_bytes, report, sample_tokens, stated_dtype, text_config
from samebits.models.parity.activations import NoReference

# The engine's length, by device. It leaves room for large cache blocks, whose size is known only once it has started.
_ROOM = {"cpu": 256, "cuda": 4096}


@dataclass(frozen=True)
class ServedRequest:
    """The arguments of `samebits parity --as-served`. The last two are set only for a trial after a failure."""

    model: str
    device: str | None
    dtype: str
    tokens: int | None
    engine_arguments: dict[str, Any]
    conditions: list[str] | None = None
    block_size: int | None = None  # of the first engine, so that the schedule stays the same


def run(request: ServedRequest, reporter: Reporter) -> Iterator[Outcome]:
    model, device = open_model(request.model), str(request.device)
    arguments = _sizes(model, request) | request.engine_arguments
    reporter.send("stage", stage="starting the engine")
    with ExitStack() as stack:
        with inability.starting(bool(request.engine_arguments)):
            llm = stack.enter_context(serving_engine(model.folder, device, **arguments))
        stack.enter_context(inability.running())
        started, block_size = time.monotonic(), request.block_size or scheduler_of(llm).block_size
        room = llm.llm_engine.vllm_config.model_config.max_model_len - 1
        tokens = request.tokens or min(room, usual_tokens(device, block_size))
        reporter.send("stage", stage="loading transformers' model")
        try:
            check = ServedCheck(llm, model.folder, device, _schedule(model, tokens, block_size, room))
        except NoReference as lack:
            yield Outcome(LOGITS_GROUP, "reference", Status.NOT_RUN, str(lack))
            return
        lengths, settings = [len(one.tokens) for one in check.schedule.requests], check.settings
        reporter.send(
            "engine",
            facts=call(llm, "describe") | {
                "requests": lengths, "block_size": block_size, "modes": settings.modes,
                "conditions": settings.conditions, "batch_invariant": settings.batch_invariant,
            },
        )  # fmt: skip
        reporter.send("stage", stage="running the schedule")
        if (conditions := request.conditions) is None:
            yield from (outcomes := check.outcomes())
            reporter.send("judged", seconds=time.monotonic() - started)
            if all(outcome.status is not Status.FAIL for outcome in outcomes):
                return
            reporter.send("stage", stage="switching the schedule's conditions off")
            reporter.send("conditions", conditions=(conditions := list(check.needed_conditions())))
        else:
            reporter.send("tried", fails=(fails := check.fails_under(conditions)))
            if not fails:
                return
        if not {COMPILATION, GRAPH_REPLAYS} & set(settings.modes):
            reporter.send("stage", stage="comparing by layer")
            with suppress(InputError):  # the model has no sites that samebits knows
                reporter.send("parting", site=check.first_parting(conditions))


def _sizes(model: ModelFiles, request: ServedRequest) -> dict[str, Any]:
    config, tokens = text_config(model), request.tokens or 0
    limit = config.get("max_position_embeddings") or config.get("n_positions") or max(2048, tokens + 1)
    if tokens >= limit:
        raise InputError(f"{model.name} takes {limit} positions, so --tokens must be less than that")
    given = request.engine_arguments.get("max_model_len")
    length = min(limit, max(tokens + 1, given if type(given) is int else 0, _ROOM[str(request.device)]))
    dtype = request.dtype if request.dtype != "auto" else stated_dtype(model)
    return {
        "dtype": dtype, "skip_tokenizer_init": True, "max_model_len": length,
        "max_num_batched_tokens": max(length, 2 * _ROOM[str(request.device)]),
        "kv_cache_memory_bytes": cache_bytes(model, max(length, SPANS * tokens), dtype),
    }  # fmt: skip


def _schedule(model: ModelFiles, tokens: int, block_size: int, room: int) -> Schedule:
    if not FEWEST_TOKENS <= tokens <= room:
        raise InputError(
            f"the schedule needs requests of {max(tokens, FEWEST_TOKENS)} tokens, and this engine takes {room}"
        )
    return make_schedule(sample_tokens(model, SPANS * tokens), tokens, block_size)


if __name__ == "__main__":
    events = Reporter(sys.argv[2])
    report(run(ServedRequest(**json.loads(sys.argv[1])), events), events)
