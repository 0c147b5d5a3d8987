"""Starts an engine that can be probed: one rank, loopback only, and no usage reports."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

from samebits.core.errors import InputError
from samebits.core.files.model_files import find_folder, read_settings
from samebits.core.machine import vllm_setup

EXTENSION = "samebits.engine.extension.WorkerExtension"
GRAPH_TOKENS = "samebits_graph_tokens"  # in `additional_config`: the largest step that probes are captured for
# `running_engine` overwrites this variable. Without it, vLLM chooses by the model.
_USERS_GRAPH_CHOICE = {name: value for name, value in os.environ.items() if name == "VLLM_USE_BREAKABLE_CUDAGRAPH"}


def import_vllm(device: str) -> Any:
    """Imports vLLM, set up for `device`, and returns it."""
    if problem := vllm_setup.why_unusable():
        raise InputError(problem)
    os.environ.update(vllm_setup.environment_for(device))
    import vllm
    from vllm.platforms import current_platform

    from samebits.engine import older_torch

    older_torch.supply_missing()
    if current_platform.is_cpu() != (device == "cpu"):
        raise InputError(f"this process has already set vLLM up for another device than {device}")
    return vllm


@contextmanager
def running_engine(
    model: str | os.PathLike[str],
    device: str,
    *,
    graph_sizes: Sequence[int] = (),
    own_process: bool = False,
    greedy: bool = False,
    **arguments: Any,
) -> Iterator[Any]:
    """Yields a `vllm.LLM`, to which `arguments` go. It is eager, unless `graph_sizes` lists steps to capture.

    By default it runs in this process. Requests that are added together are then always batched together, so two runs
    have equal shapes. An engine in this process that will only be given `greedy` requests starts sooner.
    """
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = str(int(bool(graph_sizes)))
    settings: dict[str, Any] = {
        "enforce_eager": not graph_sizes, "enable_prefix_caching": False, "async_scheduling": False,
        "max_model_len": 256, "max_num_seqs": 8,
    }  # fmt: skip
    if graph_sizes:
        graphs = {"mode": 0, "cudagraph_mode": "FULL_AND_PIECEWISE"}
        settings |= {
            "worker_cls": "samebits.engine.graph_worker.ProbedGraphWorker",
            "additional_config": {GRAPH_TOKENS: max(graph_sizes)},
            "compilation_config": graphs | {"cudagraph_capture_sizes": sorted(graph_sizes)},
        }
    with _started(model, device, own_process, greedy, settings | arguments) as llm:
        yield llm


@contextmanager
def serving_engine(model: str | os.PathLike[str], device: str, **arguments: Any) -> Iterator[Any]:
    """Yields a `vllm.LLM` in this process, with vLLM's own defaults for all but its sizes.

    It keeps its counters and its routers' choices, and can be told what to sample.
    """
    os.environ.pop("VLLM_USE_BREAKABLE_CUDAGRAPH", None)
    os.environ.update(_USERS_GRAPH_CHOICE)
    import_vllm(device)
    from samebits.engine.served.recording import recording_routes

    # Graphs are captured for up to twice `max_num_seqs` tokens. -1 is the longest request that the cache can hold.
    sizes = {"max_num_seqs": 32, "max_model_len": -1} | ({"block_size": 32} if device == "cpu" else {})
    needed = {"enable_trace_replay": True, "disable_log_stats": False, "cudagraph_metrics": True}
    with ExitStack() as stack:
        with recording_routes():
            started = _started(model, device, own_process=False, greedy=True, arguments=sizes | arguments | needed)
            llm = stack.enter_context(started)
        yield llm


@contextmanager
def _started(
    model: str | os.PathLike[str], device: str, own_process: bool, greedy: bool, arguments: dict[str, Any]
) -> Iterator[Any]:
    folder = find_folder(model, with_tokenizer=True)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(own_process))
    vllm = import_vllm(device)
    from samebits.engine import ouro

    ouro.register()
    # vLLM would start another interpreter, only to import the model's class and look at it.
    for name in read_settings(folder / "config.json").get("architectures") or []:
        if name in vllm.ModelRegistry.models:
            vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
    settings: dict[str, Any] = {"worker_extension_cls": EXTENSION, "kv_cache_memory_bytes": 1 << 27}
    settings["kernel_config"] = {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}  # of every size: slow
    if device == "cpu":
        settings["worker_cls"] = "samebits.engine.cpu_worker.TorchAttentionWorker"
        if isinstance(compilation := arguments.get("compilation_config", {}), dict):
            arguments = arguments | {"compilation_config": {"custom_ops": ["none"]} | compilation}
    else:
        # vLLM refuses to start unless this share of the GPU is free, though the cache's size is given.
        settings |= {"gpu_memory_utilization": 0.02, **_available_kernels()}
    # The sampler's warm-up builds the kernel for top-k and top-p. That is slow, and the wheel has none for a CPU.
    warm_up = "vllm.v1.worker.gpu.model_runner.GPUModelRunner._dummy_sampler_run"
    try:
        with patch(warm_up) if greedy else nullcontext():
            llm = vllm.LLM(str(folder), **settings | arguments)
    except Exception:
        with suppress(Exception):  # its process groups would stand in the way of the next engine
            vllm.distributed.cleanup_dist_env_and_memory()
        raise
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _available_kernels() -> dict[str, Any]:
    """Returns settings that avoid FlashAttention if it is absent."""
    import torch
    import vllm.vllm_flash_attn  # noqa: F401 (registers its ops)

    has_flash_attention = hasattr(torch.ops._vllm_fa2_C, "varlen_fwd")
    return {} if has_flash_attention else {"attention_backend": "TRITON_ATTN"}
