"""Recognizes a checkpoint's format from its config, and reads its weights on demand."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import ModelFiles, open_model, read_settings
from samebits.core.files.tensor_files import StoredTensor
from samebits.inference.checkpoints import layouts
from samebits.inference.checkpoints.layouts import ImportedWeight, Parts

_GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_COMPRESSED_PARTS = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")


@dataclass(frozen=True)
class Format:
    name: str
    parts: tuple[str, ...]  # the endings of one weight's tensors
    read: Callable[[Parts], ImportedWeight]
    word_dim: int = 1  # the dimension of [N, K] along which eight nibbles share a word
    transformed: bool = False  # the weights were rotated, so they no longer resemble their source


class Checkpoint(Mapping[str, ImportedWeight]):
    """The INT4 weights by module name. Each is read from disk when it is asked for."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, self.format = files, _format_of(files)
        self._parts: dict[str, dict[str, StoredTensor]] = {}
        self.dense: dict[str, StoredTensor] = {}
        for name, tensor in sorted(files.tensors.items()):
            module, _, part = name.rpartition(".")
            if part in self.format.parts:
                self._parts.setdefault(module, {})[part] = tensor
            else:
                self.dense[name] = tensor
        if any(len(tensor.shape) > 2 for parts in self._parts.values() for tensor in parts.values()):
            raise _unsupported(f"{self.format.name} with stacked experts")

    def __getitem__(self, module: str) -> ImportedWeight:
        weight = self.format.read({part: tensor.read() for part, tensor in self._parts[module].items()})
        try:
            weight.packed.require_finite()
        except InputError as error:
            raise DamagedData(f"its scales are not usable: {error}") from error
        return weight

    def __contains__(self, module: object) -> bool:
        return module in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def read_checkpoint(checkpoint: str | os.PathLike[str]) -> Checkpoint:
    """Open a compressed-tensors, GPTQ or AWQ checkpoint: a folder or a Hugging Face name."""
    return Checkpoint(open_model(checkpoint))


def _format_of(files: ModelFiles) -> Format:
    text_config = files.config.get("text_config")
    found = [
        files.config.get("quantization_config") or files.config.get("compression_config"),
        text_config.get("quantization_config") if isinstance(text_config, dict) else None,
        *(
            settings and {"quant_method": method} | settings
            for name, method in (("quantize_config", "gptq"), ("quant_config", "awq"), ("hf_quant_config", "modelopt"))
            for settings in [read_settings(files.folder / f"{name}.json")]
        ),
    ]
    if not any(found):
        raise InputError(f"{files.name} is no bundle, and its config.json has no quantization_config: is it quantized?")
    try:
        first, *others = filter(None, found)
        settings = dict(first)
        method = str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "mlx or unnamed"))
        for other in others:  # a tool's own file may say more than the copy in config.json
            if other.get("quant_method") == method:
                settings = other | settings
        if method.lower() not in _RECOGNIZERS:
            raise _unsupported(method)
        return _RECOGNIZERS[method.lower()](settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"the quantization_config of {files.name} cannot be understood: {error!r}") from error


def _compressed_tensors(settings: dict[str, Any]) -> Format:
    schemes = list((settings.get("config_groups") or {}).values())
    for stored_as in [scheme.get("format") or settings["format"] for scheme in schemes] or [settings.get("format")]:
        if stored_as != "pack-quantized":
            raise _unsupported(f"compressed-tensors {stored_as}")
    weights = [scheme["weights"] for scheme in schemes if scheme.get("weights")]
    sizes = set()
    for scheme in weights:
        kind, strategy = scheme.get("type", "int"), scheme.get("strategy") or "group"
        if (kind, scheme["num_bits"]) != ("int", 4) or strategy not in ("group", "channel", "tensor"):
            raise _unsupported(f"compressed-tensors {kind}{scheme['num_bits']} by {strategy}")
        if strategy == "tensor" and not scheme.get("symmetric", True):
            raise _unsupported("compressed-tensors with one zero point a tensor")
        sizes.add(_group_size(scheme["group_size"] if strategy == "group" else -1))
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense" or not sizes:
        raise _unsupported(f"compressed-tensors {sparse}")
    symmetries = {bool(scheme.get("symmetric", True)) for scheme in weights}
    symmetric = symmetries.pop() if len(symmetries) == 1 else None
    read = partial(layouts.from_compressed_tensors, group_sizes=sizes, symmetric=symmetric)
    return Format("compressed-tensors", _COMPRESSED_PARTS, read, transformed=bool(settings.get("transform_config")))


def _gptq(settings: dict[str, Any]) -> Format:
    stored_as = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format") or stored_as not in ("gptq", "gptq_v2"):
        raise _unsupported(f"GPTQ in the {'marlin' if settings.get('is_marlin_format') else stored_as} layout")
    if settings.get("pack_dtype", "int32") != "int32":
        raise _unsupported(f"GPTQ packed in {settings['pack_dtype']}")
    schemes = [settings, *(settings | special for special in (settings.get("dynamic") or {}).values())]
    for scheme in schemes:
        if scheme["bits"] != 4:
            raise _unsupported(f"GPTQ with {scheme['bits']} bits")
    sizes = {_group_size(scheme.get("group_size", -1)) for scheme in schemes}
    symmetric, version = all(scheme.get("sym") is True for scheme in schemes), 2 if stored_as == "gptq_v2" else 1
    read = partial(layouts.from_gptq, group_sizes=sizes, symmetric=symmetric, version=version)
    return Format(f"GPTQ version {version}", _GPTQ_PARTS, read, transformed=bool(settings.get("rotation")))


def _awq(settings: dict[str, Any]) -> Format:
    bits = settings.get("bits") or settings["w_bit"]
    stored_as = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if bits != 4 or stored_as != "gemm" or "llm-awq" in str(settings.get("backend")):
        raise _unsupported(f"AWQ with {bits} bits in the {stored_as} layout, by {settings.get('backend', 'autoawq')}")
    size = _group_size(settings.get("group_size") or settings["q_group_size"])
    return Format("AWQ", _GPTQ_PARTS, partial(layouts.from_awq, group_sizes={size}, symmetric=None), word_dim=0)


_RECOGNIZERS = {"compressed-tensors": _compressed_tensors, "gptq": _gptq, "awq": _awq}


def _group_size(size: object) -> int:
    if type(size) is not int or (size < 1 and size != -1):
        raise ValueError(f"group size {size!r}")
    return size


def _unsupported(name: str) -> InputError:
    return InputError(f"unsupported format: {name}. samebits reads bundles, and 4-bit compressed-tensors, GPTQ and AWQ")
