"""The named RPCs, for `worker_extension_cls`. They take and return plain values, and tensors travel as bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import find_folder
from samebits.core.machine import vllm_setup
from samebits.engine import ouro, packed
from samebits.engine.probing import ProbeSession, loops_of, plain_operations
from samebits.inference.bundles.loading import Bundle, load_bundle
from samebits.models.parity.recorder import Recorder
from samebits.models.parity.taps import first_site, is_attention
from samebits.models.parity.trace import trace_from_bytes, trace_to_bytes

ouro.register()  # a worker in a process of its own imports this module before it loads the model
Reply = dict[str, Any]
_SUPPLIED = "plain torch from samebits, not vLLM's"


def _rpc(call: Callable[..., Reply]) -> Callable[..., Reply]:
    """Turns a refusal into a reply, so that its kind reaches the caller and no executor takes it for a crash."""

    @wraps(call)
    def answer(*arguments: Any, **options: Any) -> Reply:
        try:
            return call(*arguments, **options)
        except (InputError, DamagedData, OSError) as error:
            return {"refused": str(error), "damaged": isinstance(error, DamagedData)}

    return answer


class WorkerExtension:
    _samebits_session: ProbeSession | None = None

    @_rpc
    def samebits_describe(self: Any) -> Reply:
        model, config = self.get_model(), self.vllm_config
        backends = {layer.attn_backend.get_name() for layer in model.modules() if hasattr(layer, "attn_backend")}
        supplied = getattr(self, "supplies_attention", False)
        return {
            "vllm": vllm_setup.installed_version(),
            "model": type(model).__name__,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "attention": _SUPPLIED if supplied else ", ".join(sorted(backends)),
        } | _kernels(model, supplied)

    @_rpc
    def samebits_install_bundle(
        self: Any,
        folder: str,
        compare: bool = False,
        mode: str = "dequantize",
        cache_will_be_reset: bool = False,
        **loading: Any,
    ) -> Reply:
        _require_changeable(self, cache_will_be_reset)
        if _has_graphs(self):
            raise InputError("the engine has captured graphs, which would keep the dense weights: use enforce_eager")
        bundle = _load(self, folder, loading)
        pairs = packed.matched(self.get_model(), bundle, loops_of(self))
        reply: Reply = {"sha256": bundle.sha256, "card_bytes_before": _gpu_bytes(self)}
        if compare:
            reply["weights"] = packed.compare(pairs)
        return reply | packed.install(pairs, mode) | {"card_bytes_after": _gpu_bytes(self)}

    @_rpc
    def samebits_install_probes(
        self: Any, plain: bool = False, initial_state: bytes | None = None, attention: bytes | None = None,
        feed: bytes | None = None, tokens: list[list[int]] | None = None, twin: str | None = None,
        graphs: bool = False, cache_will_be_reset: bool = False, **loading: Any,
    ) -> Reply:  # fmt: skip
        _require_changeable(self, cache_will_be_reset)
        if graphs and (not hasattr(self, "site_copies") or any((plain, initial_state, attention, feed, twin))):
            raise InputError("graphs can only be recorded, and only in an engine started with graph_sizes")
        model, loops, substitutes = self.get_model(), loops_of(self), {}
        if attention is not None:
            substitutes = {site: rows for site, rows in trace_from_bytes(attention).items() if is_attention(site)}
            if not substitutes:
                raise InputError("the trace given as `attention` holds no attention output")
        if initial_state is not None:
            (substitutes[first_site(loops)],) = trace_from_bytes(initial_state).values()
        vocabulary = self.vllm_config.model_config.get_vocab_size()
        if not all(0 <= token < vocabulary for request in tokens or [] for token in request):
            raise InputError(f"`tokens` must be from 0 to {vocabulary - 1}")
        changes = [plain_operations(model)] if plain else []
        if twin is not None:
            changes.append(packed.as_dense_twin(packed.matched(model, _load(self, twin, loading), loops)))
        recorder = Recorder(None if feed is None else trace_from_bytes(feed), substitutes)
        self._samebits_session = ProbeSession(self, recorder, tokens, graphs, changes)
        return {}

    @_rpc
    def samebits_collect_probes(self: Any) -> Reply:
        session, self._samebits_session = self._samebits_session, None
        if session is None:
            raise InputError("no probes are installed")
        trace = trace_to_bytes(session.collect())
        return {"trace": trace, "steps": session.steps, "replayed_steps": session.replayed_steps}


def _kernels(model: torch.nn.Module, supplied: bool) -> dict[str, str]:
    """Returns the kernels that vLLM chose for its quantized `projections` and for its `experts`, if it has any."""
    chosen: dict[str, set[str]] = {"projections": set(), "experts": set()}
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if experts := getattr(getattr(method, "moe_kernel", None), "fused_experts", None):
            chosen["experts"].add(_SUPPLIED if supplied else type(experts).__name__)
        for holder in (method, getattr(layer, "scheme", None)):
            kinds = {type(member).__name__ for member in getattr(holder, "__dict__", {}).values()}
            chosen["projections"] |= {kind for kind in kinds if kind.endswith("LinearKernel")}
    return {part: ", ".join(sorted(names)) for part, names in chosen.items() if names}


def _require_changeable(worker: Any, cache_will_be_reset: bool) -> None:
    config = worker.vllm_config
    if (ranks := config.parallel_config.world_size_across_dp) > 1:
        raise InputError(f"the engine is sharded over {ranks} ranks, and samebits needs it on one")
    if config.compilation_config.mode and not config.model_config.enforce_eager:
        raise InputError("the engine has compiled its model, which would ignore the change: use enforce_eager")
    if worker._samebits_session is not None:
        raise InputError("probes are installed: collect them first")
    if config.cache_config.enable_prefix_caching and not cache_will_be_reset:
        raise InputError(
            "the prefix cache would mix old and new: reset it around this call, and say cache_will_be_reset"
        )


def _has_graphs(worker: Any) -> bool:
    manager = worker.model_runner.cudagraph_manager
    return manager is not None and manager.needs_capture()


def _load(worker: Any, folder: str, loading: dict[str, Any]) -> Bundle:
    source = worker.vllm_config.model_config
    if worker.vllm_config.load_config.load_format == "dummy":
        raise InputError("the engine holds dummy weights, so no bundle is bound to it")
    is_folder = Path(source.model).is_dir()
    return load_bundle(folder, find_folder(source.model, None if is_folder else source.revision), **loading)


def _gpu_bytes(worker: Any) -> int | None:
    if worker.device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()
