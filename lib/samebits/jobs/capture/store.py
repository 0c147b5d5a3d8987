"""Writes a capture's folder, and reads it back with every byte verified."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.atomic import write_atomically
from samebits.core.files.documents import StoredFile, parse, read_document, serialize
from samebits.core.files.hashing import file_digest, listing_digest, on_all_cores, read_verified
from samebits.core.files.new_folders import FolderKind
from samebits.jobs.capture.records import MANIFEST, CaptureManifest, SequenceData, SequenceInfo, Shard, Sidecar
from samebits.jobs.capture.validation import require_room, require_sound

SHARD_BYTES = 16 << 20
claimed = FolderKind("a capture", MANIFEST, r"shard-\d{5,}\.(json|safetensors)").claimed
Sequences = Iterable[tuple[SequenceInfo, SequenceData]]


def write_capture(
    folder: Path, settings: CaptureManifest, sequences: Sequences, shard_bytes: int = SHARD_BYTES
) -> None:
    with claimed(folder) as finish:
        finish(write_shards(folder, settings, sequences, shard_bytes))


def write_shards(
    folder: Path, settings: CaptureManifest, sequences: Sequences, shard_bytes: int = SHARD_BYTES
) -> bytes:
    """Writes the sequences into a claimed folder, and returns the manifest that lists their files."""
    shards: list[Shard] = []
    infos: list[SequenceInfo] = []
    tensors: dict[str, torch.Tensor] = {}

    def store(name: str, content: bytes) -> StoredFile:
        write_atomically(folder / name, content)
        return StoredFile(name=name, bytes=len(content), sha256=hashlib.sha256(content).hexdigest())

    def flush() -> None:
        stem = f"shard-{len(shards):05}"
        sidecar = store(f"{stem}.json", serialize(Sidecar(sequences=tuple(infos))))
        shards.append(Shard(tensors=store(f"{stem}.safetensors", safetensors.torch.save(tensors)), sidecar=sidecar))
        infos.clear()
        tensors.clear()

    pending_bytes = 0
    for info, data in sequences:
        require_sound(settings, info, data)
        infos.append(info)
        parts = {f"{info.id}.{name}": part.contiguous() for name, part in vars(data).items() if part is not None}
        tensors.update(parts)
        pending_bytes += sum(part.nbytes for part in parts.values())
        if pending_bytes >= shard_bytes:
            flush()
            pending_bytes = 0
    if infos:
        flush()
    return serialize(replace(settings, shards=tuple(shards)))


class Capture:
    """Opening reads the manifest and the sidecars, and holds them to the files' sizes. Tensors are read later."""

    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST).is_file():
            cause = "its capture was interrupted" if any(folder.glob("shard-*")) else "it is no capture"
            raise InputError(f"{folder} has no {MANIFEST}: {cause}" if folder.is_dir() else f"{folder} is not a folder")
        self._folder = folder
        self.manifest = parse(CaptureManifest, read_document(folder / MANIFEST), folder / MANIFEST)
        self._files = [file for shard in self.manifest.shards for file in (shard.tensors, shard.sidecar)]
        self._require_sizes()
        self._infos = [
            parse(Sidecar, self._read(shard.sidecar), folder / shard.sidecar.name).sequences
            for shard in self.manifest.shards
        ]
        for shard, infos in zip(self.manifest.shards, self._infos, strict=True):
            require_room(self.manifest, infos, shard.tensors)
        self.sequences = sorted((info for infos in self._infos for info in infos), key=lambda info: info.id)
        for number, times in Counter(info.id for info in self.sequences).most_common(1):
            if times > 1:
                raise DamagedData(f"sequence {number} is in the capture {times} times")

    def _require_sizes(self) -> None:
        for name, times in Counter(file.name for file in self._files).most_common(1):
            if times > 1:
                raise DamagedData(f"{name} is listed in the manifest {times} times")
        for file in self._files:
            path = self._folder / file.name
            if not path.is_file():
                raise DamagedData(f"{file.name} is listed in the manifest, but missing")
            if path.stat().st_size != file.bytes:
                raise _altered(file)

    @property
    def digest(self) -> str:
        """Covers the settings and every file, but not the order in which the shards are listed."""
        settings = serialize(replace(self.manifest, shards=()))
        files = {file.name: file.sha256 for file in self._files}
        return listing_digest(files | {MANIFEST: hashlib.sha256(settings).hexdigest()})

    def verify_files(self) -> None:
        """Raises DamagedData unless every listed file has its size and its SHA-256, whichever split it belongs to."""
        self._require_sizes()
        digests = on_all_cores(file_digest, [self._folder / file.name for file in self._files])
        for file, digest in zip(self._files, digests, strict=True):
            if digest != file.sha256:
                raise _altered(file)

    def read(self, wanted: set[int]) -> Iterator[tuple[SequenceInfo, SequenceData]]:
        for shard, infos in zip(self.manifest.shards, self._infos, strict=True):
            if chosen := [info for info in infos if info.id in wanted]:
                yield from self._read_shard(shard, chosen)

    def _read_shard(self, shard: Shard, infos: list[SequenceInfo]) -> Iterator[tuple[SequenceInfo, SequenceData]]:
        try:
            tensors = safetensors.torch.load(self._read(shard.tensors))
        except (SafetensorError, KeyError) as error:
            raise DamagedData(f"{shard.tensors.name} is not a safetensors file") from error
        for info in infos:
            data = SequenceData(**{part.name: tensors.get(f"{info.id}.{part.name}") for part in fields(SequenceData)})  # type: ignore[arg-type]
            require_sound(self.manifest, info, data)
            yield info, data

    def _read(self, file: StoredFile) -> bytes:
        return bytes(read_verified(self._folder, file))


def _altered(file: StoredFile) -> DamagedData:
    return DamagedData(f"{file.name} does not have the size and the SHA-256 that the manifest gives")
