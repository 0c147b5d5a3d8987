"""Finds each tensor's counterpart in the source, which may name, stack, transpose or size it differently."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from samebits.core.files.model_files import ModelFiles
from samebits.core.files.tensor_files import StoredTensor
from samebits.inference.checkpoints.experts import Stored, TensorView, unstacked
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.jobs.verify.architecture import Architecture

_EMBEDDINGS = re.compile(r"(?!.*(?:vis|audio)).*(?:embed_tokens|wte|word_embeddings|embed_in)\.weight")
PADDED_DIMS = {"gate_proj": 0, "up_proj": 0, "down_proj": 1, "w1": 0, "w3": 0, "w2": 1}


def counterparts(checkpoint: Checkpoint, model: ModelFiles, architecture: Architecture | None) -> dict[str, Stored]:
    """Returns the source's tensors, under the checkpoint's names wherever it has them."""
    ours = {*checkpoint.dense, *(f"{module}.weight" for module in checkpoint)}
    theirs = unstacked(model.tensors, model.config.get("model_type"))
    if architecture:
        architecture.learn(theirs)
        stored_as = {architecture.name_of(name): name for name in ours}
        others = architecture.renamed({name: theirs.pop(name) for name in theirs.keys() - ours})
        theirs |= {stored_as.get(name, name): tensor for name, tensor in others.items()}
        architecture.learn(theirs)
        for module in checkpoint:  # GPT-2 keeps [K, N]
            tensor = theirs.get(f"{module}.weight")
            if isinstance(tensor, StoredTensor) and "Conv1D" in (architecture.classes(module) or ()):
                theirs[f"{module}.weight"] = TensorView(tensor, transposed=True)
    # A tied head may be stored or not.
    head, embeddings = find_head(ours), find_embeddings(theirs)
    if head and embeddings and not find_head(theirs):
        theirs[head] = theirs[embeddings]
    return theirs


def find_head(names: Iterable[str]) -> str | None:
    return next((name for name in names if name.endswith(("lm_head.weight", "embed_out.weight"))), None)


def find_embeddings(names: Iterable[str]) -> str | None:
    return min(filter(_EMBEDDINGS.fullmatch, names), key=len, default=None)


def unpadded_rows(is_zero: torch.Tensor, count: int) -> torch.Tensor | None:
    """Returns where the source's `count` rows lie in a matrix that was padded with zeros; None if it was not."""
    places, padding = torch.arange(len(is_zero)), len(is_zero) - count
    # The source may have rows of zeros too. Qwen's padding follows each of the first rows; most other comes last.
    for is_padding in (is_zero, places >= count, (places % 2 == 1) & (places < 2 * padding)):
        if int(is_padding.sum()) == padding and is_zero[is_padding].all():
            return places[~is_padding]
    return None


def padded(tensor: torch.Tensor, dim: int, size: int, places: torch.Tensor) -> torch.Tensor:
    shape = [size if axis == dim else length for axis, length in enumerate(tensor.shape)]
    return tensor.new_zeros(shape).index_copy_(dim, places, tensor)
