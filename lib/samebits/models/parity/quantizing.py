"""Makes the reference round what a quantized checkpoint asks an engine to round, to measure what that costs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samebits.inference.architecture import Loading
from samebits.inference.checkpoints.configs import quantization_settings
from samebits.inference.checkpoints.formats import Checkpoint, read_checkpoint
from samebits.inference.checkpoints.grids import FP8, Grid
from samebits.inference.checkpoints.layouts import WHOLE
from samebits.inference.checkpoints.names import aliases, with_llama_names
from samebits.inference.packed.weight import WEIGHT_DTYPES
from samebits.models.parity.activations import Activations, AskedActivations, rounded_to

_PRODUCTS = (nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.bmm, torch.addmm)
_OF_AN_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate|up|down)_proj")
_FUSED = ((re.compile(r"\.[qkv]_proj$"), ".qkv_proj"), (re.compile(r"\.(gate|up)_proj$"), ".gate_up_proj"))
_WEIGHT_SCALES = ("scales", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")
_CACHE_SCALE = re.compile(r".*?\.(\d+)\..*\.([qkv])_scale")


@dataclass
class _Input:
    """The input of one kernel."""

    asked: Activations
    peak: float = 0  # of all that it has rounded

    def round(self, values: torch.Tensor, other_way: bool) -> torch.Tensor:
        asked = self.asked
        if asked.block[0] == WHOLE and not asked.static_range:
            self.peak = max(self.peak, float(values.abs().max()))
            if other_way:  # an engine has one scale for all the requests of a batch, and for all experts
                asked = replace(asked, static_range=(-self.peak, self.peak))
        return asked.round(values.float(), other_way).to(values.dtype)


_E5M2 = Grid("E5M2", 8, exponent_bits=5, largest=57344, finest=2**-16)
# By vLLM's name for the cache's type. Eight bits with a scale for each token and head are no coarser than E4M3.
CACHE_GRIDS = {"fp8_e5m2": _E5M2} | dict.fromkeys(("fp8", "fp8_e4m3", "fp8_per_token_head", "int8_per_token_head"), FP8)


@dataclass
class _Quantizer:
    """What happens to the operands of one matrix product."""

    input: _Input | None
    # Where a kernel has one scale for matrices that were stored with several: theirs, from the top, and the kernel's.
    own_scales: list[float] = field(default_factory=list)
    shared_scale: float = 0
    scale_error: float = 0  # the most that a 16-bit kernel changes the scales by, if they are stored in another type

    @property
    def requantizes(self) -> bool:
        return any(scale != self.shared_scale for scale in self.own_scales)

    @property
    def leaves_a_choice(self) -> bool:
        rounds_weights = self.requantizes or self.scale_error > 0
        return rounds_weights or (self.input is not None and self.input.asked.leaves_a_choice)

    def as_loaded(self, weight: torch.Tensor, other_way: bool) -> torch.Tensor:
        if weight.ndim != 2 or not self.requantizes:
            return weight.float() * (1 + self.scale_error) if other_way and self.scale_error else weight
        # vLLM goes by way of float16, which can tip all the weights that have one mantissa up or down.
        slack = 2**-10 if other_way else -(2**-10)
        parts = [
            rounded_to(FP8, rounded_to(FP8, part / scale) * (scale / self.shared_scale * (1 + slack)))
            for part, scale in zip(weight.float().chunk(len(self.own_scales)), self.own_scales, strict=True)
        ]
        return torch.cat(parts) * self.shared_scale


@dataclass(frozen=True)
class Quantizers:
    """It is false if an engine has nothing to round beyond its dtype."""

    by_weight: dict[int, _Quantizer]  # by the address of the matrix in the reference
    cache_scales: dict[tuple[int, str], float] | None  # by layer and by q, k or v; None unless the cache is FP8
    cache_grid: Grid

    def __bool__(self) -> bool:
        return self.cache_scales is not None or any(one.input or one.requantizes for one in self.by_weight.values())

    @property
    def ways(self) -> tuple[bool, ...]:
        """The values of `other_way` that give different results."""
        if any(one.leaves_a_choice for one in self.by_weight.values()):
            return (False, True) if self else (True,)
        return (False,) if self else ()


def quantizers_of(model: nn.Module, folder: Path, fp8_cache: Grid | None = None) -> Quantizers:
    """Returns what the checkpoint in `folder` asks for. `model` is its reference, and must not be moved afterwards."""
    if not (settings := quantization_settings(folder)):
        return Quantizers({}, {} if fp8_cache else None, fp8_cache or FP8)
    checkpoint = read_checkpoint(folder)
    cache_scales = None
    if fp8_cache or checkpoint.format.cache_scales or settings[0].get("kv_cache_scheme"):
        found = filter(None, map(_CACHE_SCALE.fullmatch, checkpoint.dense))
        cache_scales = {(int(one[1]), one[2]): float(checkpoint.dense[one[0]].read().float().max()) for one in found}
    return Quantizers(_by_weight(model, checkpoint), cache_scales, fp8_cache or FP8)


def _by_weight(model: nn.Module, checkpoint: Checkpoint) -> dict[int, _Quantizer]:
    asked = AskedActivations(checkpoint)
    activations: dict[str, list[Activations]] = defaultdict(list)  # by the kernel's input
    scales: dict[str, dict[str, float]] = defaultdict(dict)  # by the kernel's matrix
    for module in checkpoint:
        scheme = checkpoint.format.scheme_for(aliases(module), None) or checkpoint.format.schemes[0]
        if rounding := asked.of(module, scheme):
            activations[_input_of(module)].append(rounding)
        if scheme.grid is FP8 and scheme.block == (WHOLE, WHOLE):
            scales[_fused(module)][module] = float(checkpoint[module].scales)
    joined = {name: _Input(reduce(Activations.joined, several)) for name, several in activations.items()}
    quantizers: dict[int, _Quantizer] = {}
    for module, weight in _weights(model, list(checkpoint)):
        quantizer = quantizers.setdefault(weight.data_ptr(), _Quantizer(joined.get(_input_of(module))))
        if not quantizer.input and _has_finer_scales(checkpoint, module, weight.dtype):
            quantizer.scale_error = torch.finfo(weight.dtype).eps / 2
        if together := scales.get(_fused(module)):
            quantizer.own_scales.append(together[module])
            quantizer.shared_scale = max(together.values())
    return quantizers


def _has_finer_scales(checkpoint: Checkpoint, module: str, dtype: torch.dtype) -> bool:
    """Returns whether `dtype` cannot hold the module's scales, as bfloat16 cannot hold GPTQ's float16 ones."""
    stored = filter(None, (checkpoint.files.tensors.get(f"{module}.{part}") for part in _WEIGHT_SCALES))
    return any(one.dtype in WEIGHT_DTYPES and torch.finfo(one.dtype).eps < torch.finfo(dtype).eps for one in stored)


def _fused(module: str) -> str:
    """Returns the name of the matrix of which an engine makes this module a part."""
    return reduce(lambda name, fusion: fusion[0].sub(fusion[1], name), _FUSED, with_llama_names(module))


def _input_of(module: str) -> str:
    """Returns one name for all modules whose input an engine quantizes together, as it does for all experts."""
    return re.sub(r"(?<=experts)\.\d+", "", _fused(module))


def _weights(model: nn.Module, modules: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the matrix that holds each stored module in the model. An expert's gate comes before its up."""
    places: dict[str, tuple[str, int | slice]] = {}
    for module in sorted(modules, key=with_llama_names):
        if expert := _OF_AN_EXPERT.fullmatch(with_llama_names(module)):
            places[module] = f"{expert[1]}.{'down' if expert[3] == 'down' else 'gate_up'}_proj", int(expert[2])
        else:
            places[module] = f"{module}.weight", slice(None)
    loading = Loading(model, {name for name, _ in places.values()})
    for module, (name, index) in places.items():
        if name in loading.renamed:  # the reference leaves out parts such as a vision tower
            yield module, loading.state[loading.renamed[name]][index]


