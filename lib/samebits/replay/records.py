"""What a capture stores."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field

from samebits.files.documents import Record

MANIFEST = "manifest.json"
TAP_WINDOW = 128
MOST_STORED_IDS = 1024

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Label = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(gt=0)]


class StoredFile(Record):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # so that it cannot leave the folder
    bytes: Count
    sha256: Digest


class Shard(Record):
    tensors: StoredFile
    sidecar: StoredFile


class Target(Record):
    name: str
    revision: str | None = None
    dtype: str
    vocab_size: Positive
    tokenizer: Digest | None = None


class Manifest(Record):
    format: Literal["samebits.capture/1"] = Field(default="samebits.capture/1", alias="schema")
    target: Target
    temperature: Annotated[float, Field(gt=0)]
    seed: int
    top_ids: Annotated[int, Field(gt=0, le=MOST_STORED_IDS)]
    tap_layers: tuple[Count, ...] = ()
    shards: tuple[Shard, ...] = ()


class SequenceInfo(Record):
    id: Count  # its place among the prompts, which fixes the order of anchors
    split: Label
    family: Label
    sources: Annotated[tuple[Label, ...], Field(min_length=1)]
    gen_start: Positive
    length: Positive
    tokens_sha256: Digest


class Sidecar(Record):
    sequences: tuple[SequenceInfo, ...]


@dataclass(frozen=True)
class SequenceData:
    """With G generated tokens, row g of the target's figures belongs to token gen_start + g."""

    tokens: torch.Tensor  # int32 [length]
    logprobs: torch.Tensor  # float32 [G]
    top_ids: torch.Tensor  # int32 [G, K]
    top_logprobs: torch.Tensor  # float32 [G, K]
    residuals: torch.Tensor  # float32 [G]: the mass outside the top ids
    taps: torch.Tensor | None = None  # bfloat16 [rows, layers, width]
    tap_positions: torch.Tensor | None = None  # int32 [rows]


def tokens_digest(tokens: torch.Tensor) -> str:
    return hashlib.sha256(tokens.numpy().astype("<i4").tobytes()).hexdigest()


def tapped_positions(gen_start: int, length: int) -> range:
    """From the first anchor's window to the last token that the target has read."""
    return range(max(0, gen_start - TAP_WINDOW), length - 1)
