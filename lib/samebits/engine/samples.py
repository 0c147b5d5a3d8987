"""A running engine with a small seeded model, and the reference that it is held to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samebits.core.bits.seeded import Seeded
from samebits.engine.client import call
from samebits.engine.comparisons import Comparisons, graph_sizes
from samebits.engine.launch import import_vllm, running_engine
from samebits.models.looped import SMALL, seeded_model
from samebits.models.parity.reference import Reference, Script, run_reference
from samebits.models.saving import save_model, save_seeded_decoder


@dataclass(frozen=True)
class SeededEngine:
    llm: Any
    folder: Path
    device: str
    compare: Comparisons
    reference: Reference
    facts: dict[str, Any]


@contextmanager
def seeded_engine(
    model_type: str, folder: Path, device: str, graphs: bool = False, **settings: Any
) -> Iterator[SeededEngine]:
    import_vllm(device)  # before transformers brings Triton in
    if model_type == "ouro":
        save_model(seeded_model(SMALL, "cpu"), folder)
    else:
        save_seeded_decoder(model_type, folder, **settings)
    script = Script([Seeded("script", length).integers(3, 511, (length,)).tolist() for length in (43, 11)], decoded=3)
    reference = run_reference(folder, script, device, torch.bfloat16)
    sizes = graph_sizes(script) if graphs else ()
    with running_engine(folder, device, graph_sizes=sizes, skip_tokenizer_init=True) as llm:
        yield SeededEngine(llm, folder, device, Comparisons(llm, script), reference, call(llm, "describe"))
