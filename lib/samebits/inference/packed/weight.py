"""A packed INT4 weight, and how one is made."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from samebits.core.bits.elements import word_dtype
from samebits.core.errors import InputError
from samebits.inference.packed import backends, reference

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """An [N, K] weight in 4 bits. Element (n, k) is (nibble - zero) * scale, with its group's zero and scale."""

    codes: torch.Tensor  # uint8 [N, ceil(K / 2)], the even column in the low nibble
    scales: torch.Tensor  # [N, ceil(K / group_size)], in the weight's dtype
    shape: tuple[int, int]
    group_size: int
    zeros: torch.Tensor | None = None  # uint8, shaped as scales; None stands for 8 everywhere

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        _require_packable(self.shape, self.scales.dtype, self.group_size)
        rows, columns = self.shape
        per_group = (rows, -(-columns // self.group_size))
        for name, tensor, shape, dtype in (
            ("codes", self.codes, (rows, -(-columns // 2)), torch.uint8),
            ("scales", self.scales, per_group, self.dtype),
            ("zeros", self.zeros, per_group, torch.uint8),
        ):
            if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self.device):
                raise InputError(
                    f"{name} of {self} must be {dtype} {list(shape)} on that device, "
                    f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
                )

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (self.codes, self.scales) if self.zeros is None else (self.codes, self.scales, self.zeros)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def dequantize(self) -> torch.Tensor:
        """Returns the dense [N, K] matrix, multiplied in float32 and rounded once."""
        return backends.dequantize(self.codes, self.scales, self.zeros, self.shape[1], self.group_size)

    def dequantize_in_plain_torch(self) -> torch.Tensor:
        """Returns the same matrix without any Triton kernel, for a dense twin that the kernels are held against."""
        return reference.dequantize(self.codes, self.scales, self.zeros, self.shape[1], self.group_size)

    def to(self, device: torch.device | str) -> PackedWeight:
        return self._map(lambda tensor: tensor.to(device=device))

    def split_rows(self, sizes: Sequence[int]) -> list[PackedWeight]:
        """Returns parts with these numbers of rows, as views. It undoes concat_rows."""
        if sum(sizes) != self.shape[0] or min(sizes, default=0) < 0:
            raise InputError(f"cannot split {self.shape[0]} rows into {list(sizes)}")
        return [self._map(operator.itemgetter(slice(*bounds))) for bounds in pairwise(accumulate(sizes, initial=0))]

    def take_rows(self, rows: torch.Tensor) -> PackedWeight:
        """Returns a copy of the rows with these numbers, in this order."""
        return self._map(lambda tensor: tensor[rows])

    def require_finite(self) -> None:
        """Refuses a weight that would dequantize to an infinity or a NaN."""
        # No code lies more than 255 from its zero point, so only rows with a huge scale need to be dequantized.
        safe = torch.tensor(torch.finfo(self.dtype).max / 256, dtype=self.dtype).view(word_dtype(self.dtype))
        bits = self.scales.detach().view(safe.dtype)
        # Magnitudes order as their bits do. numpy starts no threads, which would compete with those that hash.
        magnitudes = (bits.numpy() if bits.is_cpu else bits) & torch.iinfo(safe.dtype).max
        if not len(bits) or magnitudes.max() <= int(safe):
            return
        rows = (torch.as_tensor(magnitudes) > int(safe)).any(dim=1).nonzero().flatten()
        unfit = ~self.take_rows(rows).dequantize().isfinite()
        if unfit.any():
            row, column = divmod(int(unfit.flatten().byte().argmax()), self.shape[1])
            raise InputError(
                f"row {int(rows[row])}, group {column // self.group_size} of the weight is not finite, "
                f"or would not dequantize to a finite {self.dtype} value"
            )

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> PackedWeight:
        codes, zeros = change(self.codes), None if self.zeros is None else change(self.zeros)
        return PackedWeight(codes, change(self.scales), (len(codes), self.shape[1]), self.group_size, zeros)

    def __repr__(self) -> str:
        return f"PackedWeight({list(self.shape)}, {self.dtype}, group_size={self.group_size}, device={self.device})"


def pack(weight: torch.Tensor, group_size: int = 32) -> PackedWeight:
    """Rounds an [N, K] weight to 4 bits, with one scale for each `group_size` columns of a row."""
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"the weight must be a torch.Tensor, not {type(weight).__name__}")
    _require_packable(tuple(weight.shape), weight.dtype, group_size)
    codes, scales = backends.pack(weight.detach(), group_size)
    packed = PackedWeight(codes, scales, (weight.shape[0], weight.shape[1]), group_size)
    packed.require_finite()  # an infinity or a NaN in a group reaches its scale
    return packed


def concat_rows(weights: Iterable[PackedWeight]) -> PackedWeight:
    """Stacks weights of one width, as an engine fuses q, k and v. No code or scale changes."""
    parts = list(weights)
    if not parts:
        raise InputError("concat_rows needs at least one weight")
    if not all(isinstance(part, PackedWeight) for part in parts):
        raise TypeError("concat_rows takes PackedWeight objects: call samebits.pack on dense tensors first")
    traits: dict[str, list[object]] = {
        "widths": [part.shape[1] for part in parts],
        "dtypes": [part.dtype for part in parts],
        "group sizes": [part.group_size for part in parts],
        "devices": [part.device for part in parts],
    }
    for what, values in traits.items():
        if len(set(values)) > 1:
            raise InputError(f"cannot concatenate weights of mixed {what}: {', '.join(map(str, values))}")
    zeros = None
    if any(part.zeros is not None for part in parts):
        zeros = torch.cat([zero_points(part) for part in parts])
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    return PackedWeight(codes, scales, (len(codes), parts[0].shape[1]), parts[0].group_size, zeros)


def zero_points(weight: PackedWeight) -> torch.Tensor:
    """Returns each group's zero point, which is 8 if the weight stores none."""
    return torch.full_like(weight.scales, 8, dtype=torch.uint8) if weight.zeros is None else weight.zeros


def _require_packable(shape: tuple[int, ...], dtype: torch.dtype, group_size: int) -> None:
    if len(shape) != 2 or shape[1] < 1:
        raise InputError(f"a weight must be [N, K] with at least one column, not {list(shape)}")
    if dtype not in WEIGHT_DTYPES:
        raise InputError(f"a weight must be bfloat16, float16 or float32, not {dtype}")
    if type(group_size) is not int or group_size < 1:
        raise InputError(f"group_size must be a positive int, not {group_size!r}")
