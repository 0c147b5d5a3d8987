"""What a config asks for, according to transformers' own model on the meta device. No remote code is run."""

from __future__ import annotations

import copy
import inspect
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from samebits.core.files.tensor_files import StoredTensor
from samebits.inference.checkpoints.experts import Stored, unstacked
from samebits.inference.checkpoints.names import with_llama_names

# Some of these name code on the hub, which transformers would fetch.
_NOT_ARCHITECTURE = re.compile(r"(quantization|compression|fusion)_config|auto_map|_?(attn|experts)_implementation\w*")
_COUNT = re.compile(r"(?:^|_)(?:layers?|depth|blocks|experts)$")
MAX_PARTS = 1024  # a config may claim more layers or experts than this only if there are as many tensors


class UnknownArchitecture(Exception):
    """transformers has no model for this config."""


def largest_count(settings: object) -> tuple[int, str]:
    """Returns the largest number of layers or experts in a config, and the name of its setting."""
    if not isinstance(settings, dict):
        return 0, ""
    own = [(value, name) for name, value in settings.items() if type(value) is int and _COUNT.search(name)]
    return max([(0, ""), *own, *map(largest_count, settings.values())])


def resolved_config(config: dict[str, Any]) -> Any:
    """Returns transformers' config object, in which every default is filled in."""
    with _quietly():
        import transformers

        model_type = str(config.get("model_type"))
        if config.get("architectures") or model_type not in transformers.CONFIG_MAPPING:
            return _model_class(config).config_class.from_dict(_cleaned(config))
        return transformers.CONFIG_MAPPING[model_type].from_dict(_cleaned(config))


class Architecture:
    """Its names are those of transformers' model in memory, except that each expert has matrices of its own."""

    def __init__(self, config: dict[str, Any]) -> None:
        with _quietly():
            # transformers has no public way to ask how its loader renames tensors, so its own functions are used.
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter, rename_source_key

            kind = _model_class(config)
            if re.search(r"(?:get|load)_kernel\(", inspect.getsource(sys.modules[kind.__module__])):
                raise UnknownArchitecture(f"{kind.__name__} would fetch code from the hub")
            with torch.device("meta"):
                model = kind(resolved_config(config))
            transforms = get_model_conversion_mapping(model)
        self.name, self._model_type, self._rename = kind.__name__, config.get("model_type"), rename_source_key
        self._renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
        self._prefix = f"{model.base_model_prefix}."
        self._model, self._stacked = model, _described(model.state_dict())
        self.shapes = {name: tensor.shape for name, tensor in unstacked(self._stacked, self._model_type).items()}
        self.modules = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}
        self.tied: dict[str, str] = dict(model.all_tied_weights_keys)  # each copy's original
        self._optional = _any_of(getattr(model, "_keys_to_ignore_on_load_missing", None))
        self._unused = _any_of(getattr(model, "_keys_to_ignore_on_load_unexpected", None))
        self.name_of = cache(self._name_of)

    def _name_of(self, stored: str) -> str:
        """Returns what the model calls a stored tensor."""
        renamed = with_llama_names(self._rename(stored, self._renamings, [])[0])
        for name in (renamed, stored):
            for candidate in (name, self._prefix + name, name.removeprefix(self._prefix)):
                if candidate in self.shapes or candidate in self._stacked:
                    return candidate
        return renamed

    def renamed(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        return unstacked({self.name_of(name): tensor for name, tensor in tensors.items()}, self._model_type)

    def module_name(self, stored: str) -> str:
        return self.name_of(f"{stored}.weight").removesuffix(".weight")

    def classes(self, stored: str) -> list[str] | None:
        """Returns the names of a module's class and of its bases, or None if the model has no such module."""
        kind = self.modules.get(self.module_name(stored))
        return None if kind is None else [base.__name__ for base in kind.__mro__]

    def shapes_as_saved(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes after `save_pretrained`, which splits, joins or pads the tensors of some models."""
        with suppress(UnknownArchitecture), _quietly():
            from transformers.core_model_loading import revert_weight_conversion

            saved = _described(revert_weight_conversion(self._model, self._model.state_dict()))
            return {name: tensor.shape for name, tensor in self.renamed(saved).items()}
        return self.shapes

    def may_lack(self, name: str) -> bool:
        return self._optional.search(name) is not None

    def ignores(self, name: str) -> bool:
        return self._unused.search(name) is not None


def _model_class(config: dict[str, Any]) -> Any:
    import transformers

    for name in map(str, config.get("architectures") or ()):
        kind = getattr(transformers, name, None)
        if inspect.isclass(kind) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if config.get("architectures") or str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        named = config.get("architectures") or config.get("model_type")
        raise UnknownArchitecture(f"transformers does not know {named}" if named else "config.json names none")
    settings = transformers.CONFIG_MAPPING[config["model_type"]]
    multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return (multimodal if settings in multimodal else transformers.MODEL_FOR_CAUSAL_LM_MAPPING)[settings]


def _cleaned(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return copy.deepcopy(settings)
    return {name: _cleaned(value) for name, value in settings.items() if not _NOT_ARCHITECTURE.fullmatch(str(name))}


def _described(tensors: Mapping[str, torch.Tensor]) -> dict[str, StoredTensor]:
    return {name: StoredTensor(Path(), tensor.dtype, tuple(tensor.shape), 0) for name, tensor in tensors.items()}


def _any_of(patterns: list[str] | None) -> re.Pattern[str]:
    return re.compile("|".join(patterns or ["(?!)"]))


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences transformers, and raises UnknownArchitecture for whatever it cannot build."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnknownArchitecture:
        raise
    except Exception as error:  # each model has its own ways to refuse a config
        raise UnknownArchitecture(f"transformers cannot build it: {' '.join(repr(error).split())[:300]}") from error
    finally:
        logging.set_verbosity(verbosity)
