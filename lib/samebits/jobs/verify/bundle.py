"""Checks a bundle: its manifest, its hashes and, given the source, the very bytes that packing gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import picture_facts
from samebits.core.errors import DamagedData
from samebits.core.files.documents import StoredFile
from samebits.core.files.hashing import on_all_cores
from samebits.core.files.model_files import ModelFiles
from samebits.core.verdict import Outcome
from samebits.inference.bundles.backbone import WrongModel, require_same_files
from samebits.inference.bundles.component import Component
from samebits.inference.bundles.manifest import Projection
from samebits.inference.bundles.packing import pack_scaled
from samebits.inference.bundles.reading import BundleReader
from samebits.inference.checkpoints.weight import ImportedWeight
from samebits.inference.packed.weight import PackedWeight
from samebits.jobs.verify.matrix import Expectation, MatrixCheck
from samebits.jobs.verify.outcomes import AGAINST, HASHES, STRUCTURE, outcome_of
from samebits.jobs.verify.steps import Source


def bundle_outcomes(
    reader: BundleReader, component: Component | None, source: ModelFiles | None, device: str
) -> Iterator[Outcome]:
    manifest = reader.manifest

    def read(file: StoredFile) -> tuple[Outcome, dict[Projection, PackedWeight]]:
        try:
            weights = reader.weights(file)
        except DamagedData as error:
            return outcome_of(HASHES, file.name, str(error)), {}
        return outcome_of(HASHES, file.name, None), weights if source else {}

    yield outcome_of(STRUCTURE, "the manifest", None)
    if source is None:
        yield from (outcome for outcome, _ in on_all_cores(read, manifest.files))
        return
    try:
        require_same_files(manifest, source)
    except WrongModel as error:
        yield outcome_of(AGAINST, "the backbone", str(error))
        return
    yield outcome_of(AGAINST, "the backbone", None)
    check = MatrixCheck(source.weights, 1)
    group_of = {name: group for group, names in manifest.groups().items() for name in names}
    for outcome, weights in map(read, manifest.files):
        yield outcome
        for projection, weight in weights.items():
            matrix = source.tensors[f"{projection.name}.weight"].read().to(device)
            dense = Source(f"{projection.name} of {source.name}", matrix)
            yield _repacked(check, projection, weight.to(device), dense, component, group_of[projection.name])


def _repacked(
    check: MatrixCheck, entry: Projection, weight: PackedWeight, source: Source, component: Component | None, group: str
) -> Outcome:
    """Packs the source again and compares the bytes. The error in steps only explains a difference."""
    scaling = component.scaling(group, entry.loop, weight.dtype).to(weight.device) if component else None
    expected = Expectation(None if scaling is None else torch.reciprocal(scaling.float()), "the component")
    outcome, _ = check(entry.name, ImportedWeight.of(weight), source, expected)
    again = pack_scaled(source.matrix.float(), scaling, weight.dtype, weight.group_size)
    differences = list(filter(None, map(find_difference, weight.tensors, again.tensors)))
    message = f"it is not what packing its source gives\n{outcome.message or differences[0]}" if differences else ""
    return replace(outcome_of(AGAINST, entry.key, message), facts=outcome.facts | picture_facts(*differences))
