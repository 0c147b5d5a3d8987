"""vLLM's n-gram layer as a whole, and samebits' own under vLLM's graph capture, on one seeded table."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from samebits.engine import ngram_layer
from samebits.engine.launch import import_vllm
from samebits.harness.scenario import Function
from samebits.harness.subject import Subject
from samebits.inference.table.embedding import NGramEmbedding
from samebits.inference.table.fp8 import Fp8Table
from samebits.inference.table.hashing import reference_ids
from samebits.inference.table.samples import PREFIX, SampleTable, sample_config, sample_requests

_MOST_TOKENS = 513
_NGRAMS = sample_config(base=100)
_TABLE = SampleTable(_NGRAMS.rows, 160, shards=11, files=3)


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="samebits-")
    _TABLE.write(Path(folder.name))
    return folder


def _one_nan(rows: torch.Tensor) -> torch.Tensor:
    return rows.masked_fill(rows.isnan(), torch.nan)


def _from_the_definition(*batch: torch.Tensor) -> torch.Tensor:
    codes = _TABLE.stored_bytes(reference_ids(_NGRAMS, *(tensor.cpu() for tensor in batch))).view(torch.float8_e4m3fn)
    return _one_nan((codes.bfloat16() * torch.tensor(_TABLE.scale).bfloat16()).flatten(1))


def whole_layer(build: Callable[[torch.device], Function], **options: Any) -> Subject:
    """Returns the subject of a layer that hashes, looks up and scales."""

    def with_one_nan(device: torch.device) -> Function:
        layer = build(device)
        return lambda *batch: _one_nan(layer(*batch))

    def requests(rows: int, generator: torch.Generator) -> tuple[torch.Tensor, ...]:
        return sample_requests(_NGRAMS, rows, "cpu", generator.initial_seed())

    return Subject(with_one_nan, requests, _from_the_definition, max_rows=_MOST_TOKENS, **options)


def vllms_layer(storage: str, device: torch.device) -> Function:
    return ngram_layer.WholeLayer(_NGRAMS, Path(_folder().name), PREFIX, storage, device, _MOST_TOKENS)


def our_layer(device: torch.device) -> Function:
    import_vllm(device.type)
    from vllm.compilation.breakable_cudagraph import eager_break_during_capture

    return NGramEmbedding(_NGRAMS, Fp8Table(_folder().name, PREFIX), eager_break=eager_break_during_capture)
