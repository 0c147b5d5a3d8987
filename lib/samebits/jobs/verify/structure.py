"""What can be checked in a foreign checkpoint without its source."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from samebits.core.errors import DamagedData, InputError, some_of
from samebits.core.files.documents import read_document
from samebits.core.files.hashing import file_digest, on_all_cores
from samebits.core.files.model_files import MAX_JSON_BYTES, ModelFiles
from samebits.core.verdict import Outcome, Status
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.inference.packed.groups import projection_groups
from samebits.inference.packed.weight import WEIGHT_DTYPES

STRUCTURE, HASHES = "structure", "hashes"


def outcome_of(group: str, name: str, problem: str | None) -> Outcome:
    return Outcome(group, name, Status.FAIL if problem else Status.PASS, problem or "")


def hash_outcomes(files: ModelFiles) -> Iterator[Outcome]:
    """Checks the files whose SHA-256 is known: from their name in the hub's cache, or from a SHA256SUMS."""
    paths = sorted({tensor.path for tensor in files.tensors.values()})
    known: dict[Path, set[str]] = defaultdict(set)
    for path in paths:
        if re.fullmatch("[0-9a-f]{64}", blob := path.resolve().name):
            known[path].add(blob)
    if (sums := files.folder / "SHA256SUMS").is_file():
        listing = read_document(sums, MAX_JSON_BYTES).decode("utf-8-sig", errors="replace")
        lines = re.findall(r"^\s*([0-9a-fA-F]{64})[ \t]+\*?(?:\./)?(.*\S)", listing, re.MULTILINE)
        if not lines:
            raise InputError(f"{sums} has no line as `sha256sum` writes them, in UTF-8")
        for digest, name in lines:
            if files.folder / name in paths:
                known[files.folder / name].add(digest.lower())
    for path, digest in zip(known, on_all_cores(file_digest, known), strict=True):
        wrong = sorted(known[path] - {digest})
        yield outcome_of(HASHES, path.name, f"its SHA-256 is {digest}, not {wrong[0]}" if wrong else None)


def structure_outcomes(checkpoint: Checkpoint) -> Iterator[Outcome]:
    yield outcome_of(STRUCTURE, "every layer is there", _missing_layers(checkpoint))
    for module in checkpoint:
        try:
            shape = checkpoint[module].packed.shape
            problem = _against_config(checkpoint.files, module, shape)
        except DamagedData as error:
            problem = str(error)
        yield outcome_of(STRUCTURE, module, problem)
    unfit = [
        name
        for name, tensor in checkpoint.dense.items()
        if tensor.dtype in WEIGHT_DTYPES and name.endswith((".weight", ".bias"))
        if not all(piece.view(tensor.dtype).abs().amax().isfinite() for piece in tensor.pieces())
    ]
    yield outcome_of(STRUCTURE, "dense weights are finite", f"not finite: {some_of(unfit)}" if unfit else None)


def _missing_layers(checkpoint: Checkpoint) -> str | None:
    if not checkpoint:
        return f"the config says {checkpoint.format.name}, but no tensor is stored that way"
    modules = {*checkpoint, *checkpoint.files.weights}
    members: dict[int, set[str]] = defaultdict(set)
    for module in modules:
        if found := re.fullmatch(r"(?:model\.)?(?:language_model\.)?layers\.(\d{1,6})\.(.*)", module):
            members[int(found[1])].add(found[2].rpartition(".")[2])
    count = checkpoint.files.config.get("num_hidden_layers")
    if members and type(count) is int and (absent := set(range(min(count, 1 << 16))) - members.keys()):
        return f"config.json has {count} layers, and the files lack layer {some_of(list(map(str, sorted(absent))))}"
    for number, names in sorted(members.items()):
        for first, second in (("v_proj", "o_proj"), ("up_proj", "down_proj")):
            if first in names and not names & {second, "out_proj", "dense"}:
                return f"layer {number} has {first}, but no {second}"
    if checkpoint.files.config.get("model_type") in ("llama", "mistral", "qwen2", "qwen3", "ouro"):
        try:
            projection_groups(modules)
        except InputError as error:
            return str(error)
    return None


def _against_config(files: ModelFiles, module: str, shape: tuple[int, int]) -> str | None:
    found = re.fullmatch(r"model\.layers\.\d+\.(?:self_attn|mlp)\.(?:(k|v|gate|up)|o|down)_proj", module)
    hidden = files.config.get("hidden_size")
    if found and "kv_lora_rank" not in files.config and hidden not in (None, shape[1] if found[1] else shape[0]):
        return f"it is {list(shape)}, which does not fit the hidden size of {hidden} in config.json"
    return None
