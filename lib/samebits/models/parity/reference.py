"""Runs the reference in the model's dtype, and in higher precision. The two differ by its rounding error."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samebits.core.bits.error_figures import rms
from samebits.core.bits.trees import map_leaves
from samebits.core.files.model_files import read_settings
from samebits.inference.checkpoints.configs import quantization_settings, read_format
from samebits.inference.checkpoints.grids import Grid
from samebits.models.looped import LoopedModel
from samebits.models.parity.activations import NoReference
from samebits.models.parity.quantizing import quantizers_of, quantizing
from samebits.models.parity.recorder import Recorder
from samebits.models.parity.routing import ROUTER, steered
from samebits.models.parity.taps import LOGITS, tapped
from samebits.models.parity.trace import Rows, Trace
from samebits.models.pretrained import load_causal_model
from samebits.models.saving import load_model


@dataclass(frozen=True)
class Script:
    """The tokens of each request. The last `decoded` are taken a step at a time, through the key-value cache."""

    requests: Sequence[Sequence[int]]
    decoded: int


@dataclass(frozen=True)
class Reference:
    rounded: Trace  # in the model's dtype
    precise: Trace  # in higher precision, with each site computed from the fed values before it
    # Like `precise`, with the quantizing that the checkpoint asks for. They hold only the sites that it changes.
    quantized: Sequence[Trace] = ()
    fed: Trace | None = None  # where that is not `rounded`
    without: Callable[[Collection[str]], Reference] | None = None  # runs it again, and leaves these sites unfed

    @property
    def feed(self) -> Trace:
        """The values that take the place of each site's own, on both sides."""
        return self.fed or self.rounded


def load_reference(folder: Path, device: str, dtype: torch.dtype) -> Any:
    """Returns transformers' dense model, with any quantized weights as samebits decodes them.

    For Ouro, which transformers lacks, it returns this library's plain model.
    """
    if read_settings(folder / "config.json").get("model_type") == "ouro":
        return load_model(folder, dtype).to(device)
    is_quantized = bool(quantization_settings(folder))
    if is_quantized and _rotates_activations(folder):
        raise NoReference("the checkpoint rotates its activations as it runs, which the reference cannot do")
    model = load_causal_model(str(folder), dtype, decode=is_quantized)
    model.set_experts_implementation("eager")  # the grouped GEMM takes neither every dtype nor every size
    return model.to(device)


def _rotates_activations(folder: Path) -> bool:
    """Returns whether the checkpoint has a rotation that is not already folded into its weights."""
    if not read_format(folder, folder.name).transformed:
        return False
    groups = (quantization_settings(folder)[0].get("transform_config") or {}).get("config_groups") or {}
    locations = {use.get("location") for group in groups.values() for use in group.get("apply", ())}
    return not locations or not locations <= {"weight_input", "weight_output"}


def run_reference(
    folder: Path,
    script: Script,
    device: str,
    dtype: torch.dtype,
    unfed: Collection[str] = (),
    fp8_cache: Grid | None = None,
) -> Reference:
    """Runs the script in the reference. `fp8_cache` is the grid of the engine's cache, if it has an FP8 one."""
    model = load_reference(folder, device, dtype)
    quantizers = quantizers_of(model, folder, fp8_cache)

    def run(feed: Trace | None = None) -> Trace:
        return _run(model, script, device, Recorder(feed))

    rounded = run()
    feed = {site: rows for site, rows in steered(rounded, dtype).items() if site not in unfed}
    if any(site.endswith(ROUTER) for site in rounded):
        # Some routers of transformers work in float32, and an engine's need not.
        rounded = {
            site: Rows(rows.places, rows.values.to(dtype)) if site.endswith(ROUTER) else rows
            for site, rows in run(feed).items()
        }
    quantized = []
    with widened(model, torch.float64 if dtype is torch.float32 else torch.float32):
        precise = run(feed)
        for other_way in quantizers.ways:
            with quantizing(quantizers, other_way):
                trace = run(feed)
            quantized.append({site: rows for site, rows in trace.items() if _differs(rows, precise[site])})
    return Reference(rounded, precise, quantized, feed, partial(_run_again, folder, script, device, dtype, fp8_cache))


def _run_again(
    folder: Path, script: Script, device: str, dtype: torch.dtype, fp8_cache: Grid | None, unfed: Collection[str]
) -> Reference:
    with suppress(torch.OutOfMemoryError):  # by now the engine has its own copy of the model on the GPU
        return run_reference(folder, script, device, dtype, unfed, fp8_cache)
    torch.cuda.empty_cache()
    return run_reference(folder, script, "cpu", dtype, unfed, fp8_cache)


def _differs(rows: Rows, precise: Rows) -> bool:
    """Returns whether two runs differ by more than the order of a GPU's atomic additions explains."""
    return bool(rms(rows.values - precise.values) > 64 * torch.finfo(precise.values.dtype).eps * rms(precise.values))


@torch.no_grad()
def _run(model: Any, script: Script, device: str, recorder: Recorder) -> Trace:
    sampled = script.decoded + 1
    for number, request in enumerate(script.requests):
        tokens = torch.tensor([request], device=device)
        places = torch.tensor([(number, position) for position in range(len(request))])
        is_looped = isinstance(model, LoopedModel)
        with tapped(model, partial(recorder.visit, places), model.config.loops if is_looped else 1):
            logits = model(tokens)[-1] if is_looped else model(tokens, use_cache=False, logits_to_keep=sampled).logits
        recorder.visit(places[-sampled:], LOGITS, logits[0, -sampled:], sampled)
    return recorder.finish()


@contextmanager
def widened(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Makes the model compute in `dtype`. Each operation widens its own weights, so the model is never held twice."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with _Widening(dtype):
            for name, module in list(model.named_modules()):
                if hasattr(module, "inv_freq") and hasattr(module, "config"):  # its constants were rounded to float32
                    model.set_submodule(name, type(module)(copy.deepcopy(module.config)).to(module.inv_freq.device))
            yield
    finally:
        torch.set_default_dtype(default)


class _Widening(TorchFunctionMode):
    """Casts every floating argument to one dtype. That also overrules a model's own casts to float32, as in norms."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return item.to(self._dtype) if item.is_floating_point() else item
            return self._dtype if isinstance(item, torch.dtype) and item.is_floating_point else item

        if func is torch.Tensor.float:
            return args[0].to(self._dtype)
        # Indexing needs no cast, and one would copy all the experts for each of them.
        if getattr(func, "__name__", "") not in ("__get__", "__getitem__", "data_ptr"):
            args, kwargs = map_leaves(widen, (args, kwargs))
        return func(*args, **(kwargs or {}))
