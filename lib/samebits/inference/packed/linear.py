"""The layer that stands in for nn.Linear, and the choice of loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from samebits.core.bits.elements import as_words
from samebits.core.errors import InputError
from samebits.inference.packed import backends
from samebits.inference.packed.fused import FusedWeight
from samebits.inference.packed.weight import PackedWeight


class _Current(threading.local):
    def __init__(self) -> None:
        self.loop: int | None = None


# Per thread, so that concurrent calls cannot see each other's loop. torch.compile cannot trace a ContextVar.
_current = _Current()


class in_loop:
    """`with in_loop(i):` makes this thread's packed layers use their variant for loop i, counted from 0."""

    def __init__(self, loop: int) -> None:
        self._loop = loop
        self._outer: int | None = None

    def __enter__(self) -> None:
        self._outer, _current.loop = _current.loop, self._loop

    def __exit__(self, *exception: object) -> None:
        _current.loop = self._outer


class DequantizedWeight(nn.Module):
    """Holds a packed weight, and makes the dense matrix anew for each multiplication."""

    codes: torch.Tensor
    scale_bits: torch.Tensor
    zeros: torch.Tensor | None

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        self.dtype, self.columns, self.group_size = weight.dtype, weight.shape[1], weight.group_size
        self.register_buffer("codes", weight.codes.contiguous())
        self.register_buffer("scale_bits", _as_bits(weight.scales))
        self.register_buffer("zeros", None if weight.zeros is None else weight.zeros.contiguous())

    def dense(self) -> torch.Tensor:
        scales = self.scale_bits.view(self.dtype)
        return backends.dequantize(self.codes, scales, self.zeros, self.columns, self.group_size)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return F.linear(x, self.dense(), bias)


MODES: dict[str, Callable[[PackedWeight], nn.Module]] = {"dequantize": DequantizedWeight, "fused": FusedWeight}


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor as integers, so that model.half() cannot round it a second time."""
    return as_words(tensor.detach().contiguous())


def require_scaling(scaling: torch.Tensor, weight: PackedWeight) -> None:
    if not isinstance(scaling, torch.Tensor) or (scaling.shape, scaling.dtype) != (weight.shape[1:], weight.dtype):
        raise InputError(f"an input scaling must be a {weight.dtype} tensor of shape [{weight.shape[1]}]")
    if not (scaling.isfinite() & (scaling > 0)).all():
        raise InputError("an input scaling must be positive and finite")


class PackedLinear(nn.Module):
    """A linear layer with a packed weight.

    `weight` is one PackedWeight, or one for each loop. So is `input_scaling`, which multiplies the activation.

    The default mode dequantizes for the length of one call and runs the dense linear, so it gives exactly that layer's
    bytes. The fused mode is faster on few rows, and a row's bytes do not depend on its batch.
    """

    def __init__(
        self,
        weight: PackedWeight | Sequence[PackedWeight],
        bias: torch.Tensor | None = None,
        input_scaling: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
        *,
        mode: str = "dequantize",
    ) -> None:
        super().__init__()
        if mode not in MODES:
            raise InputError(f"the mode must be {' or '.join(MODES)}, not {mode!r}")
        self.mode = mode
        self.per_loop = not isinstance(weight, PackedWeight)
        weights = [weight] if isinstance(weight, PackedWeight) else list(weight)
        self.out_features, self.in_features = weights[0].shape
        scalings = input_scaling if isinstance(input_scaling, Sequence) else [input_scaling] * len(weights)
        if len(scalings) != len(weights):
            raise InputError(f"there are {len(scalings)} input scalings for {len(weights)} weights")
        self.variants = nn.ModuleList(map(MODES[mode], weights))
        for variant, packed, scaling in zip(self.variants, weights, scalings, strict=True):
            if scaling is not None:
                require_scaling(scaling, packed)
            variant.register_buffer("scaling_bits", None if scaling is None else _as_bits(scaling.to(packed.device)))
        self._by_loop = tuple(self.variants)  # indexing a ModuleList takes as long as a small kernel
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, weight = self.operands(x)
        return weight.multiply(x, self.bias)

    def operands(self, x: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Returns the scaled activation, and the module that holds the current loop's weight."""
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("packed layers are for inference only: call the model under torch.inference_mode()")
        loop = _current.loop if self.per_loop else 0
        if loop is None or not 0 <= loop < len(self._by_loop):
            raise RuntimeError(
                f"this layer has a weight for each of {len(self.variants)} loops, and the current loop is {loop}: "
                "call it inside `with samebits.in_loop(i):`"
            )
        weight: Any = self._by_loop[loop]
        scaling = weight.scaling_bits
        return x if scaling is None else x * scaling.view(weight.dtype), weight

    @property
    def weight(self) -> torch.Tensor:
        """Returns the matrix that the layer multiplies by, made anew. Some models read its dtype or its shape."""
        if self.per_loop or self.mode == "fused":
            raise AttributeError("weight")
        held: Any = self._by_loop[0]
        return held.dense() if held.scaling_bits is None else held.dense() * held.scaling_bits.view(held.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, mode={self.mode}"
