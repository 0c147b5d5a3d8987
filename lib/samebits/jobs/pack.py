"""Packs a model into a bundle or a compressed-tensors checkpoint, and says what was written."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from samebits.core.errors import InputError
from samebits.inference.bundles.packing import write_bundle
from samebits.inference.export.writing import write_checkpoint


def pack_bundle(model: str, out: Path, component: Path | None, say: Callable[..., None], **options: Any) -> None:
    written = write_bundle(model, out, component=component, **options)
    manifest = written.manifest
    if manifest.diagnostic:
        say("the calibration was a partial run, so the bundle is marked diagnostic", colour="yellow")
    say(f"packed {len(manifest.projections):,} projections ({_size(manifest.packed_bytes)}) in {out}")
    say(f"the model's other tensors ({_size(written.dense_bytes)}) stay dense, and are not in the bundle")
    say(f"manifest SHA-256: {written.sha256}")


def pack_checkpoint(model: str, out: Path, component: Path | None, say: Callable[..., None], **options: Any) -> None:
    if component is not None:
        raise InputError(
            "a compressed-tensors checkpoint can hold neither input scalings nor per-loop variants: "
            "leave out --component, or pack a bundle"
        )
    exported = write_checkpoint(model, out, **options)
    say(f"packed {len(exported.projections):,} projections ({_size(exported.packed_bytes)}) in {out}")
    say(f"copied the other tensors ({_size(exported.dense_bytes)})" + "".join(f", {name}" for name in exported.copied))
    if not any(word in name for name in exported.copied for word in ("token", "vocab", "tekken")):
        say(f"{model} has no tokenizer, so the checkpoint has none", colour="yellow")


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"
