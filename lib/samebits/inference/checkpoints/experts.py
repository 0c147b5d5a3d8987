"""Splits the tensors in which an MoE's experts are stacked, so that every expert has matrices of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from samebits.core.files.tensor_files import StoredTensor

_STACKED = re.compile(r"(.*experts)\.(gate_up_proj|gate_proj|up_proj|down_proj)(?:[._](\w+))?")
_PART_NAMES = {None: "weight", "scale_inv": "weight_scale_inv", "activation_scale": "input_scale"}
_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class TensorView:
    """Some rows of a stored tensor, or of its transpose."""

    stored: StoredTensor
    transposed: bool = False
    rows: tuple[int, int | None, int] = (0, None, 1)  # as for a slice

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        first, *others = self.stored.shape[::-1] if self.transposed else self.stored.shape
        return (len(range(first)[slice(*self.rows)]), *others)

    def read(self) -> torch.Tensor:
        whole = self.stored.read()
        return (whole.T if self.transposed else whole)[slice(*self.rows)].contiguous()


Stored = StoredTensor | TensorView


def chunks(tensor: Stored) -> Iterator[torch.Tensor]:
    """Yields the elements in order, in runs whose length does not depend on the dtype."""
    if isinstance(tensor, TensorView):
        return iter(tensor.read().flatten().split(_CHUNK_ELEMENTS))
    return (piece.view(tensor.dtype) for piece in tensor.pieces(tensor.dtype.itemsize * _CHUNK_ELEMENTS))


def unstacked(tensors: Mapping[str, Stored], model_type: object) -> dict[str, Stored]:
    """Returns the tensors, with `experts.gate_up_proj` as `experts.0.gate_proj.weight` and so on."""
    stacks: dict[str, dict[tuple[str, str], tuple[str, StoredTensor]]] = {}
    for name, tensor in tensors.items():
        if "experts." in name and isinstance(tensor, StoredTensor) and (found := _STACKED.fullmatch(name)):
            stacks.setdefault(found[1], {})[found[2], _PART_NAMES.get(found[3], found[3])] = name, tensor
    result = dict(tensors)
    for prefix, stack in stacks.items():
        shapes = {key: tensor.shape for key, (_, tensor) in stack.items()}
        count = next((shape[0] for shape in shapes.values() if len(shape) > 2 and all(shape)), 0)
        if not count or any(part == "weight_shape" for _, part in stack):  # a shared expert, or a layout unknown here
            continue
        # transformers keeps [E, 2 I, K] and [E, K, I]. Llama 4, Qwen3-VL and gpt-oss keep [E, K, 2 I] and [E, I, K].
        gate_up, down = (shapes.get((projection, "weight"), ()) for projection in ("gate_up_proj", "down_proj"))
        transposed = len(gate_up) == len(down) == 3 and gate_up[1] <= down[2]
        for (projection, part), (name, tensor) in stack.items():
            if tensor.shape[:1] == (count,) or (len(tensor.shape) > 2 and all(tensor.shape)):
                experts = [replace(tensor.rows(n, n + 1), shape=tensor.shape[1:]) for n in range(tensor.shape[0])]
            elif tensor.shape in ((), (1,)):  # one scale serves them all
                experts = [tensor] * count
            else:
                continue
            del result[name]
            for expert, own in enumerate(experts):
                for member, view in _members(projection, own, transposed, interleaved=model_type == "gpt_oss"):
                    result[f"{prefix}.{expert}.{member}.{part}"] = view
    return result


def _members(projection: str, tensor: StoredTensor, transposed: bool, interleaved: bool) -> list[tuple[str, Stored]]:
    whole = TensorView(tensor, transposed and len(tensor.shape) == 2)
    if projection != "gate_up_proj":
        return [(projection, whole if whole.transposed else tensor)]
    if not tensor.shape or whole.shape[0] < 2:  # one scale serves both
        return [(member, whole if whole.transposed else tensor) for member in ("gate_proj", "up_proj")]
    half = whole.shape[0] // 2
    gate, up = ((0, None, 2), (1, None, 2)) if interleaved else ((0, half, 1), (half, None, 1))
    return [("gate_proj", replace(whole, rows=gate)), ("up_proj", replace(whole, rows=up))]
