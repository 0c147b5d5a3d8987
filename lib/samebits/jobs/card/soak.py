"""Exact work spread over a GPU's memory, repeated for as long as is asked, with every wrong byte counted."""

from __future__ import annotations

import time

import psutil
import torch

from samebits.jobs.card.soak_work import Part, work_for

_SHARE_OF_FREE_MEMORY = 0.9
_TILES_OF_SCRATCH = 8  # room for the outputs and their comparison
_MOST_HOST_BYTES = 1 << 30


class Soak:
    """Fills the device's free memory with tiles. Each has a part for every kind of work, by that work's name."""

    def __init__(self, device: str, most_bytes: int | None = None) -> None:
        self._device, works = device, work_for(device)
        self.kinds = [work.name for work in works]

        def tile(number: int) -> dict[str, Part]:
            return {work.name: work.part(number) for work in works}

        self.tiles = [tile(0)]
        tile_bytes = sum(tensor.nbytes for part in self.tiles[0].values() for tensor in part.held)
        on_gpu = device == "cuda"
        free = torch.cuda.mem_get_info()[0] if on_gpu else min(_MOST_HOST_BYTES, psutil.virtual_memory().available // 4)
        room = min(_SHARE_OF_FREE_MEMORY * free - _TILES_OF_SCRATCH * tile_bytes, most_bytes or free)
        self.tiles += map(tile, range(1, int(room // tile_bytes)))
        self.bytes_held = len(self.tiles) * tile_bytes

    def run(self, seconds: float) -> tuple[torch.Tensor, dict[str, int]]:
        """Runs whole passes for at least this long. Returns the wrong bytes by tile and work, and the totals."""
        wrong = torch.zeros(len(self.tiles), len(self.kinds), dtype=torch.int64, device=self._device)
        end, passes, checked = time.monotonic() + seconds, 0, 0
        while not passes or time.monotonic() < end:
            for number, tile in enumerate(self.tiles):
                results = [part.run() for part in tile.values()]
                wrong[number] += torch.stack([_wrong_bytes(*pair) for pair in results])
                checked += sum(actual.nbytes for actual, _ in results)
            passes += 1
        totals = {"passes": passes, "bytes_held": self.bytes_held, "bytes_checked": checked}
        return wrong.cpu(), totals | {"wrong_bytes": int(wrong.sum())}


def _wrong_bytes(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (actual.view(torch.uint8) != expected.view(torch.uint8)).count_nonzero()
