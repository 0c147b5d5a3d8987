"""What transformers makes of a checkpoint's tensors as it loads them.

It renames some, and *converts* others: for example, it stacks all the experts of a layer into one tensor. It has no
public way to ask what became of which, so this module reads its conversion tables, and is the only one that does.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from samebits.core.errors import InputError
from samebits.core.files.model_files import ModelFiles


def meta_model(files: ModelFiles, dtype: torch.dtype) -> Any | None:
    """Returns the model on the meta device, or None if transformers cannot build it without code from the hub."""
    if not isinstance(model_type := files.config.get("model_type"), str):
        return None
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        return None
    try:
        settings = _to_build_from(transformers.PreTrainedConfig.get_config_dict(files.folder)[0], len(files.tensors))
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
        if config.architectures:
            kind = getattr(transformers, config.architectures[0], None)
        else:
            kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if kind is None or re.search(r"(get|load)_kernel\(", inspect.getsource(sys.modules[kind.__module__])):
            return None
        with torch.device("meta"):
            model = kind._from_config(config, dtype=dtype)
        # from_pretrained keeps some modules in float32, whatever the model's dtype.
        for pattern, kept in model._get_dtype_plan(dtype).items():
            for name, parameter in model.named_parameters():
                if re.search(pattern.replace("*", ".*"), name):
                    parameter.data = parameter.data.to(kept)
    except Exception as error:  # each architecture has its own ways to refuse a config
        cause = " ".join(str(error).split())
        raise InputError(f"transformers cannot build {files.name} from its config.json: {cause}") from error
    return model


def _to_build_from(settings: dict[str, Any], tensors: int) -> dict[str, Any]:
    """Returns a copy of a config without what may name code on the hub. Refuses more layers than the files can hold."""
    kept = {}
    for name, value in settings.items():
        if type(value) is int and re.search(r"(layers?|depth|blocks)$", name) and value > max(tensors, 1024):
            raise InputError(f"it gives {name} as {value:,}, and there are only {tensors:,} tensors")
        if not re.fullmatch(r"fusion_config|auto_map|_?(attn|experts)_implementation\w*", name):
            kept[name] = _to_build_from(value, tensors) if isinstance(value, dict) else value
    return kept


def is_from_transformers(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


@dataclass
class Conversion:
    """Stored tensors that transformers joins, splits or reorders together, and the loaded tensors that they become."""

    model: Any
    converter: Any
    loaded: list[str]
    stored: dict[str, str] = field(default_factory=dict)  # by the name that the converter sees, after renaming

    def undo(self, tensor_for: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the stored tensors by name that would give `tensor_for(name)` for each of the loaded names."""
        try:
            reverse, first = self.converter.reverse_transform(), None
            for name in self.loaded:
                key, pattern = reverse.rename_source_key(name)
                reverse.add_tensor(first := first or key, name, pattern, tensor_for(name))
            undone = reverse.convert(first, model=self.model, config=self.model.config)
            return {
                name: undone[seen][0] if isinstance(undone[seen], list) else undone[seen]
                for seen, name in self.stored.items()
            }
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"transformers makes {self.loaded[0]} in a way that samebits cannot undo") from error


class Loading:
    """Where the tensors with the names `stored` lie in a loaded model. A plain nn.Module keeps their names."""

    def __init__(self, model: nn.Module, stored: Iterable[str]) -> None:
        self.model, self.state = model, model.state_dict(keep_vars=True)
        self.renamed: dict[str, str] = {}  # the loaded name of each stored tensor that is loaded unchanged
        self.conversions: list[Conversion] = []
        self.unused: dict[str, str] = {}  # likewise, for those that the model has no place for
        if is_from_transformers(model):
            self._follow_transformers(stored)
        else:
            for name in stored:
                (self.renamed if name in self.state else self.unused)[name] = name

    def _follow_transformers(self, stored: Iterable[str]) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        model: Any = self.model
        transforms, prefix = get_model_conversion_mapping(model), model.base_model_prefix
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
        conversions: dict[str, Conversion] = {}
        for name in sorted(stored, key=dot_natural_key):
            loaded, pattern = rename_source_key(name, renamings, converters, prefix, self.state)
            if loaded not in self.state and name in self.state:
                loaded, pattern = name, None
            if loaded not in self.state:
                self.unused[name] = loaded
            elif pattern is None:
                self.renamed[name] = loaded
            else:
                seen = rename_source_key(name, renamings, [])[0]
                converter = next(one for one in converters if one.rename_source_key(seen)[1] is not None)
                unprefixed = converter.rename_source_key(seen)[0]
                seen = loaded.removesuffix(unprefixed) + seen if loaded.endswith(unprefixed) else seen.partition(".")[2]
                if loaded not in conversions:
                    first = converter.target_patterns[0]
                    targets = [loaded.replace(first, other) for other in converter.target_patterns]
                    conversions[loaded] = Conversion(model, converter, [one for one in targets if one in self.state])
                conversions[loaded].stored[seen] = name
        self.conversions = list(conversions.values())

    def unfilled(self) -> list[str]:
        """Returns the model's tensors that no stored one fills, apart from tied ones and those it declares optional."""

        def identity(tensor: torch.Tensor) -> object:
            return id(tensor) if tensor.is_meta else (tensor.device, tensor.data_ptr())

        names = [*self.renamed.values(), *(name for conversion in self.conversions for name in conversion.loaded)]
        filled = {identity(self.state[name]) for name in names}
        left = [name for name, tensor in self.state.items() if identity(tensor) not in filled]
        return [name for name in left if not self._declares("missing", name)]

    def surplus(self, stored: Iterable[str]) -> list[str]:
        """Returns those of these stored tensors that the model should have a place for, and has none.

        transformers may leave out a whole part, such as a vision tower, or layers that it declares unused, such as
        those for multi-token prediction. One more layer of a kind that it does load is a surplus.
        """
        unused = [name for name in stored if name in self.unused]
        if not is_from_transformers(self.model):
            return unused
        kinds = {_without_numbers(name) for name in self.state}
        expected = [name for name in unused if _without_numbers(self.unused[name]) in kinds]
        return [name for name in expected if not self._declares("unexpected", self.unused[name])]

    def _declares(self, kind: str, name: str) -> bool:
        patterns = getattr(self.model, f"_keys_to_ignore_on_load_{kind}", None) or ()
        return any(re.search(pattern, name) for pattern in patterns)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)
