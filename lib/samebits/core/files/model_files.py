"""The safetensors files and the config of a Hugging Face model, with no tensor read yet."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.core.errors import InputError, some_of
from samebits.core.files.documents import parse, read_document
from samebits.core.files.hashing import on_all_cores
from samebits.core.files.tensor_files import INDEX, StoredTensor, read_header, read_index, tensor_files

MAX_JSON_BYTES = 64 << 20
Progress = Callable[[float, float], None]  # the work done, and the work in all


class BrokenFiles(InputError):
    """The files are not whole. That is bad input, except where they are what is being judged."""


@dataclass(frozen=True)
class ModelFiles:
    name: str  # of a folder, only the last part
    revision: str | None  # the hub's commit
    folder: Path
    config: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @property
    def weights(self) -> dict[str, StoredTensor]:
        """Returns the tensors named MODULE.weight, by module."""
        return {name.removesuffix(".weight"): t for name, t in self.tensors.items() if name.endswith(".weight")}

    def digests(self, progress: Progress = lambda done, total: None) -> dict[str, str]:
        """Returns each tensor's SHA-256, which does not depend on how the model is cut into files."""
        names = sorted(self.tensors, key=lambda name: -self.tensors[name].nbytes)
        digests, done, total = {}, 0, sum(tensor.nbytes for tensor in self.tensors.values())
        for name, digest in zip(names, on_all_cores(lambda name: self.tensors[name].digest(), names), strict=True):
            digests[name] = digest
            progress(done := done + self.tensors[name].nbytes, total)
        return dict(sorted(digests.items()))


def find_folder(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    with_tokenizer: bool = False,
    with_weights: bool = True,
) -> Path:
    """Returns the folder itself, or downloads a Hugging Face name. Pickled weights are never fetched."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise InputError(f"{model} is a folder, and only a Hugging Face name takes a revision")
        return path
    if path.exists():
        raise InputError(f"{model} is a file: give the folder that holds it")
    if not isinstance(model, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
        raise InputError(f"{model} is not a folder")
    import huggingface_hub.utils

    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    wanted, unwanted = ["*.json", "SHA256SUMS"], ["*/*", "consolidated*"]
    wanted += ["*.safetensors"] * with_weights + ["merges.txt", "*.model", "chat_template.jinja"] * with_tokenizer
    try:
        download = huggingface_hub.snapshot_download
        return Path(str(download(model, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted)))
    except Exception as error:  # the hub and its HTTP client each have their own kinds
        cause = " ".join(str(error).split())  # the advice, such as to log in, comes after the first line
        raise InputError(f"{model} is not a folder, and cannot be had from Hugging Face: {cause}") from error


def open_model(model: str | os.PathLike[str], revision: str | None = None) -> ModelFiles:
    folder = find_folder(model, revision)
    place = folder.resolve()
    cached = re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", str(place))
    name, commit = (cached[1].replace("--", "/"), cached[2]) if cached else (place.name, None)
    return ModelFiles(name, commit, folder, read_settings(folder / "config.json"), _stored_tensors(folder))


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if there is no such file."""
    return parse(dict[str, Any], read_document(path, MAX_JSON_BYTES), path) if path.is_file() else {}


def _stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    index = folder / INDEX
    listed = read_index(index) if index.is_file() else None
    if listed is None and not any(folder.glob("*.safetensors")) and any(folder.glob("*.bin")):
        raise InputError(f"{folder} holds pickled weights (.bin), which samebits never opens: save them as safetensors")
    files = {path.name: path for path in tensor_files(folder)}
    if listed is not None:
        if absent := sorted(set(listed.values()) - files.keys()):
            raise BrokenFiles(f"{index} lists {some_of(absent)}, which the folder lacks")
        files = {name: files[name] for name in sorted(set(listed.values()))}
    _require_every_shard(folder, list(files))

    tensors: dict[str, StoredTensor] = {}
    for path in files.values():
        with path.open("rb") as file:
            try:
                stored = read_header(path, file)
            except InputError as error:
                raise BrokenFiles(str(error)) from error
        if twice := sorted(stored.keys() & tensors.keys()):
            raise BrokenFiles(f"{twice[0]} is in both {tensors[twice[0]].path} and {path.name}")
        tensors |= stored
    for name, file_name in (listed or {}).items():
        if name not in tensors:
            raise BrokenFiles(f"{index} lists {name} in {file_name}, which lacks it")
        if tensors[name].path.name != file_name:
            raise BrokenFiles(f"{index} lists {name} in {file_name}, not in {tensors[name].path.name}: swapped shards")
    return tensors


def _require_every_shard(folder: Path, names: list[str]) -> None:
    numbered = [found for name in names if (found := re.search(r"-\d+-of-(\d{1,9})\.safetensors$", name))]
    if numbered and len(numbered) < int(numbered[0][1]):
        raise BrokenFiles(f"{folder} holds only {len(numbered)} of {int(numbered[0][1])} shards")
