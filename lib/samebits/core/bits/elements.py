"""What one element's bit pattern means."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch

_WORD_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SIGNED_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED_INTEGERS = (torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_WITHOUT_ONE_SIGN_BIT = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def word_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the integer dtype of the same width. A *word* is an element read as that integer; complex128 has two."""
    return _WORD_OF_SIZE[min(dtype.itemsize, 8)]


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an integer view with the same shape and strides. complex128 gains a last axis of 2."""
    if tensor.dtype is torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(word_dtype(tensor.dtype))


def is_whole_int32s(tensor: torch.Tensor) -> bool:
    """Returns whether a contiguous tensor starts and ends on 4-byte boundaries, in memory and in its storage."""
    return not (tensor.nbytes % 4 or tensor.data_ptr() % 4 or tensor.storage_offset() * tensor.element_size() % 4)


def is_sign_magnitude(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype not in _WITHOUT_ONE_SIGN_BIT


@dataclass(frozen=True)
class Element:
    """One element of a tensor, as its bits."""

    dtype: torch.dtype
    bits: int

    @cached_property
    def value(self) -> float | int | complex | None:
        """Returns the number that the bits stand for, or None if torch gives them no single value (packed FP4)."""
        raw = self.bits.to_bytes(self.dtype.itemsize, "little")
        if self.dtype in _SIGNED_INTEGERS or self.dtype in _UNSIGNED_INTEGERS:
            return int.from_bytes(raw, "little", signed=self.dtype in _SIGNED_INTEGERS)
        if self.dtype is torch.float4_e2m1fn_x2 or not (self.dtype.is_floating_point or self.dtype.is_complex):
            return None
        return torch.frombuffer(bytearray(raw), dtype=self.dtype).item()

    def ulps_from(self, other: Element) -> int | None:
        """Returns how many representable values apart the two are, or None where that has no meaning."""
        here, there = self._rank(), other._rank()
        return None if here is None or there is None else abs(here - there)

    def _rank(self) -> int | None:
        """Returns an integer that grows by 1 from each representable value to the next."""
        value = self.value
        if not isinstance(value, float):
            return value if isinstance(value, int) else None
        if math.isnan(value):
            return None
        sign = 1 << (8 * self.dtype.itemsize - 1)
        return sign - self.bits if is_sign_magnitude(self.dtype) and self.bits & sign else self.bits

    def __str__(self) -> str:
        digits = f"0x{self.bits:0{2 * self.dtype.itemsize}x}"
        return digits if self.value is None else f"{digits} ({self.value!r})"
