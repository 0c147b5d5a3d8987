"""The files of an export other than its weights, and the claim on its folder."""

from __future__ import annotations

import fnmatch
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samebits.core.errors import InputError
from samebits.core.files.atomic import write_atomically
from samebits.core.files.documents import read_document
from samebits.core.files.model_files import ModelFiles
from samebits.core.files.new_folders import FolderKind
from samebits.core.files.tensor_files import INDEX

SUMS = "SHA256SUMS"
_TEMPLATES = "additional_chat_templates"
# What travels with the weights. A list of what to take keeps other weights and private files out of a published folder.
_COMPANIONS = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "vocab.txt", "merges.txt", "tokenizer.model*", "spiece.model", "sentencepiece.bpe.model", "tekken.json",
    "*.tiktoken", "chat_template.jinja", "chat_template.json", f"{_TEMPLATES}/*.jinja", "generation_config.json",
    "*processor_config.json", "LICENSE*", "NOTICE*",
)  # fmt: skip
_WRITTEN = (*_COMPANIONS, SUMS, INDEX, "model.safetensors", "model-?????-of-?????.safetensors")
# No loader opens a folder without its config, so that is written last.
CHECKPOINT = FolderKind("packing", "config.json", "|".join(map(fnmatch.translate, _WRITTEN)))


def companions(model: str | os.PathLike[str], files: ModelFiles) -> list[str]:
    """Returns the names of the tokenizer, chat template and other settings in the model's folder, once downloaded."""
    if not Path(model).expanduser().is_dir():
        import huggingface_hub

        try:
            huggingface_hub.snapshot_download(str(model), revision=files.revision, allow_patterns=list(_COMPANIONS))
        except Exception as error:  # the hub and its HTTP client each have their own kinds
            raise InputError(f"the tokenizer of {model} cannot be had: {' '.join(str(error).split())}") from error
    found = {path for pattern in _COMPANIONS for path in files.folder.glob(pattern) if not path.is_dir()}
    return sorted(str(path.relative_to(files.folder)) for path in found if not path.name.startswith("."))


@contextmanager
def copying(folder: Path, source: Path, names: list[str]) -> Iterator[None]:
    """Copies the companions into a claimed folder. Unless the block finishes it, their subfolder is removed again."""
    try:
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            write_atomically(folder / name, read_document(source / name))
        yield
    finally:
        if not (folder / CHECKPOINT.last).exists():
            shutil.rmtree(folder / _TEMPLATES, ignore_errors=True)
