"""Holds the names and shapes of a checkpoint's tensors against its architecture."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from samebits.core.errors import DamagedData, some_of
from samebits.core.verdict import Outcome
from samebits.inference.checkpoints.experts import Stored, chunks
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.jobs.verify.architecture import Architecture
from samebits.jobs.verify.counterparts import find_embeddings, find_head
from samebits.jobs.verify.dense import is_same
from samebits.jobs.verify.outcomes import STRUCTURE, outcome_of
from samebits.jobs.verify.wiring import block_of

NAME = "the tensors fit the architecture"
_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?(?:model\.)?layers\.(\d{1,9})\.(.*)")
_SPECULATIVE_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
Shapes = Mapping[str, tuple[int, ...]]


def is_beyond_the_layers(name: str, config: dict[str, Any]) -> bool:
    """Returns whether a tensor belongs to the layers for multi-token prediction, which the model itself never loads."""
    count, found = _text_settings(config).get("num_hidden_layers"), _LAYER.match(name)
    extra = max(
        (size for key in _SPECULATIVE_LAYERS if type(size := _text_settings(config).get(key)) is int), default=0
    )
    is_extra = found is not None and type(count) is int and count <= int(found[1]) < count + extra
    return is_extra or re.search(r"(?:^|[._])mtp", name) is not None


def fit_to_architecture(
    checkpoint: Checkpoint, shapes: Shapes, architecture: Architecture, has_source: bool
) -> Outcome:
    """`shapes` are those of the quantized weights. If there is a source, that says what must be there."""
    config, dense = checkpoint.files.config, architecture.renamed(checkpoint.dense)
    quantized = {architecture.name_of(f"{module}.weight"): module for module in checkpoint}
    held: dict[str, tuple[int, ...] | None] = {name: tensor.shape for name, tensor in dense.items()}
    for name, module in quantized.items():
        shape = shapes.get(module)  # None if the weight is damaged
        held[name] = shape[::-1] if shape and "Conv1D" in (architecture.classes(module) or ()) else shape

    wanted = architecture.shapes
    missing, misshapen = _misfits(held, wanted, architecture)
    if missing or misshapen:
        as_saved = architecture.shapes_as_saved()
        if sum(map(len, other := _misfits(held, as_saved, architecture))) < len(missing) + len(misshapen):
            wanted, (missing, misshapen) = as_saved, other
    extra = [
        name
        for name, shape in held.items()
        if name not in wanted and not architecture.ignores(name) and not is_beyond_the_layers(name, config)
        # GPTQ writers add a bias of zeros, and old models stored their causal mask as `attn.bias`.
        if name.endswith(".weight") or (name.endswith(".bias") and len(shape or ()) == 1 and dense[name].read().any())
    ]
    surplus = {name for name in extra if _has_no_place(name, architecture)}
    # A part that the model lacks altogether, such as another task's head, is never loaded.
    blocks = {f"{module}." for module in architecture.modules}
    unplaced = [name for name in extra if name not in surplus and (missing or block_of(name) in blocks)]
    sizes = sum(math.prod(wanted[name]) for name in missing), sum(math.prod(held[name] or (0,)) for name in unplaced)
    if unplaced and ("auto_map" in config or sizes[0] == sizes[1]):
        missing, misshapen = [], []  # this is another implementation's layout, of which transformers says nothing

    problems = [f"the files lack {some_of(missing)}"] * bool(missing and not has_source)
    problems += [f"config.json has no place for {some_of(sorted(surplus))}"] * bool(surplus)
    problems += [f"{n} is {list(held[n] or ())}, and config.json asks for {list(wanted[n])}" for n in misshapen[:3]]
    problems += _untied(checkpoint, dense, quantized, architecture.tied)
    doubt = f"{architecture.name} does not load {some_of(unplaced)}: only --against can tell whether that is right"
    return outcome_of(STRUCTURE, NAME, "\n".join(problems), doubt if unplaced and not has_source else None)


def _misfits(
    held: Mapping[str, tuple[int, ...] | None], wanted: Shapes, architecture: Architecture
) -> tuple[list[str], list[str]]:
    """Returns the tensors that are missing, and those that have another shape."""
    originals = {architecture.tied.get(name, name) for name in held}
    missing = [n for n in wanted if architecture.tied.get(n, n) not in originals and not architecture.may_lack(n)]
    return missing, [name for name, shape in held.items() if shape not in (None, wanted.get(name, shape))]


def fit_to_unknown_architecture(checkpoint: Checkpoint, shapes: Shapes, doubt: str | None) -> Outcome:
    """Checks what holds in every decoder that has Llama's names."""
    config = _text_settings(checkpoint.files.config)
    members: dict[int, set[str]] = defaultdict(set)
    for module in {*checkpoint, *(name.removesuffix(".weight") for name in checkpoint.dense)}:
        if (found := _LAYER.fullmatch(module)) and not is_beyond_the_layers(module, config):
            members[int(found[1])].add(found[2].rpartition(".")[2])
    problems, count = [], config.get("num_hidden_layers")
    if members and type(count) is int:
        if absent := [str(number) for number in range(min(count, 1 << 16)) if number not in members]:
            problems.append(f"config.json has {count} layers, and the files lack layer {some_of(absent)}")
        if doubt and max(members) >= count:
            doubt += f"; config.json has {count} layers, and the files have layer {max(members)}"
    for number, names in sorted(members.items()):
        for first, second in (("v_proj", "o_proj"), ("up_proj", "down_proj")):
            if first in names and not names & {second, "out_proj", "dense"}:
                problems.append(f"layer {number} has {first}, but no {second}")
    hidden = config.get("hidden_size")
    for module, shape in shapes.items():
        found = re.fullmatch(r"model\.layers\.\d+\.(?:self_attn|mlp)\.(?:(k|v|gate|up)|o|down)_proj", module)
        if found and "kv_lora_rank" not in config and hidden not in (None, shape[1] if found[1] else shape[0]):
            problems.append(f"{module} is {list(shape)}, which does not fit the hidden size of {hidden} in config.json")
    quantized = {f"{module}.weight": module for module in checkpoint}
    head, embeddings = (find([*checkpoint.dense, *quantized]) for find in (find_head, find_embeddings))
    if head and embeddings and checkpoint.files.config.get("tie_word_embeddings"):
        problems += _untied(checkpoint, checkpoint.dense, quantized, {head: embeddings})
    return outcome_of(STRUCTURE, NAME, "\n".join(problems[:3]), doubt)


