"""Seeded tables on disk. A row's bytes are a function of its number, so the right answer needs no stored copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from samebits.core.bits.seeded import Seeded
from samebits.core.files.sparse import write_into, write_sparse_file
from samebits.core.files.tensor_files import StoredTensor
from samebits.inference.table.config import NGramConfig

PREFIX = "model.layers.1.ple.ngram_embedding"
REAL_ROWS, REAL_WIDTH, REAL_SHARDS = 320_001_536, 160, 128  # Qwen3.8-Flash-Next's table


@dataclass(frozen=True)
class SampleTable:
    rows: int
    width: int
    shards: int = 1
    files: int = 1
    scale: float = 0.0123  # a power of two would hide the precision in which it is applied
    seed: int = 0
    sparse: bool = False  # only the edge rows are written; the others read as zeros

    @property
    def rows_per_shard(self) -> int:
        return -(-self.rows // self.shards)

    @cached_property
    def edge_rows(self) -> torch.Tensor:
        """Returns the rows around every shard's edge, and around the points where narrow offsets and ids overflow."""
        marks = [*range(0, self.rows, self.rows_per_shard), self.rows, 1 << 15, 1 << 16, 1 << 24]
        marks += [(1 << bits) // self.width for bits in (31, 32)]
        return torch.tensor(
            sorted({row for mark in marks for row in range(mark - 2, mark + 4) if 0 <= row < self.rows})
        )

    def stored_bytes(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns what the rows hold, as uint8 [*ids.shape, width]. The table's first 256 bytes are the 256 codes."""
        place = ids.numpy().astype(np.uint64)[..., None] * np.uint64(self.width) + np.arange(
            self.width, dtype=np.uint64
        )
        mixed = (place + np.uint64(self.seed << 40)) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
        values = torch.from_numpy(np.where(place < 256, place, mixed >> np.uint64(56)).astype(np.uint8))
        return values * torch.isin(ids, self.edge_rows)[..., None] if self.sparse else values

    def write(self, folder: Path, prefix: str = PREFIX, neighbours: Sequence[str] = ()) -> None:
        """Writes the shards to files in shuffled order. `neighbours` are the prefixes of small tables put beside it."""
        per_shard, contents = self.rows_per_shard, [dict[str, torch.Tensor]() for _ in range(self.files)]
        for turn, shard in enumerate(Seeded(self.seed, "files").permutation(self.shards).tolist()):
            shape = (max(0, min(per_shard, self.rows - shard * per_shard)), self.width)
            hole = torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta")
            contents[turn % self.files][f"{prefix}.shard_{shard}.weight"] = hole
        contents[-1][f"{prefix}.weight_scale"] = torch.tensor([self.scale], dtype=torch.float32)
        for number, neighbour in enumerate(neighbours):
            beside = contents[-(number % 2)]
            beside[f"{neighbour}.shard_0.weight"] = torch.ones(3, self.width).to(torch.float8_e4m3fn)
            beside[f"{neighbour}.weight_scale"] = torch.tensor([3.0], dtype=torch.float32)

        stored: dict[str, StoredTensor] = {}
        for number, tensors in enumerate(contents, start=1):
            stored |= write_sparse_file(folder / f"model-{number:05}-of-{self.files:05}.safetensors", tensors)
        for first, count in self._runs():
            shard, row = divmod(first, per_shard)
            values = self.stored_bytes(torch.arange(first, first + count))
            write_into(stored[f"{prefix}.shard_{shard}.weight"], row * self.width, values)

    def _runs(self) -> list[tuple[int, int]]:
        if self.sparse:
            return [(row, 1) for row in self.edge_rows.tolist()]
        cuts = sorted({*range(0, self.rows, self.rows_per_shard), *range(0, self.rows, 4096), self.rows})
        return [(first, end - first) for first, end in pairwise(cuts)]


def sample_config(base: int) -> NGramConfig:
    """Returns a config with sixteen heads, as in the real model, each with about `base` rows."""
    return NGramConfig(
        vocab_size=248_320, ngram_size=3, heads_per_ngram=8, eos_token_id=248_044, seed=1234,
        ngram_vocab_size_base=base, make_ngram_vocab_size_divisible_by=128,
    )  # fmt: skip


def sample_requests(config: NGramConfig, tokens: int, device: str, label: object = "") -> tuple[torch.Tensor, ...]:
    """Returns the tokens, starts and context of three requests. One token in eight is EOS."""
    bits = Seeded("requests", tokens, label)

    def some_tokens(*shape: int) -> torch.Tensor:
        drawn = bits.integers(0, config.vocab_size - 1, shape)
        return drawn.masked_fill(bits.integers(0, 7, shape) == 0, config.eos_token_id).to(device)

    starts = torch.tensor([0, *sorted(bits.integers(0, tokens, (2,)).tolist()), tokens], device=device)
    return some_tokens(tokens), starts, some_tokens(3, config.ngram_size - 1)
