"""The kinds of work in a soak. Each has exact answers from the CPU, and gives every tile other bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from samebits.adapters.gpus import why_no_fp8
from samebits.adapters.torch.int4 import summing_in_float32
from samebits.adapters.torch.scaled import prepare_scaled_mm
from samebits.core.bits.seeded import Seeded
from samebits.inference.packed import reference
from samebits.inference.packed.linear import PackedLinear
from samebits.inference.packed.weight import PackedWeight
from samebits.inference.scaled import Scaled

Tensor = torch.Tensor
_GROUP_SIZE, _DECODE_ROWS, _ROW_BYTES, _HEAD_SIZE = 32, 16, 160, 128


@dataclass(frozen=True)
class Part:
    """What one tile holds for one kind of work. `run()` gives the output and what it should be."""

    held: tuple[Tensor, ...]
    run: Callable[[], tuple[Tensor, Tensor]]


class Work(ABC):
    name: str

    @abstractmethod
    def part(self, tile: int) -> Part: ...


class _Gemm(Work):
    """A tile holds the common weight with its rows rolled by the tile's number."""

    def __init__(self, x: Tensor, weight: Tensor, device: str) -> None:
        self._product = F.linear(x.float(), weight.float()).bfloat16().to(device)  # every partial sum is exact

    def _part(self, tile: int, held: tuple[Tensor, ...], multiply: Callable[[], Tensor]) -> Part:
        # Adding zero takes the sign off a zero, which a GEMM may choose.
        return Part(held, lambda: (multiply() + 0, self._product.roll(tile, 1) + 0))


def _gemm_sizes(device: str) -> tuple[int, int]:
    """Returns the rows of a prefill, and the side of a weight."""
    return (1024, 4096) if device == "cuda" else (_DECODE_ROWS, 1024)


def _int4_weight(bits: Seeded, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, the scales and the dense matrix."""
    codes = bits.words((side, side // 2), torch.uint8)
    scales = bits.floats((side, side // _GROUP_SIZE), torch.bfloat16, (-6, -5), bits=1)
    return codes, scales, reference.dequantize(codes, scales, None, side, _GROUP_SIZE)


class DenseGemm(_Gemm):
    name = "the dense GEMM"

    def __init__(self, bits: Seeded, device: str) -> None:
        rows, side = _gemm_sizes(device)
        x, weight = bits.integers(-4, 4, (rows, side)).bfloat16(), _int4_weight(bits, side)[2]
        super().__init__(x, weight, device)
        self._x, self._weight = x.to(device), weight.to(device)

    def part(self, tile: int) -> Part:
        weight = self._weight.roll(tile, 0)
        layer = summing_in_float32(lambda x: F.linear(x, weight))
        return self._part(tile, (weight,), lambda: layer(self._x))


class Int4Gemm(_Gemm):
    name = "the INT4 GEMM"

    def __init__(self, bits: Seeded, device: str) -> None:
        side = _gemm_sizes(device)[1]
        x, (codes, scales, dense) = bits.integers(-4, 4, (_DECODE_ROWS, side)).bfloat16(), _int4_weight(bits, side)
        super().__init__(x, dense, device)
        self._x, self._codes, self._scales = x.to(device), codes.to(device), scales.to(device)

    def part(self, tile: int) -> Part:
        side = len(self._codes)
        weight = PackedWeight(self._codes.roll(tile, 0), self._scales.roll(tile, 0), (side, side), _GROUP_SIZE)
        layer = PackedLinear(weight, mode="fused" if self._x.is_cuda else "dequantize")
        return self._part(tile, tuple(layer.buffers()), lambda: layer(self._x))


class Fp8Gemm(_Gemm):
    name = "the FP8 GEMM"

    def __init__(self, bits: Seeded, device: str) -> None:
        rows, side = _gemm_sizes(device)
        # No partial sum passes 2^14, so even Hopper's FP8 accumulators are exact.
        x, weight = bits.signs((rows, side)).float(), bits.integers(-4, 4, (side, side)).float()
        super().__init__(x / 4, weight / 4, device)
        self._x, self._weight = (
            Scaled(numbers.to(torch.float8_e4m3fn), torch.tensor([[1 / 4]]), (len(numbers), side)).to(device)
            for numbers in (x, weight)
        )

    def part(self, tile: int) -> Part:
        values = self._weight.values.view(torch.uint8).roll(tile, 0).view(torch.float8_e4m3fn)
        layer = prepare_scaled_mm(Scaled(values, self._weight.scales, self._weight.block), torch.bfloat16)
        return self._part(tile, (values,), lambda: layer(self._x))


class Attention(Work):
    """Keys are random signs, and each query is one of them. That key outscores the rest, so its value comes out."""

    name = "attention"

    def __init__(self, bits: Seeded, device: str) -> None:
        shape = (1, 4, 4096, _HEAD_SIZE) if device == "cuda" else (1, 2, 256, _HEAD_SIZE)
        keys, chosen = bits.signs(shape).bfloat16(), bits.permutation(shape[2])
        parts = keys[:, :, chosen], keys, bits.floats(shape, torch.bfloat16, (-4, 4)), chosen
        self._queries, self._keys, self._values, self._chosen = (part.to(device) for part in parts)

    def part(self, tile: int) -> Part:
        values = self._values.roll(tile, 2)

        def run() -> tuple[Tensor, Tensor]:
            expected = self._values[:, :, (self._chosen - tile) % len(self._chosen)]
            return F.scaled_dot_product_attention(self._queries, self._keys, values, scale=2.0), expected

        return Part((values,), run)


class Lookup(Work):
    """A tile holds the common table, masked by the tile's number."""

    name = "the lookup"

    def __init__(self, bits: Seeded, device: str) -> None:
        rows = 1 << 19 if device == "cuda" else 1 << 16
        table, ids = bits.words((rows, _ROW_BYTES), torch.uint8), bits.permutation(rows)
        self._table, self._ids, self._looked_up = (part.to(device) for part in (table, ids, table[ids]))

    def part(self, tile: int) -> Part:
        table, mask = self._table ^ tile % 256, tile % 256

        def run() -> tuple[Tensor, Tensor]:
            nonlocal mask
            rows = table.view(torch.int64).index_select(0, self._ids).view(torch.uint8).bitwise_xor_(mask)
            table.bitwise_not_()  # so that every cell is written, and holds both values in turn
            mask ^= 255
            return rows, self._looked_up

        return Part((table,), run)


def work_for(device: str) -> list[Work]:
    """Returns every kind of work that the device can do."""
    has_fp8 = device == "cpu" or why_no_fp8(device) is None
    kinds: list[Callable[[Seeded, str], Work]] = [DenseGemm, Int4Gemm, *[Fp8Gemm] * has_fp8, Attention, Lookup]
    bits = Seeded("soak")
    return [kind(bits, device) for kind in kinds]
