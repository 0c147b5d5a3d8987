"""What a config asks for, according to transformers' own model on the meta device. No remote code is run."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import ModelFiles
from samebits.core.files.tensor_files import StoredTensor
from samebits.inference.architecture import Loading, meta_model
from samebits.inference.checkpoints.experts import Stored, unstacked
from samebits.inference.checkpoints.names import with_llama_names

_MAX_EXPERTS = 1024  # a config may claim more only if there are as many tensors


class UnknownArchitecture(Exception):
    """transformers has no model for this config."""


def built(files: ModelFiles) -> Any:
    """Returns the model on the meta device. Its `config` has every default filled in."""
    try:
        with _quietly():
            model = meta_model(files, torch.bfloat16)
    except InputError as error:
        raise UnknownArchitecture(str(error)[:400]) from error
    if model is None:
        named = files.config.get("architectures") or files.config.get("model_type")
        raise UnknownArchitecture(f"transformers has no code for {named}" if named else "config.json names none")
    return model


class Architecture:
    """Its names are those of transformers' model in memory, except that each expert has matrices of its own."""

    def __init__(self, files: ModelFiles) -> None:
        self.model = model = built(files)
        self.name, self._model_type = type(model).__name__, files.config.get("model_type")
        self._stacked = _described(model.state_dict())
        for name, tensor in self._stacked.items():
            if (
                ".experts." in name
                and len(tensor.shape) > 2
                and tensor.shape[0] > max(_MAX_EXPERTS, len(files.tensors))
            ):
                raise DamagedData(f"config.json has {tensor.shape[0]:,} experts, which is more than there are tensors")
        self.shapes = {name: tensor.shape for name, tensor in unstacked(self._stacked, self._model_type).items()}
        self.modules = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}
        self.tied: dict[str, str] = dict(model.all_tied_weights_keys)  # each copy's original
        if files.config.get("tie_word_embeddings") is False:  # T5's class ties its head whatever the config says
            self.tied.pop("lm_head.weight", None)
        self._optional = _any_of(getattr(model, "_keys_to_ignore_on_load_missing", None))
        self._unused = _any_of(getattr(model, "_keys_to_ignore_on_load_unexpected", None))
        self._names = {name: name for name in self.shapes}
        self._learned: set[str] = set()

    def learn(self, stored: Iterable[str]) -> None:
        """Finds out what the model calls these stored tensors. That takes a walk over the model, so pass many."""
        if not (new := set(stored) - self._learned):
            return
        loading, prefix = Loading(self.model, new), f"{self.model.base_model_prefix}."
        converted = {name: seen for conversion in loading.conversions for seen, name in conversion.stored.items()}
        for name, renamed in (loading.renamed | loading.unused | converted).items():
            renamed = with_llama_names(renamed)
            candidates = (renamed, prefix + renamed, renamed.removeprefix(prefix))
            self._names[name] = next((one for one in candidates if one in self.shapes or one in self._stacked), renamed)
        self._learned |= new

    def name_of(self, stored: str) -> str:
        """Returns what the model calls a stored tensor."""
        if stored not in self._names:
            self.learn([stored])
        return self._names[stored]

    def renamed(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        self.learn(tensors)
        return unstacked({self.name_of(name): tensor for name, tensor in tensors.items()}, self._model_type)

    def module_name(self, stored: str) -> str:
        return self.name_of(f"{stored}.weight").removesuffix(".weight")

    def classes(self, stored: str) -> list[str] | None:
        """Returns the names of a module's class and of its bases, or None if the model has no such module."""
        kind = self.modules.get(self.module_name(stored))
        return None if kind is None else [base.__name__ for base in kind.__mro__]

    def shapes_as_saved(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes after `save_pretrained`, which splits, joins or pads the tensors of some models."""
        # It has no public way to do that without writing, and some conversions do not run on the meta device.
        with suppress(Exception), _quietly():
            from transformers.core_model_loading import revert_weight_conversion

            saved = _described(revert_weight_conversion(self.model, self.model.state_dict()))
            return {name: tensor.shape for name, tensor in self.renamed(saved).items()}
        return self.shapes

    def may_lack(self, name: str) -> bool:
        return self._optional.search(name) is not None

    def ignores(self, name: str) -> bool:
        return self._unused.search(name) is not None


def _described(tensors: Mapping[str, torch.Tensor]) -> dict[str, StoredTensor]:
    return {name: StoredTensor(Path(), tensor.dtype, tuple(tensor.shape), 0) for name, tensor in tensors.items()}


def _any_of(patterns: list[str] | None) -> re.Pattern[str]:
    return re.compile("|".join(patterns or ["(?!)"]))


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences transformers' advice on running a model, which is not run here."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