def _text_settings(config: dict[str, Any]) -> dict[str, Any]:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def _has_no_place(name: str, architecture: Architecture) -> bool:
    """Returns whether a tensor is a bias that the config switches off, or is in a layer or expert too many."""
    if name.endswith(".bias") and name.replace(".bias", ".weight") in architecture.shapes:
        return True
    return any(
        name[: found.start()] + ".0" + name[found.end() :] in architecture.shapes
        and name[: found.end()] not in architecture.modules
        for found in re.finditer(r"\.\d+\b", name)
    )


def _untied(
    checkpoint: Checkpoint, dense: Mapping[str, Stored], quantized: Mapping[str, str], tied: Mapping[str, str]
) -> list[str]:
    """Describes the weights that the config ties, and that are stored as two different ones."""

    def first_rows(name: str) -> torch.Tensor:
        if name in quantized:
            return checkpoint[quantized[name]].rows(slice(64)).values()
        return next(chunks(dense[name])).float()

    problems = []
    for copy, original in tied.items():
        if not all(name in dense or name in quantized for name in (copy, original)):
            continue
        if copy in dense and original in dense:
            alike = dense[copy].shape == dense[original].shape and is_same(dense[copy], dense[original])
        else:
            try:
                first, second = (first_rows(name).flatten() for name in (copy, original))
            except DamagedData:  # it is reported by itself
                continue
            count = min(len(first), len(second))
            alike = bool((first[:count] - second[:count]).norm() <= 0.3 * second[:count].norm())
        if not alike:
            problems.append(f"config.json ties {copy} to {original}, and the two differ: a loader drops one of them")
    return problems
