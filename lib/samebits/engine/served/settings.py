"""What a running engine has switched on, what shows that each took effect, and how each is switched off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from samebits.core.bits.elements import dtype_name
from samebits.core.verdict import Outcome, Status
from samebits.engine.served.driving import ACCEPTED_DRAFTS, REJECTED_DRAFTS
from samebits.engine.served.recording import GRAPH_REPLAYS
from samebits.engine.served.schedule import SPANS, Condition
from samebits.inference.checkpoints.grids import Grid
from samebits.models.parity.quantizing import CACHE_GRIDS

COUNTERS_GROUP = "schedule"
COMPILATION, ASYNC_SCHEDULING = "compilation", "async scheduling"
_COUNTED = {
    Condition.CHUNKED_PREFILL: "prefills were cut short",
    Condition.RECYCLED_BLOCKS: "blocks were handed out again",
    Condition.PREFIX_CACHE: "tokens were found in the cache",
    Condition.MIXED_BATCHES: "steps had both a prefill and a decode",
    Condition.PREEMPTION: "requests were preempted",
    COMPILATION: "models were compiled",
    GRAPH_REPLAYS: "steps were graph replays",
    ACCEPTED_DRAFTS: "draft tokens were accepted",
    REJECTED_DRAFTS: "draft tokens were rejected",
}
# The engine may need these to start at all, or they only switch off what is searched under another name.
_NEVER_DROPPED = {
    "gpu_memory_utilization", "kv_cache_memory_bytes", "max_model_len", "trust_remote_code", "dtype",
    "enforce_eager", "async_scheduling", "enable_prefix_caching", "enable_chunked_prefill",
}  # fmt: skip


@dataclass(frozen=True)
class Settings:
    conditions: list[Condition]
    modes: list[str]  # those of compilation, CUDA graphs and async scheduling that are on
    compiled_models: int
    speculates: bool
    batch_invariant: bool
    has_experts: bool
    fp8_cache: Grid | None
    unmeasured: str | None  # a loss of precision that was asked for, and that the reference cannot repeat

    @classmethod
    def of(cls, llm: Any) -> Settings:
        from vllm import envs
        from vllm.compilation.counter import compilation_counter as compiled

        config = llm.llm_engine.vllm_config
        model, scheduler, compilation = config.model_config, config.scheduler_config, config.compilation_config
        switches = {
            Condition.CHUNKED_PREFILL: scheduler.enable_chunked_prefill,
            Condition.PREFIX_CACHE: config.cache_config.enable_prefix_caching,
            Condition.MIXED_BATCHES: scheduler.max_num_seqs > 1,
        }
        modes = {
            COMPILATION: compilation.mode and not model.enforce_eager,
            GRAPH_REPLAYS: compilation.cudagraph_mode and compilation.cudagraph_capture_sizes,
            ASYNC_SCHEDULING: scheduler.async_scheduling,
        }
        cache, unmeasured = config.cache_config.cache_dtype, None
        if cache not in ("auto", dtype_name(model.dtype), *CACHE_GRIDS):
            unmeasured = f"a cache of {cache}"
        elif cache in CACHE_GRIDS and model.hf_config.model_type == "ouro":  # its reference has no such hook
            unmeasured = "an FP8 cache in a looped model"
        elif model.quantization and not model.model_arch_config.quantization_config:
            unmeasured = f"weights that vLLM quantizes itself, to {model.quantization}"
        return cls(
            conditions=[condition for condition in Condition if switches.get(condition, True)],
            modes=[mode for mode, is_on in modes.items() if is_on],
            compiled_models=compiled.num_models_seen + compiled.stock_torch_compile_count,
            speculates=config.speculative_config is not None,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            has_experts=model.is_moe,
            fp8_cache=CACHE_GRIDS.get(cache),
            unmeasured=unmeasured,
        )


def shown_by_counters(settings: Settings, counts: Counter[str], block_size: int) -> list[Outcome]:
    """Returns an outcome for each thing that is switched on. One that never came about has not been tested."""
    counts = counts + Counter({COMPILATION: settings.compiled_models})
    names = [*settings.conditions, *settings.modes, *[ACCEPTED_DRAFTS, REJECTED_DRAFTS] * settings.speculates]
    advice = f"; the schedule is made for --tokens of {SPANS * block_size} or more, which is {SPANS} cache blocks"

    def outcome(name: str) -> Outcome:
        facts = {"count": counts[name], "of": _COUNTED[name]}
        if counts[name]:
            return Outcome(COUNTERS_GROUP, str(name), Status.PASS, facts=facts)
        message = f"no {_COUNTED[name]}" + advice * (name in settings.conditions)
        return Outcome(COUNTERS_GROUP, str(name), Status.NOT_RUN, message, facts=facts)

    return [outcome(name) for name in names if name in _COUNTED]


def droppable(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name in arguments if name not in _NEVER_DROPPED]


def with_only(on: Collection[str], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of an engine that has only these modes, and only these of the `droppable` arguments."""
    kept = {name: value for name, value in arguments.items() if name in on or name in _NEVER_DROPPED}
    given = kept.get("compilation_config", {})
    compilation = dict(given) if isinstance(given, dict) else {"mode": given}
    if COMPILATION not in on and GRAPH_REPLAYS not in on:
        kept["enforce_eager"] = True
    elif GRAPH_REPLAYS not in on:
        kept["compilation_config"] = compilation | {"cudagraph_mode": "NONE"}
    elif COMPILATION not in on:
        kept["compilation_config"] = compilation | {"mode": 0}
    return kept | ({} if ASYNC_SCHEDULING in on else {"async_scheduling": False})
