"""Exact work spread over a GPU's memory, repeated for as long as is asked, with every wrong byte counted."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass

import psutil
import torch
import torch.nn.functional as F

from samebits.core.bits.seeded import Seeded
from samebits.inference.packed import reference
from samebits.inference.packed.linear import PackedLinear
from samebits.inference.packed.weight import PackedWeight

WORK = ("the dense GEMM", "the INT4 GEMM", "the lookup")
_SHARE_OF_FREE_MEMORY = 0.9
_MOST_HOST_BYTES = 1 << 30
_ROUNDS_PARTIAL_SUMS = "allow_bf16_reduced_precision_reduction"
_ROW_BYTES, _DENSE_ROWS, _PACKED_ROWS = 160, 1024, 16


@dataclass
class _Tile:
    """The common weight and table, rolled and masked by its number, so that one tile cannot pass for another."""

    number: int
    dense: torch.Tensor
    packed: PackedLinear
    table: torch.Tensor
    mask: int


class Soak:
    """Fills the device's free memory with tiles, each a dense weight, a packed weight and a table."""

    def __init__(self, device: str, most_bytes: int | None = None) -> None:
        on_gpu, bits = device == "cuda", Seeded("soak")
        side, table_rows, rows = (4096, 1 << 19, _DENSE_ROWS) if on_gpu else (1024, 1 << 16, _PACKED_ROWS)
        codes = bits.words((side, side // 2), torch.uint8)
        scales = bits.floats((side, side // 32), torch.bfloat16, (-6, -5), bits=1)
        dense, x = reference.dequantize(codes, scales, None, side, 32), bits.integers(-4, 4, (rows, side)).bfloat16()
        table, ids = bits.words((table_rows, _ROW_BYTES), torch.uint8), bits.permutation(table_rows)
        # The answers come from the CPU. Every partial sum is exact in float32.
        product, looked_up = F.linear(x.float(), dense.float()).bfloat16(), table[ids]
        self._x, self._ids, self._product, self._looked_up = (part.to(device) for part in (x, ids, product, looked_up))
        codes, scales, dense, table = (part.to(device) for part in (codes, scales, dense, table))

        free = torch.cuda.mem_get_info()[0] if on_gpu else min(_MOST_HOST_BYTES, psutil.virtual_memory().available // 4)
        tile_bytes = sum(part.nbytes for part in (codes, scales, dense, table))
        count = max(1, int(min(_SHARE_OF_FREE_MEMORY * free - 8 * tile_bytes, most_bytes or free) // tile_bytes))
        self.tiles, self.bytes_held = [], count * tile_bytes
        for number in range(count):
            weight = PackedWeight(codes.roll(number, 0), scales.roll(number, 0), (side, side), 32)
            layer = PackedLinear(weight, mode="fused" if on_gpu else "dequantize")
            self.tiles.append(_Tile(number, dense.roll(number, 0), layer, table ^ number % 256, number % 256))

    def run(self, seconds: float) -> tuple[torch.Tensor, dict[str, int]]:
        """Runs whole passes for at least this long. Returns the wrong bytes by tile and work, and the totals."""
        wrong, passes = torch.zeros(len(self.tiles), len(WORK), dtype=torch.int64, device=self._x.device), 0
        end, settings = time.monotonic() + seconds, torch.backends.cuda.matmul
        with ExitStack() as stack:
            stack.callback(setattr, settings, _ROUNDS_PARTIAL_SUMS, getattr(settings, _ROUNDS_PARTIAL_SUMS))
            setattr(settings, _ROUNDS_PARTIAL_SUMS, False)
            while not passes or time.monotonic() < end:
                for tile in self.tiles:
                    wrong[tile.number] += torch.stack([_wrong_bytes(*pair) for pair in self._results(tile)])
                passes += 1
        bytes_a_tile = self._product.nbytes + self._product[:_PACKED_ROWS].nbytes + self._looked_up.nbytes
        return wrong.cpu(), {
            "passes": passes,
            "bytes_held": self.bytes_held,
            "bytes_checked": passes * len(self.tiles) * bytes_a_tile,
            "wrong_bytes": int(wrong.sum()),
        }

    def _results(self, tile: _Tile) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns what the tile gives and what it should give, for each kind of work."""
        expected = self._product.roll(tile.number, 1)
        rows = tile.table.view(torch.int64).index_select(0, self._ids).view(torch.uint8).bitwise_xor_(tile.mask)
        tile.table.bitwise_not_()  # so that every cell is written, and holds both values in turn
        tile.mask ^= 255
        products = F.linear(self._x, tile.dense), tile.packed(self._x[:_PACKED_ROWS])
        # Adding zero takes the sign off a zero, which a GEMM may choose.
        return [*((product + 0, expected[: len(product)] + 0) for product in products), (rows, self._looked_up)]


def _wrong_bytes(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (actual.view(torch.uint8) != expected.view(torch.uint8)).count_nonzero()
