"""`samebits verify`: everything that can be checked in a bundle or a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import picture_facts
from samebits.core.errors import DamagedData, InputError
from samebits.core.files.documents import StoredFile
from samebits.core.files.hashing import on_all_cores
from samebits.core.files.model_files import BrokenFiles, ModelFiles, Progress, find_folder, open_model
from samebits.core.verdict import Outcome, Result, Status
from samebits.inference.bundles.backbone import WrongModel, require_same_files
from samebits.inference.bundles.component import Component
from samebits.inference.bundles.loading import DIAGNOSTIC
from samebits.inference.bundles.manifest import MANIFEST, UNFINISHED, Projection
from samebits.inference.bundles.packing import pack_scaled
from samebits.inference.bundles.reading import BundleReader
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.inference.checkpoints.layouts import ImportedWeight
from samebits.inference.packed.weight import PackedWeight
from samebits.jobs.verify.against import Comparison
from samebits.jobs.verify.judge import GROUP, Expectation, Judge
from samebits.jobs.verify.steps import Reading
from samebits.jobs.verify.structure import HASHES, STRUCTURE, hash_outcomes, outcome_of, structure_outcomes

_NOT_COMPARED = "its values were not compared with a source, which --against does"


def verify(
    result: Result,
    checkpoint: str,
    against: str | None = None,
    *,
    device: str = "cpu",
    allow_diagnostic: bool = False,
    progress: Progress = lambda done, total: None,
) -> None:
    """Fills in `result` as it goes, so that an interrupt keeps what is known."""
    folder, source = find_folder(checkpoint), None if against is None else open_model(against)
    if source is not None and "quantization_config" in source.config:
        raise InputError(f"{source.name} is itself quantized: --against takes the dense model")
    # A foreign checkpoint may have a manifest of its own, and a bundle has no config.
    is_bundle = (folder / UNFINISHED).exists() or any(folder.glob("weights-?????.safetensors"))
    is_bundle |= (folder / MANIFEST).exists() and not (folder / "config.json").exists()
    try:
        if is_bundle:
            total, outcomes = _bundle(result, folder, source, device, allow_diagnostic)
        else:
            total, outcomes = _foreign(result, folder, source, device)
        for outcome in outcomes:
            result.outcomes.append(outcome)
            progress(len(result.outcomes), total)
    except (DamagedData, BrokenFiles) as error:
        result.outcomes.append(outcome_of(STRUCTURE, "the manifest" if is_bundle else "the files", str(error)))


def _scope(kind: str, checked: str, source: ModelFiles | None) -> str:
    return f"{kind}: {checked}" + (f", and its values against {source.name}" if source else f"; {_NOT_COMPARED}")


def _foreign(result: Result, folder: Path, source: ModelFiles | None, device: str) -> tuple[int, Iterator[Outcome]]:
    checkpoint = Checkpoint(open_model(folder))
    kind = checkpoint.format
    if source and kind.transformed:
        raise InputError(f"unsupported format for --against: {kind.name} with rotated weights")
    compared = Comparison(checkpoint, source, device).outcomes() if source else iter(())
    hashes = list(hash_outcomes(checkpoint.files))
    result.facts["checkpoint"] = {"format": kind.name, "quantized": len(checkpoint), "files_hashed": len(hashes)}
    checked = "structure, hashes and finite scales" if hashes else "structure and finite scales (it has no hashes)"
    result.scope = _scope(f"a checkpoint in {kind.name}", checked, source)
    total = len(hashes) + len(checkpoint) + (len(source.tensors) if source else 0)
    return total, chain(hashes, structure_outcomes(checkpoint), compared)


def _bundle(
    result: Result, folder: Path, source: ModelFiles | None, device: str, allow_diagnostic: bool
) -> tuple[int, Iterator[Outcome]]:
    result.scope = _scope("a bundle", "structure, hashes and finite scales", source)
    reader = BundleReader(folder)
    manifest, component = reader.manifest, reader.component()
    result.facts["checkpoint"] = {
        "format": manifest.schema, "sha256": reader.sha256, "diagnostic": manifest.diagnostic,
        "model": manifest.backbone.name, "backbone_sha256": manifest.backbone.sha256,
    }  # fmt: skip
    if manifest.diagnostic and not allow_diagnostic:
        result.gaps.append(f"{DIAGNOSTIC} (--allow-diagnostic accepts that)")

    def read(file: StoredFile) -> tuple[Outcome, dict[Projection, PackedWeight]]:
        try:
            weights = reader.weights(file)
        except DamagedData as error:
            return outcome_of(HASHES, file.name, str(error)), {}
        return outcome_of(HASHES, file.name, None), weights if source else {}

    def outcomes() -> Iterator[Outcome]:
        yield outcome_of(STRUCTURE, "the manifest", None)
        if source is None:
            yield from (outcome for outcome, _ in on_all_cores(read, manifest.files))
            return
        try:
            require_same_files(manifest, source)
        except WrongModel as error:
            yield outcome_of(GROUP, "the backbone", str(error))
            return
        yield outcome_of(GROUP, "the backbone", None)
        judge = Judge(source, 1, device)
        group_of = {name: group for group, names in manifest.groups().items() for name in names}
        for outcome, weights in map(read, manifest.files):
            yield outcome
            for projection, weight in weights.items():
                yield _repacked(judge, projection, weight.to(device), component, group_of[projection.name])

    return 1 + len(manifest.files) + (1 + len(manifest.projections) if source else 0), outcomes()


def _repacked(
    judge: Judge, entry: Projection, weight: PackedWeight, component: Component | None, group: str
) -> Outcome:
    """A bundle is held to the very bytes that packing gives."""
    source = judge.source(entry.name)
    scaling = component.scaling(group, entry.loop, weight.dtype).to(weight.device) if component else None
    expected = Expectation(None if scaling is None else torch.reciprocal(scaling.float()), "the component")
    outcome, _ = judge(entry.name, Reading.of(ImportedWeight(weight), str(weight.device)), source, expected)
    again = pack_scaled(source, scaling, weight.dtype, weight.group_size)
    differences = list(filter(None, map(find_difference, weight.tensors, again.tensors)))
    message = f"it is not what packing its source gives\n{outcome.message or differences[0]}" if differences else ""
    status = Status.FAIL if differences else Status.PASS
    return Outcome(GROUP, entry.key, status, message, facts=outcome.facts | picture_facts(*differences))
