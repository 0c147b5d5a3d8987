"""Runs a formula in float64 with the rounding errors of a narrower type, to measure how far those move its answer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.core.bits.trees import tensors_in
from samebits.harness.interception import Interception, Operation
from samebits.harness.scenario import Function

# The operations that round. Those that only move, select or compare values are exact in any type.
_ARITHMETIC = frozenset(
    """add sub rsub mul div pow addcmul addcdiv lerp reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos
    tanh erf sigmoid silu gelu softplus log_sigmoid_forward mm bmm addmm baddbmm mv dot convolution sum mean var cumsum
    prod cumprod index_add scatter_add logsumexp logaddexp _softmax _safe_softmax _log_softmax
    linalg_vector_norm""".split()  # noqa: SIM905
)
_EXPONENTIALS = ("exp", "exp2", "sigmoid", "softplus", "_softmax", "_safe_softmax")
_FLOAT32_ROUNDING = 2.0**-23
_ROOM_FOR_LONG_SUMS = 128  # a float32 sum has no wider accumulator, so its error grows with its length


@dataclass(frozen=True)
class Precision:
    """How exactly a correct kernel may work."""

    rounding: float  # the largest relative error of one step
    smallest_normal: float
    largest: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> Precision:
        limits = torch.finfo(dtype)
        return cls(limits.eps / 2 * (_ROOM_FOR_LONG_SUMS if dtype.itemsize >= 4 else 1), limits.tiny, limits.max)


def working_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    """Returns the coarsest type among the tensors that kernels compute in. FP8 is only stored."""
    dtypes = {tensor.dtype.to_real() for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}
    return max(
        (dtype for dtype in dtypes if dtype.itemsize > 1),
        key=lambda dtype: torch.finfo(dtype).eps,
        default=torch.float32,
    )


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a floating tensor as contiguous float64, and any other as it is."""
    if tensor.is_complex():
        return tensor.to(torch.complex128).contiguous()
    return tensor.double().contiguous() if tensor.is_floating_point() else tensor


class RoundingNoise(Interception):
    """Nudges each input and the result of each arithmetic step, by up to `strength` roundings.

    What derives from the narrow inputs is nudged as `dtype` rounds. The rest is nudged as float32 rounds, since that is
    what a kernel keeps for such things as rotary angles.
    """

    def __init__(self, dtype: torch.dtype, strength: float, seed: int) -> None:
        super().__init__()
        self._dtype, self._precision, self._strength, self._seed = dtype, Precision.of(dtype), strength, seed
        self._narrow: WeakSet[torch.UntypedStorage] = WeakSet()
        self._generators: dict[torch.device, torch.Generator] = {}
        self.left_float64 = False  # whether an exponential overflowed even there, which makes the formula itself wrong
        self.overflowed = False  # whether a narrow intermediate went beyond the range of `dtype`

    def around(self, formula: Function, dtypes: list[torch.dtype]) -> Function:
        """Returns the formula with noise. It takes widened inputs, whose tensors had these dtypes."""
        floating = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
        narrow = [dtype for dtype in floating if torch.finfo(dtype).eps >= torch.finfo(self._dtype).eps] or floating

        def noisy(*inputs: Any) -> Any:
            for tensor, dtype in zip(tensors_in(inputs), dtypes, strict=True):
                if dtype in narrow:
                    self._narrow.add(tensor.untyped_storage())
                self._nudge(tensor)
            with sdpa_kernel(SDPBackend.MATH), self:  # so that attention's scores are a step of their own
                return formula(*inputs)

        return noisy

    def intercept(self, func: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        is_narrow = any(tensor.untyped_storage() in self._narrow for tensor in tensors_in((args, kwargs)))
        for tensor in tensors_in(result):
            if is_narrow:
                self._narrow.add(tensor.untyped_storage())
            if (name := func.overloadpacket.__name__.rstrip("_")) in _ARITHMETIC:
                self._nudge(tensor, may_underflow=name in _EXPONENTIALS)
                self.left_float64 = self.left_float64 or (name in _EXPONENTIALS and bool(tensor.isinf().any()))
        return result

    def _nudge(self, tensor: torch.Tensor, may_underflow: bool = False) -> None:
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        if not values.is_floating_point() or values.element_size() < 4 or not values.numel():
            return
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self._seed)
        rounding, size = self._precision.rounding, values.abs().nan_to_num_(0, 0, 0)
        if tensor.untyped_storage() not in self._narrow:
            rounding = min(rounding, _FLOAT32_ROUNDING)
        else:
            self.overflowed = self.overflowed or bool(size.max() > self._precision.largest)
            size = size.clamp(min=self._precision.smallest_normal) * (size > 0)
        noise = torch.empty_like(size, dtype=torch.float32).uniform_(-1, 1, generator=self._generators[values.device])
        values.addcmul_(size, noise, value=rounding * self._strength)
        if (
            may_underflow and not tensor.is_complex()
        ):  # what a kernel flushes to zero ties, so its order must not be relied on
            values.add_(noise.abs_().double(), alpha=self._precision.smallest_normal * self._precision.rounding).abs_()
