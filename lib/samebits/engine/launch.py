"""Starts an engine that can be probed: one rank, loopback only, and no usage reports."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from samebits.core.errors import InputError
from samebits.core.files.model_files import find_folder, read_settings
from samebits.core.machine import vllm_setup

EXTENSION = "samebits.engine.extension.WorkerExtension"
GRAPH_TOKENS = "samebits_graph_tokens"  # in `additional_config`: the largest step that probes are captured for


def import_vllm(device: str) -> Any:
    """Imports vLLM, set up for `device`, and returns it."""
    if problem := vllm_setup.why_unusable():
        raise InputError(problem)
    os.environ.update(vllm_setup.environment_for(device))
    import torch
    import vllm
    from vllm.platforms import current_platform

    if not hasattr(torch.accelerator, "empty_host_cache"):  # torch 2.11; vLLM calls it as an engine shuts down
        vars(torch.accelerator)["empty_host_cache"] = getattr(torch._C, "_host_emptyCache", lambda: None)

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
    **arguments: Any,
) -> Iterator[Any]:
    """Yields a `vllm.LLM`, to which `arguments` go. It is eager, unless `graph_sizes` lists steps to capture.

    By default it runs in this process. Requests that are added together are then always batched together, so two runs
    have equal shapes.
    """
    folder = find_folder(model, with_tokenizer=True)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(own_process))
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = str(int(bool(graph_sizes)))
    vllm = import_vllm(device)
    from samebits.engine import ouro

    ouro.register()
    # vLLM would start another interpreter, only to import the model's class and look at it.
    for name in read_settings(folder / "config.json").get("architectures") or []:
        if name in vllm.ModelRegistry.models:
            vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
    settings: dict[str, Any] = {
        "worker_extension_cls": EXTENSION, "enforce_eager": not graph_sizes, "enable_prefix_caching": False,
        "async_scheduling": False, "max_model_len": 256, "max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 27,
    }  # fmt: skip
    if device == "cpu":
        settings |= {
            "worker_cls": "samebits.engine.cpu_worker.TorchAttentionWorker",
            "compilation_config": {"custom_ops": ["none"]},
        }
    else:
        # vLLM refuses to start unless this share of the GPU is free, though the cache's size is given.
        settings |= {"gpu_memory_utilization": 0.02, **_available_kernels()}
    if graph_sizes:
        graphs = {"mode": 0, "cudagraph_mode": "FULL_AND_PIECEWISE"}
        settings |= {
            "worker_cls": "samebits.engine.graph_worker.ProbedGraphWorker",
            "additional_config": {GRAPH_TOKENS: max(graph_sizes)},
            "compilation_config": graphs | {"cudagraph_capture_sizes": sorted(graph_sizes)},
        }
    llm = vllm.LLM(str(folder), **settings | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _available_kernels() -> dict[str, Any]:
    """Returns settings that skip the slow warm-up of every kernel size, and avoid FlashAttention if it is absent."""
    import torch
    import vllm.vllm_flash_attn  # noqa: F401 (registers its ops)

    has_flash_attention = hasattr(torch.ops._vllm_fa2_C, "varlen_fwd")
    no_warmup = {"kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}}
    return no_warmup | ({} if has_flash_attention else {"attention_backend": "TRITON_ATTN"})
