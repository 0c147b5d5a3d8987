"""Buffers with known bytes around them, and a way to give such buffers to code that allocates its own."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from samebits.core.bits.elements import as_words, dtype_name
from samebits.core.bits.trees import tensors_in
from samebits.harness.interception import Interception, Operation
from samebits.harness.values import Fault

_FENCE_BYTES = 4096  # a multiple of every alignment that a kernel may look at
_LONGEST_FENCE_BYTES = 1 << 20
_ROWS_OF_A_TILE = 128
_BYTES_BETWEEN_RELEASES = 1 << 30
_M_PERTURB = -6

_UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_WRITTEN = {
    "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full",
    "clone", "_to_copy",
}  # fmt: skip


def extent(tensor: torch.Tensor) -> int:
    """Returns how many elements lie from the tensor's first to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def span(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the elements from the tensor's first to its last as flat words, gaps included."""
    return as_words(tensor.as_strided((extent(tensor),), (1,)))


@dataclass
class _Fenced:
    role: str
    dtype: torch.dtype
    shape: torch.Size
    backing: torch.Tensor
    nbytes: int
    tensor: torch.Tensor | None  # until memory runs short
    storage: weakref.ref[torch.UntypedStorage]

    @property
    def was_resized(self) -> bool:
        """Growing into its fence is a tensor's right."""
        return self.tensor is not None and extent(self.tensor) * self.tensor.element_size() > self.nbytes

    def damage(self, fill: int) -> str | None:
        sides = {"before the start": self.backing[:_FENCE_BYTES].flip(0)}
        sides["past the end"] = self.backing[_FENCE_BYTES + self.nbytes :]
        for side, fence in sides.items():
            if len(changed := (fence != fill).nonzero()):
                what = f"{self.role}, {dtype_name(self.dtype)} {list(self.shape)}"
                return f"it changed {len(changed):,} bytes, up to {int(changed[-1]) + 1:,} {side} of {what}"
        return None


class Fences:
    """Hands out tensors that look ordinary, with `fill` in the bytes before, after and (until written) inside."""

    def __init__(self, fill: int) -> None:
        self.fill, self.pinned = fill, 0
        self._fenced: list[_Fenced] = []
        self._new_bytes = 0
        self._damage: str | None = None  # around a buffer that has been let go

    def like(self, model: torch.Tensor, device: torch.device, role: str) -> torch.Tensor:
        shape, dtype = model.shape, model.dtype
        nbytes, row_bytes = extent(model) * dtype.itemsize, dtype.itemsize * (shape[-1] if len(shape) > 1 else 1)
        size = _FENCE_BYTES + nbytes + min(max(_FENCE_BYTES, _ROWS_OF_A_TILE * row_bytes), _LONGEST_FENCE_BYTES)
        if self._new_bytes > _BYTES_BETWEEN_RELEASES:
            self._release_unused()
        backing = torch.empty(size, dtype=torch.uint8, device=device)
        if backing.is_cpu:
            ctypes.memset(backing.data_ptr(), self.fill, size)
        else:
            backing.fill_(self.fill)
        # A slice of the storage, not of the tensor: the storage offset stays 0, as correct code may assume.
        storage = backing.untyped_storage()[_FENCE_BYTES:]
        tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, model.stride())
        self._fenced.append(_Fenced(role, dtype, shape, backing, nbytes, tensor, weakref.ref(storage)))
        self._new_bytes += size
        return tensor

    def copy(self, source: torch.Tensor, device: torch.device, role: str = "an input") -> torch.Tensor:
        if source.is_conj() or source.is_neg():
            source = source.resolve_conj().resolve_neg()
        tensor = self.like(source, device, role)
        if tensor.is_cpu and source.is_cpu and type(source) is torch.Tensor and (address := source.data_ptr()):
            ctypes.memmove(tensor.data_ptr(), address, extent(source) * source.itemsize)  # views would take longer
        else:
            span(tensor).copy_(span(source))
        return tensor

    def require_intact(self) -> None:
        damages = (entry.damage(self.fill) for entry in self._fenced if not entry.was_resized)
        if damage := self._damage or next(filter(None, damages), None):
            raise Fault(damage)

    def _release_unused(self) -> None:
        """Inspects the buffers that the subject no longer holds, and frees them."""
        entries, self._fenced, self._new_bytes = [entry for entry in self._fenced if not entry.was_resized], [], 0
        for entry in entries:
            entry.tensor = None
            if entry.storage() is not None:
                self._fenced.append(entry)
            else:
                self._damage = self._damage or entry.damage(self.fill)


class FencedAllocations(Interception):
    """While it is on, the buffers that code asks torch for come from `fences`."""

    def __init__(self, fences: Fences) -> None:
        super().__init__()
        self._fences = fences

    def intercept(self, func: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace not in ("aten", "prim") and (tensors := tensors_in((args, kwargs))):
            # Stay on inside a custom op, which is where an extension allocates its output.
            backend = torch.DispatchKey.CUDA if any(tensor.is_cuda for tensor in tensors) else torch.DispatchKey.CPU
            with self:
                return func.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)
        name = func.overloadpacket.__name__
        if name in ("resize_", "resize_as_") and not args[0].untyped_storage().resizable():
            args[0].set_(args[0].clone())
        result = func(*args, **kwargs)
        if (name in _UNWRITTEN or name in _WRITTEN) and "out" not in kwargs and _is_plain(result):
            return self._fenced(result, written=name in _WRITTEN)
        return result

    def _fenced(self, tensor: torch.Tensor, written: bool) -> torch.Tensor:
        # A pinned buffer must stay with its allocator, which tracks the copies still queued from it.
        if torch.cuda.is_initialized() and tensor.is_pinned():
            self._fences.pinned += 1
            if not written:
                span(tensor).view(torch.uint8).fill_(self._fences.fill)
            return tensor
        make = self._fences.copy if written else self._fences.like
        return make(tensor, tensor.device, "a buffer that it allocated")


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return (tensor.is_cpu or tensor.is_cuda) and tensor.numel() > 0 and not (tensor.is_quantized or tensor.is_conj())


@contextmanager
def fresh_memory_holding(fill: int, device: torch.device) -> Iterator[None]:
    """Puts `fill` into the allocations that bypass torch's dispatcher: numpy's, C's and those of compiled code."""
    if device.type == "cuda":
        fill_free_gpu_memory(fill, device)
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, 0x100 | (fill ^ 0xFF))  # glibc fills new blocks with the low byte's complement; 0 means off
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


def fill_free_gpu_memory(fill: int, device: torch.device) -> None:
    """Fills the blocks that torch's allocator holds ready, by taking each of them once."""
    free: dict[int, list[int]] = {}
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment["segment_pool_id"]) == (0, 0) and segment["device"] == torch.cuda.current_device():
            sizes = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
            # Blocks of the small pool answer only requests of up to 1 MiB.
            most = 1 << 20 if segment["segment_type"] == "small" else 1 << 62
            free.setdefault(segment["stream"], []).extend(
                min(most, size - at) for size in sizes for at in range(0, size, most)
            )
    torch.cuda.synchronize()
    for stream, sizes in free.items():
        with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
            taken = [
                torch.full((size,), fill, dtype=torch.uint8, device=device) for size in sorted(sizes, reverse=True)
            ]
            del taken
    torch.cuda.synchronize()
