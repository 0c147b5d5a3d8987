"""`samebits verify`: reads a bundle or another tool's checkpoint, checks it, and reports."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import BrokenFiles, ModelFiles, Progress, find_folder, open_model
from samebits.core.machine.devices import choose_device
from samebits.core.verdict import Outcome, Result
from samebits.inference.bundles.loading import DIAGNOSTIC
from samebits.inference.bundles.manifest import MANIFEST, UNFINISHED
from samebits.inference.bundles.reading import BundleReader
from samebits.inference.checkpoints.configs import quantization_settings, read_format
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.jobs.verify.against import Comparison
from samebits.jobs.verify.architecture import Architecture, UnknownArchitecture
from samebits.jobs.verify.bundle import bundle_outcomes
from samebits.jobs.verify.completeness import fit_to_architecture, fit_to_unknown_architecture
from samebits.jobs.verify.hashes import describe_scope, hash_outcomes, known_digests
from samebits.jobs.verify.outcomes import GROUPS, STRUCTURE, outcome_of
from samebits.jobs.verify.structure import Structure

_TENSORS_SHOWN = 5
Checks = tuple[int, Iterator[Outcome]]  # about how many there are, and their outcomes as they run


def verify(
    result: Result,
    checkpoint: str,
    against: str | None = None,
    *,
    revision: str | None = None,
    against_revision: str | None = None,
    device: str | None = "cpu",
    allow_diagnostic: bool = False,
    progress: Progress = lambda done, total: None,
) -> None:
    """Fills in `result` as it goes, so that an interrupt keeps what is known."""
    if against_revision and not against:
        raise InputError("--against-revision needs --against")
    if against == "":
        raise InputError("--against needs the name of a model or a folder, and got an empty one")
    choice = choose_device(device if against else device or "cpu")  # hashing needs no GPU
    result.gaps += filter(None, [choice.gap])
    if choice.device is None:
        return
    # Whatever the configs alone can refuse is refused before any weights are downloaded.
    folder = find_folder(checkpoint, revision, with_weights=False)
    # A foreign checkpoint may have a manifest of its own, and a bundle has no config.
    is_bundle = (folder / UNFINISHED).exists() or any(folder.glob("weights-?????.safetensors"))
    is_bundle |= (folder / MANIFEST).exists() and not (folder / "config.json").exists()
    if not is_bundle and (kind := read_format(folder, checkpoint)).transformed and against:
        raise InputError(f"unsupported format for --against: {kind.name} with rotated weights")
    if against and quantization_settings(find_folder(against, against_revision, with_weights=False)):
        raise InputError(f"{against} is itself quantized: --against takes the dense model")
    folder, source = find_folder(checkpoint, revision), open_model(against, against_revision) if against else None
    try:
        if is_bundle:
            total, outcomes = _read_bundle(result, folder, source, choice.device, allow_diagnostic)
        else:
            total, outcomes = _read_foreign(result, folder, source, choice.device)
        for outcome in outcomes:
            result.outcomes.append(outcome)
            progress(len(result.outcomes), total)
    except (DamagedData, BrokenFiles) as error:
        result.outcomes.append(outcome_of(STRUCTURE, "the manifest" if is_bundle else "the files", str(error)))
    result.outcomes.sort(key=lambda outcome: GROUPS.index(outcome.group))


def _read_foreign(result: Result, folder: Path, source: ModelFiles | None, device: str) -> Checks:
    checkpoint = Checkpoint(open_model(folder))
    files, architecture, unknown = checkpoint.files, None, None
    try:
        architecture = Architecture(files)
        architecture.learn([*checkpoint.dense, *(f"{module}.weight" for module in checkpoint)])
    except UnknownArchitecture as error:
        unknown = f"its architecture is unknown ({error}), so only --against can tell which tensors must be there"
    structure, digests = Structure(checkpoint, architecture), known_digests(files)
    comparison = source and Comparison(checkpoint, structure.read, source, architecture, device)

    result.facts["checkpoint"] = {
        "format": checkpoint.format.name, "quantized": len(checkpoint), "files_hashed": len(digests),
        "schemes": dict(Counter(str(scheme) for scheme in structure.schemes.values() if scheme)),
        "architecture": architecture and architecture.name, "revision": files.revision,
    }  # fmt: skip
    result.scope = _scope(f"a checkpoint in {checkpoint.format.name}", describe_scope(files, digests), source)

    def outcomes() -> Iterator[Outcome]:
        yield from hash_outcomes(files, digests)
        if comparison:
            yield from comparison.outcomes()
        yield from structure.outcomes()
        if architecture:
            yield fit_to_architecture(checkpoint, structure.shapes, architecture, has_source=source is not None)
        else:
            yield fit_to_unknown_architecture(checkpoint, structure.shapes, None if source else unknown)

    return len(digests) + len(checkpoint) + (len(comparison.source) if comparison else 0), outcomes()


def _read_bundle(
    result: Result, folder: Path, source: ModelFiles | None, device: str, allow_diagnostic: bool
) -> Checks:
    result.scope = _scope("a bundle", "structure, hashes and finite scales", source)
    reader = BundleReader(folder)
    manifest, component = reader.manifest, reader.component()
    result.facts["checkpoint"] = {
        "format": manifest.schema, "sha256": reader.sha256, "diagnostic": manifest.diagnostic,
        "model": manifest.backbone.name, "backbone_sha256": manifest.backbone.sha256,
    }  # fmt: skip
    if manifest.diagnostic and not allow_diagnostic:
        result.gaps.append(f"{DIAGNOSTIC} (--allow-diagnostic accepts that)")
    total = 1 + len(manifest.files) + (1 + len(manifest.projections) if source else 0)
    return total, bundle_outcomes(reader, component, source, device)


def _scope(kind: str, checked: str, source: ModelFiles | None) -> str:
    not_compared = "; its values were not compared with a source, which --against does"
    return f"{kind}: {checked}" + (f", and its values against {source.name}" if source else not_compared)


def summary(result: Result) -> Iterator[str]:
    """Yields the lines for the terminal on how far the tensors lie from their source."""
    steps = {outcome.name: outcome.facts["rms_steps"] for outcome in result.outcomes if "rms_steps" in outcome.facts}
    if len(result.failures) > max(8, len(result.outcomes) / 4):
        yield "many tensors fail: the whole export is wrong, or --against names another model than its source"
    if steps:
        usual = "plain rounding gives 0.29, or 0.2 in a float format"
        median = statistics.median(steps.values())
        yield f"error in steps (rms): the median tensor has {median:.2f}, and {usual}. The farthest:"
        for name in sorted(steps, key=steps.__getitem__, reverse=True)[:_TENSORS_SHOWN]:
            yield f"{steps[name]:8.2f}  {name}"
