"""Runs the reference twice: in the model's dtype, and in higher precision. They differ by its rounding error."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samebits.core.bits.trees import map_leaves
from samebits.core.files.model_files import read_settings
from samebits.inference.checkpoints.configs import quantization_settings
from samebits.models.looped import LoopedModel
from samebits.models.parity.recorder import Recorder
from samebits.models.parity.taps import LOGITS, tapped
from samebits.models.parity.trace import Trace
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
    precise: Trace  # in higher precision, with each site computed from the rounded values before it


def load_reference(folder: Path, device: str, dtype: torch.dtype) -> Any:
    """Returns transformers' dense model, with any quantized weights as samebits decodes them.

    For Ouro, which transformers lacks, it returns this library's plain model.
    """
    if read_settings(folder / "config.json").get("model_type") == "ouro":
        return load_model(folder, dtype).to(device)
    model = load_causal_model(str(folder), dtype, decode=bool(quantization_settings(folder)))
    model.set_experts_implementation("eager")  # the grouped GEMM takes neither every dtype nor every size
    return model.to(device)


def run_reference(folder: Path, script: Script, device: str, dtype: torch.dtype) -> Reference:
    model = load_reference(folder, device, dtype)
    rounded = _run(model, script, device, Recorder())
    with _widened(model, torch.float64 if dtype is torch.float32 else torch.float32):
        return Reference(rounded, _run(model, script, device, Recorder(feed=rounded)))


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
def _widened(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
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
        if getattr(func, "__name__", "") != "__get__":
            args, kwargs = map_leaves(widen, (args, kwargs))
        return func(*args, **(kwargs or {}))
