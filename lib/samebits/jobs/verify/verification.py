"""`samebits verify`: reads a bundle or another tool's checkpoint, checks it, and reports."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import BrokenFiles, ModelFiles, Progress, find_folder, open_model
from samebits.core.machine.devices import choose_device
from samebits.core.verdict import Outcome, Result
from samebits.inference.bundles.loading import DIAGNOSTIC
from samebits.inference.bundles.manifest import MANIFEST, UNFINISHED
from samebits.inference.bundles.reading import BundleReader
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.jobs.verify.against import Comparison
from samebits.jobs.verify.bundle import bundle_outcomes
from samebits.jobs.verify.structure import STRUCTURE, hash_outcomes, outcome_of, structure_outcomes

_TENSORS_SHOWN = 5
Checks = tuple[int, Iterator[Outcome]]  # about how many there are, and their outcomes as they run


def verify(
    result: Result,
    checkpoint: str,
    against: str | None = None,
    *,
    device: str | None = "cpu",
    allow_diagnostic: bool = False,
    progress: Progress = lambda done, total: None,
) -> None:
    """Fills in `result` as it goes, so that an interrupt keeps what is known."""
    choice = choose_device(device if against else device or "cpu")  # hashing needs no GPU
    result.gaps += filter(None, [choice.gap])
    if choice.device is None:
        return
    folder, source = find_folder(checkpoint), None if against is None else open_model(against)
    if source is not None and "quantization_config" in source.config:
        raise InputError(f"{source.name} is itself quantized: --against takes the dense model")
    # A foreign checkpoint may have a manifest of its own, and a bundle has no config.
    is_bundle = (folder / UNFINISHED).exists() or any(folder.glob("weights-?????.safetensors"))
    is_bundle |= (folder / MANIFEST).exists() and not (folder / "config.json").exists()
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


def _read_foreign(result: Result, folder: Path, source: ModelFiles | None, device: str) -> Checks:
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
        yield ("many tensors fail: the whole export is wrong, or --against names another model than its source")
    if steps:
        median = statistics.median(steps.values())
        yield (
            f"error in steps (rms): the median tensor has {median:.2f}, and plain rounding gives 0.29. The farthest:"
        )
        for name in sorted(steps, key=steps.__getitem__, reverse=True)[:_TENSORS_SHOWN]:
            yield (f"{steps[name]:8.2f}  {name}")
