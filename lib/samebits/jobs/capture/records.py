"""What a capture stores."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field, StrictInt

from samebits.core.files.documents import Count, Digest, Label, Length, Positive, StoredFile

MANIFEST = "manifest.json"
TAP_WINDOW = 128


@dataclass(frozen=True, kw_only=True)
class Shard:
    tensors: StoredFile
    sidecar: StoredFile


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    revision: str | None
    dtype: str
    vocab_size: Length
    tokenizer: Digest | None


@dataclass(frozen=True, kw_only=True)
class CaptureManifest:
    schema: Literal["samebits.capture/1"] = "samebits.capture/1"
    target: Target
    temperature: Positive
    seed: StrictInt
    top_ids: Annotated[Length, Field(le=1024)]
    tap_layers: tuple[Count, ...]
    shards: tuple[Shard, ...]


@dataclass(frozen=True, kw_only=True)
class SequenceInfo:
    id: Count  # its place among the prompts, which fixes the order of anchors
    split: Label
    family: Label
    sources: Annotated[tuple[Label, ...], Field(min_length=1)]
    gen_start: Length
    length: Length
    tokens_sha256: Digest


@dataclass(frozen=True, kw_only=True)
class Sidecar:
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
    """Returns the positions that have taps: from the first anchor's window to the last token that was read."""
    return range(max(0, gen_start - TAP_WINDOW), length - 1)
