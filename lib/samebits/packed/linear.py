"""The layer that stands in for nn.Linear, and the choice of loop."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import nn

from samebits.bits.elements import word_dtype
from samebits.errors import InputError
from samebits.packed import backends
from samebits.packed.weight import PackedWeight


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


class _Variant(nn.Module):
    codes: torch.Tensor
    scale_bits: torch.Tensor
    zeros: torch.Tensor | None
    scaling_bits: torch.Tensor | None

    def __init__(self, weight: PackedWeight, scaling: torch.Tensor | None) -> None:
        super().__init__()
        self.dtype, self.columns, self.group_size = weight.dtype, weight.shape[1], weight.group_size
        self.register_buffer("codes", weight.codes.contiguous())
        # Held as integers, so that model.half() cannot round them a second time.
        self.register_buffer("scale_bits", weight.scales.detach().contiguous().view(word_dtype(weight.dtype)))
        self.register_buffer("zeros", None if weight.zeros is None else weight.zeros.contiguous())
        if scaling is not None:
            require_scaling(scaling, weight)
            scaling = scaling.detach().to(weight.device).contiguous().view(word_dtype(weight.dtype))
        self.register_buffer("scaling_bits", scaling)

    def operands(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.scaling_bits is not None:
            x = x * self.scaling_bits.view(self.dtype)
        scales = self.scale_bits.view(self.dtype)
        return x, backends.dequantize(self.codes, scales, self.zeros, self.columns, self.group_size)


def require_scaling(scaling: torch.Tensor, weight: PackedWeight) -> None:
    if not isinstance(scaling, torch.Tensor) or (scaling.shape, scaling.dtype) != (weight.shape[1:], weight.dtype):
        raise InputError(f"an input scaling must be a {weight.dtype} tensor of shape [{weight.shape[1]}]")
    if not (scaling.isfinite() & (scaling > 0)).all():
        raise InputError("an input scaling must be positive and finite")


class PackedLinear(nn.Module):
    """Dequantizes for the length of one call and runs the dense linear, so it gives that layer's very bytes.

    `weight` is one PackedWeight, or one for each loop. So is `input_scaling`, which multiplies the activation.
    """

    def __init__(
        self,
        weight: PackedWeight | Sequence[PackedWeight],
        bias: torch.Tensor | None = None,
        input_scaling: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    ) -> None:
        super().__init__()
        self.per_loop = not isinstance(weight, PackedWeight)
        weights = [weight] if isinstance(weight, PackedWeight) else list(weight)
        self.out_features, self.in_features = weights[0].shape
        scalings = input_scaling if isinstance(input_scaling, Sequence) else [input_scaling] * len(weights)
        if len(scalings) != len(weights):
            raise InputError(f"there are {len(scalings)} input scalings for {len(weights)} weights")
        self.variants = nn.ModuleList(map(_Variant, weights, scalings))
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(*self.operands(x), self.bias)

    def operands(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The scaled activation and the dense weight of the current loop."""
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("packed layers are for inference only: call the model under torch.inference_mode()")
        loop = _current.loop if self.per_loop else 0
        if loop is None or not 0 <= loop < len(self.variants):
            raise RuntimeError(
                f"this layer has a weight for each of {len(self.variants)} loops, and the current loop is {loop}: "
                "call it inside `with samebits.in_loop(i):`"
            )
        return cast(_Variant, self.variants[loop]).operands(x)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
