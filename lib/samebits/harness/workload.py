"""What a benchmark computes, in a form that outlasts edits to its kernel and tells other kernels from it."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field

from samebits.core.bits.elements import as_words
from samebits.core.bits.seeded import Seeded
from samebits.core.bits.trees import leaves, tensors_in
from samebits.core.files.documents import Number

_SAMPLED = 32
# A faster kernel may round differently, which moves every float a little and can flip a few integers.
_ROUNDING, _SHARE_OF_FLIPS = 0.05, 0.25
_Float32 = Annotated[Number, Field(gt=-1e39, lt=1e39)]


@dataclass(frozen=True, kw_only=True)
class Workload:
    contract: str | None
    inputs: tuple[str, ...]  # each tensor's dtype and shape, and each plain number
    outputs: tuple[str, ...]
    values: tuple[tuple[_Float32, ...], ...] | None  # a sample of each output; None if they do not identify the work

    @classmethod
    def of(cls, inputs: Any, output: Any, contract: str | None = None) -> Workload:
        """A contract's name stands for the values, since it fixes them whichever inputs samebits draws."""
        values = None if contract else tuple(map(_sample, tensors_in(output)))
        return cls(contract=contract, inputs=_describe(inputs), outputs=_describe(output), values=values)

    def departure_from(self, earlier: Workload) -> str | None:
        """Returns how this is other work than `earlier`, or None if it is the same."""
        if self.contract != earlier.contract:
            return f"its contract is {self.contract or 'none'}, and was {earlier.contract or 'none'}"
        for side, now, before in (("inputs", self.inputs, earlier.inputs), ("outputs", self.outputs, earlier.outputs)):
            if now != before:
                return f"its {side} are {', '.join(now)}, and were {', '.join(before)}"
        if earlier.values is not None and not _alike(self.values, earlier.values):
            return "it computes other values"
        return None


def _describe(tree: Any) -> tuple[str, ...]:
    return tuple(
        f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else str(leaf)
        for _, leaf in leaves(tree)
        if isinstance(leaf, torch.Tensor | int | float)
    )


def _sample(tensor: torch.Tensor) -> tuple[float, ...]:
    """Returns the elements at fixed places, to four digits. Those that are not finite count as 0."""
    if not tensor.numel():
        return ()
    places = Seeded("workload").integers(0, tensor.numel() - 1, (_SAMPLED,))
    flat = (tensor.real if tensor.is_complex() else tensor).detach().reshape(-1)
    picked = as_words(flat)[places].cpu()  # torch cannot index every dtype
    if tensor.dtype != torch.float4_e2m1fn_x2:  # whose pairs torch cannot convert
        picked = picked.view(flat.dtype)
    return tuple(float(f"{value:.4g}") for value in picked.float().nan_to_num(0, 0, 0).tolist())


def _alike(now: tuple[tuple[float, ...], ...] | None, before: tuple[tuple[float, ...], ...]) -> bool:
    if now is None or list(map(len, now)) != list(map(len, before)):
        return False
    for sample, earlier in zip(now, before, strict=True):
        pairs = [(abs(a - b), max(abs(a), abs(b))) for a, b in zip(sample, earlier, strict=True) if a or b]
        usual = statistics.median(size for _, size in pairs) if pairs else 0
        if sum(gap > _ROUNDING * max(size, usual) for gap, size in pairs) > _SHARE_OF_FLIPS * len(pairs):
            return False
    return True