@contextmanager
def quantizing(quantizers: Quantizers, other_way: bool = False) -> Iterator[None]:
    """Makes the reference quantize inside the block. `other_way` changes what is left to the engine."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

    with ExitStack() as changes:
        if (scales := quantizers.cache_scales) is not None:
            find, attend = attentions.get_interface, partial(_attend_in_fp8, quantizers.cache_grid, scales)
            changes.enter_context(
                patch.object(attentions, "get_interface", lambda *given: partial(attend, find(*given)))
            )
        changes.enter_context(_Quantizing(quantizers.by_weight, other_way))
        yield


def _attend_in_fp8(
    grid: Grid,
    scales: dict[tuple[int, str], float],
    attend: Callable[..., Any],
    module: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Attends as a kernel on an FP8 cache may: with its queries in FP8 too."""

    def rounded(letter: str, values: torch.Tensor) -> torch.Tensor:
        scale = scales.get((module.layer_idx, letter)) or scales.get((module.layer_idx, "k"), 1.0)
        return (rounded_to(grid, values.float() / scale) * scale).to(values.dtype)

    return attend(module, *map(rounded, "qkv", arguments), *arguments[3:], **options)


class _Quantizing(TorchFunctionMode):
    """Finds the products by their weights, since stacked experts have no module to hook."""

    def __init__(self, by_weight: dict[int, _Quantizer], other_way: bool) -> None:
        super().__init__()
        self._by_weight, self._other_way = by_weight, other_way

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = int(func is torch.addmm)
        if func in _PRODUCTS and len(args) > first + 1:
            values, weight = args[first : first + 2]
            if quantizer := self._by_weight.get(weight.data_ptr()):
                if quantizer.input and values.numel():
                    values = quantizer.input.round(values, self._other_way)
                weight = quantizer.as_loaded(weight, self._other_way).to(values.dtype)
                args = (*args[:first], values, weight, *args[first + 2 :])
        return func(*args, **(kwargs or {}))
