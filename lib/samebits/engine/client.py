"""The caller's end of the RPCs. `llm` is a `vllm.LLM` that was started with the worker extension."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import find_folder
from samebits.models.parity.trace import Rows, Trace, trace_from_bytes, trace_to_bytes

Folder = str | os.PathLike[str]


def call(llm: Any, name: str, **arguments: Any) -> dict[str, Any]:
    """Makes one RPC and returns its reply. A refusal is raised here, as the kind of error that it was in the worker."""
    reply = llm.collective_rpc(f"samebits_{name}", kwargs=arguments)[0]
    if "refused" in reply:
        raise (DamagedData if reply["damaged"] else InputError)(reply["refused"])
    return reply


def install_bundle(
    llm: Any,
    folder: Folder,
    *,
    compare: bool = False,
    mode: str = "dequantize",
    sha256: str | None = None,
    allow_diagnostic: bool = False,
) -> dict[str, Any]:
    """Verifies a bundle against the engine's model, and puts it in place of the dense projections for good."""
    _forget_prefixes(llm)
    loading = {"sha256": sha256, "allow_diagnostic": allow_diagnostic}
    return call(
        llm, "install_bundle", folder=_path(folder), compare=compare, mode=mode, cache_will_be_reset=True, **loading
    )


@dataclass
class Probes:
    """What `probes` recorded. It is filled in when the block ends."""

    trace: Trace = field(default_factory=dict)
    steps: int = 0
    replayed_steps: int = 0


@contextmanager
def probes(
    llm: Any, *, plain: bool = False, initial_state: Rows | None = None, attention: Trace | None = None,
    feed: Trace | None = None, tokens: Sequence[Sequence[int]] | None = None, twin: Folder | None = None,
    allow_diagnostic: bool = False, graphs: bool = False,
) -> Iterator[Probes]:  # fmt: skip
    """Records every site of what the engine runs inside the block. However that ends, the engine is as it was."""
    traces = {
        "initial_state": {"state": initial_state} if initial_state else None,
        "attention": attention,
        "feed": feed,
    }
    _forget_prefixes(llm)
    call(
        llm, "install_probes", plain=plain, graphs=graphs, cache_will_be_reset=True,
        tokens=tokens and [list(map(int, request)) for request in tokens],
        twin=twin and _path(twin), allow_diagnostic=allow_diagnostic,
        **{name: trace_to_bytes(trace) for name, trace in traces.items() if trace is not None},
    )  # fmt: skip
    result = Probes()
    try:
        yield result
    except BaseException:
        with suppress(Exception):  # the first error says more
            call(llm, "collect_probes")
            _forget_prefixes(llm)
        raise
    try:
        reply = call(llm, "collect_probes")
    finally:
        _forget_prefixes(llm)
    result.trace = trace_from_bytes(reply["trace"])
    result.steps, result.replayed_steps = reply["steps"], reply["replayed_steps"]


def _forget_prefixes(llm: Any) -> None:
    if llm.llm_engine.vllm_config.cache_config.enable_prefix_caching and not llm.reset_prefix_cache():
        raise InputError("the engine has requests running, so its prefix cache cannot be reset")


def _path(folder: Folder) -> str:
    """Returns an absolute path, since the worker may have another working directory."""
    return str(find_folder(folder).resolve())
