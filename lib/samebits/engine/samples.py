"""A running engine with a small seeded model, and the reference that it is held to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from samebits.core.bits.seeded import Seeded
from samebits.engine.client import call
from samebits.engine.comparisons import Comparisons, graph_sizes
from samebits.engine.launch import import_vllm, running_engine
from samebits.models.looped import SMALL, seeded_model
from samebits.models.parity.reference import Reference, Script, run_reference
from samebits.models.saving import save_model, save_seeded_decoder
from samebits.models.seeded_checkpoints import FAMILIES, KINDS, save_seeded_checkpoint


@dataclass(frozen=True)
class SeededEngine:
    llm: Any
    folder: Path
    device: str
    compare: Comparisons
    reference: Reference
    facts: dict[str, Any]
    save: Callable[[Path, int], Path] | None = None  # saves its model with another seed

    def stored_tensors(self) -> dict[str, torch.Tensor]:
        return safetensors.torch.load_file(self.folder / "model.safetensors")

    def load(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Has the engine's own loader take these tensors in place of its checkpoint's."""
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(tensors.items())})

    def reseeded(self, seed: int, folder: Path) -> SeededEngine:
        """Returns the same engine with other weights and other tokens. This object is then out of date."""
        assert self.save
        script = _script(seed)
        reference = run_reference(self.save(folder, seed), script, self.device, torch.bfloat16)
        engine = replace(self, folder=folder, compare=Comparisons(self.llm, script), reference=reference)
        engine.load(engine.stored_tensors())
        return engine


@contextmanager
def seeded_engine(
    model: str,
    folder: Path,
    device: str,
    graphs: bool = False,
    engine_arguments: Mapping[str, Any] | None = None,
    family: str | None = None,
    **settings: Any,
) -> Iterator[SeededEngine]:
    """`model` is a model type, or a kind of seeded checkpoint whose type is `family`. `settings` go into its config."""
    import_vllm(device)  # before transformers brings Triton in
    save, script = partial(_save, model, family, settings), _script(0)
    reference = run_reference(save(folder, 0), script, device, torch.bfloat16)
    arguments = {"graph_sizes": graph_sizes(script) if graphs else (), **(engine_arguments or {})}
    with running_engine(folder, device, greedy=True, skip_tokenizer_init=True, **arguments) as llm:
        yield SeededEngine(llm, folder, device, Comparisons(llm, script), reference, call(llm, "describe"), save)


def _save(model: str, family: str | None, settings: dict[str, Any], folder: Path, seed: int) -> Path:
    if model == "ouro":
        return save_model(seeded_model(SMALL, "cpu", seed=seed), folder)
    if model in KINDS:
        return save_seeded_checkpoint(model, folder, seed, family, **settings)
    return save_seeded_decoder(model, folder, seed, **FAMILIES.get(model, {}) | settings)


def _script(seed: int) -> Script:
    streams = {length: Seeded("script", length, *[seed] * bool(seed)) for length in (43, 11)}
    return Script([bits.integers(3, 511, (length,)).tolist() for length, bits in streams.items()], decoded=3)
