"""Understands each tool's quantization config: which modules are quantized, and in which scheme."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits.core.errors import InputError
from samebits.core.files.model_files import read_settings
from samebits.inference.checkpoints import layouts
from samebits.inference.checkpoints.grids import FP4, FP8, INT4, INT8
from samebits.inference.checkpoints.layouts import E8M0_DTYPES, WHOLE, GptqZeros, Scheme
from samebits.inference.checkpoints.names import Names, is_outside_the_language_model, listed_in, targeted_by
from samebits.inference.packed.weight import WEIGHT_DTYPES

Settings = dict[str, Any]
Classes = Collection[str] | None  # the names of a module's class and of its bases, if they are known
PROJECTION = re.compile(r".*\.(?:(?:q|k|v|o|qkv|gate|up|down|gate_up)_proj|w[123])")
_INTEGERS = {4: INT4, 8: INT8}
_PACKED_VALUES = partial(layouts.from_values, values="weight_packed")
_MXFP4 = Scheme(_PACKED_VALUES, FP4, (1, 32), scale_dtypes=E8M0_DTYPES)
_MXFP8 = Scheme(layouts.from_values, FP8, (1, 32), scale_dtypes=E8M0_DTYPES)
_NVFP4 = Scheme(
    partial(layouts.from_nvfp4, values="weight_packed", global_scale="weight_global_scale", divides=True),
    FP4, (1, 16), scale_dtypes=(torch.float8_e4m3fn,),
)  # fmt: skip


@dataclass(frozen=True)
class Format:
    name: str
    schemes: list[Scheme]
    scheme_for: Callable[[Names, Classes], Scheme | None]  # None if the config leaves the module dense
    may_be_dense: Callable[[Names], bool]  # although it has a scheme: loaders then go by the tensors, or skip it
    word_dim: int = 1  # the dimension of [N, K] along which codes share a word
    transformed: bool = False  # the weights were rotated, so they no longer resemble their source
    cache_scales: bool = False  # the KV cache is quantized, with static scales


def quantization_settings(folder: Path) -> list[Any]:
    """Returns every quantization config in a model's folder, beginning with that of config.json."""
    config = read_settings(folder / "config.json")
    text_config = config.get("text_config")
    found = [
        config.get("quantization_config") or config.get("compression_config"),
        text_config.get("quantization_config") if isinstance(text_config, dict) else None,
    ]
    for name, method in (
        ("quantize_config", "gptq"), ("quant_config", "awq"), ("hf_quant_config", "modelopt"),
        ("quantization_config", "auto-round"),
    ):  # fmt: skip
        settings = read_settings(folder / f"{name}.json")
        found.append(settings and {"quant_method": method} | settings)
    return list(filter(None, found))


def read_format(folder: Path, name: str) -> Format:
    """Recognizes a checkpoint's format from its config alone. `name` is for messages."""
    found = quantization_settings(folder)
    if not found:
        raise InputError(f"{name} is no bundle, and its config.json has no quantization_config: is it quantized?")
    try:
        settings, method = dict(found[0]), _method(found[0])
        for other in found[1:]:  # a tool's own file may say more than the copy in config.json
            if _method(other) == method:
                settings = other | settings
        if method not in _RECOGNIZERS:
            raise unsupported(method)
        return _RECOGNIZERS[method](settings)
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"the quantization_config of {name} cannot be understood: {error!r}") from error


def unsupported(name: str) -> InputError:
    known = "compressed-tensors, GPTQ, AWQ, AutoRound, ModelOpt, FP8 and MXFP4"
    return InputError(f"unsupported format: {name}. samebits reads bundles, and 4 and 8-bit {known} checkpoints")


def _method(settings: Settings) -> str:
    unnamed = "modelopt" if "quant_algo" in settings else "bitsandbytes" if "load_in_4bit" in settings else None
    method = str(settings.get("quant_method") or unnamed or "mlx or unnamed").lower()
    return re.sub(r"^intel/|(?<=^modelopt)_.*", "", method).replace("auto_round", "auto-round")


def _compressed_tensors(settings: Settings) -> Format:
    groups = list((settings.get("config_groups") or {}).values())
    by_target: dict[str, Scheme | None] = {}
    for group in groups:
        stored_as = group.get("format") or settings["format"]
        scheme = _compressed_scheme(group, stored_as) if group.get("weights") else None
        by_target |= dict.fromkeys(group.get("targets", ["Linear"]), scheme)
    schemes = [scheme for scheme in by_target.values() if scheme]
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense" or not schemes:
        raise unsupported(f"compressed-tensors {sparse if schemes else settings.get('format')}")
    ignore = set(settings.get("ignore") or ())
    # A pattern that says what a name must not be fits some alias of every module, so it accuses none.
    negative = {entry for entry in ignore if re.search(r"\(\?<?!", entry)}
    ignored, excused, targeted = targeted_by(ignore - negative), targeted_by(negative), targeted_by(by_target)
    class_targets = sorted(target for target in by_target if re.fullmatch(r"[A-Z]\w*", target))

    def scheme_for(names: Names, classes: Classes) -> Scheme | None:
        if classes is None:
            usual = "Embedding" if "embed" in names[0].rpartition(".")[2] else "Linear"
            others = [name for name in class_targets if by_target[name] and name not in ("Embedding", "Linear")]
            classes = [usual] if usual in by_target else others
        if ignored(names) or not ignore.isdisjoint(classes):
            return None
        return by_target.get(targeted(names) or next((name for name in class_targets if name in classes), ""))

    cache, untargeted = settings.get("kv_cache_scheme") or {}, any("targets" not in group for group in groups)
    return Format(
        "compressed-tensors", schemes, scheme_for, lambda names: untargeted or bool(excused(names)),
        transformed=bool(settings.get("transform_config")), cache_scales=bool(cache) and not cache.get("dynamic"),
    )  # fmt: skip


def _compressed_scheme(group: Settings, stored_as: str) -> Scheme:
    weights, size = group["weights"], group["weights"].get("group_size")
    kind, bits, symmetric = weights.get("type", "int"), weights["num_bits"], bool(weights.get("symmetric", True))
    strategy = weights.get("strategy") or ("tensor" if size is None else "group")
    if strategy == "block":
        block = _block(weights["block_structure"])
    else:
        block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}.get(strategy) or _block([1, size])

    plain = stored_as in ("int-quantized", "float-quantized", "naive-quantized")
    named = {"nvfp4-pack-quantized": _NVFP4, "mxfp4-pack-quantized": _MXFP4, "mxfp8-quantized": _MXFP8}.get(stored_as)
    if named and (kind, bits, block) == ("float", named.grid.bits, named.block):
        scheme = named
    elif plain and (kind, bits, symmetric) == ("float", 8, True):
        scheme = Scheme(layouts.from_values, FP8, block)
    elif kind == "int" and bits in _INTEGERS and plain:
        scheme = Scheme(layouts.from_values, _INTEGERS[bits], block, symmetric)
    elif kind == "int" and bits in _INTEGERS and stored_as == "pack-quantized" and (symmetric or block[0] == 1):
        scheme = Scheme(layouts.from_packed_integers, _INTEGERS[bits], block, symmetric)
    else:
        raise unsupported(
            f"compressed-tensors {stored_as}, {'a' * (not symmetric)}symmetric {kind}{bits} by {strategy}"
        )

    static = []
    for side in ("input", "output"):
        activations = group.get(f"{side}_activations")
        if activations and activations.get("dynamic") is not True:
            has_global_scale = activations.get("strategy") == "tensor_group" or activations.get("dynamic") == "local"
            static += [f"{side}_global_scale" if has_global_scale else f"{side}_scale"]
            static += [f"{side}_zero_point"] * (not activations.get("symmetric", True))
    return replace(scheme, activation_scales=tuple(static), reordered=weights.get("actorder") in (True, "group"))


def _gptq(settings: Settings) -> Format:
    stored_as = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format") or stored_as not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the {'marlin' if settings.get('is_marlin_format') else stored_as} layout")
    if settings.get("pack_dtype", "int32") != "int32":
        raise unsupported(f"GPTQ packed in {settings['pack_dtype']}")
    by_gptqmodel = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")).lower()
    version_1: GptqZeros = "less one with borrow" if by_gptqmodel else "each less one"
    scheme_of = partial(_gptq_scheme, zeros_stored=version_1 if stored_as == "gptq" else "as they are")
    usual = scheme_of(settings)
    special = [
        (re.compile(re.sub(r"^[+-]:", "", pattern)), None if pattern.startswith("-:") else scheme_of(settings | own))
        for pattern, own in (settings.get("dynamic") or {}).items()
    ]

    def scheme_for(names: Names, classes: Classes) -> Scheme | None:
        by_default = usual if settings.get("lm_head") or not _is_head(names) else None
        return next((scheme for pattern, scheme in special if any(map(pattern.match, names))), by_default)

    return Format(
        f"GPTQ version {1 if stored_as == 'gptq' else 2}", [usual, *(scheme for _, scheme in special if scheme)],
        scheme_for, lambda names: not _is_head(names), transformed=bool(settings.get("rotation")),
    )  # fmt: skip


def _gptq_scheme(settings: Settings, zeros_stored: GptqZeros) -> Scheme:
    if settings["bits"] not in _INTEGERS:
        raise unsupported(f"GPTQ with {settings['bits']} bits")
    layout, block = partial(layouts.from_gptq, zeros_stored=zeros_stored), _block([1, settings.get("group_size", -1)])
    symmetric, reordered = settings.get("sym") is True or None, bool(settings.get("desc_act"))
    return Scheme(layout, _INTEGERS[settings["bits"]], block, symmetric, reordered=reordered)


def _awq(settings: Settings) -> Format:
    excluded = settings.get("modules_to_not_convert") or ()
    recognized = _all_but("AWQ", _awq_scheme(settings), excluded)
    # With no list of dense modules, vLLM goes by the tensors.
    return replace(recognized, word_dim=0, may_be_dense=lambda names: not excluded or recognized.may_be_dense(names))


def _awq_scheme(settings: Settings) -> Scheme:
    bits = settings.get("bits") or settings["w_bit"]
    stored_as = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if bits != 4 or stored_as != "gemm" or "llm-awq" in str(settings.get("backend")):
        raise unsupported(f"AWQ with {bits} bits in the {stored_as} layout, by {settings.get('backend', 'autoawq')}")
    return Scheme(layouts.from_awq, INT4, _block([1, settings.get("group_size") or settings["q_group_size"]]), None)


def _fp8(settings: Settings) -> Format:
    """Recognizes DeepSeek's and Qwen's blocks, and one scale for each tensor. `weight_scale_inv` multiplies too."""
    if settings.get("fmt", "e4m3") != "e4m3" or settings.get("expert_dtype", "fp8") != "fp8":
        raise unsupported(f"fp8 in {settings.get('fmt', 'e4m3')}, with {settings.get('expert_dtype', 'fp8')} experts")
    static = ("input_scale",) * (settings.get("activation_scheme") == "static")
    excluded = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ())]
    return _all_but("FP8", replace(_fp8_scheme(settings.get("weight_block_size")), activation_scales=static), excluded)


def _fp8_scheme(block: Iterable[object] | None) -> Scheme:
    layout = partial(
        layouts.from_values, scales=["weight_scale_inv"] if block else ["weight_scale", "weight_scale_inv"]
    )
    return Scheme(layout, FP8, _block(block or (WHOLE, WHOLE)), scale_dtypes=WEIGHT_DTYPES + E8M0_DTYPES)


def _gpt_oss(settings: Settings) -> Format:
    scheme = replace(_MXFP4, layout=partial(layouts.from_values, values="blocks", scales=["scales"]))
    recognized = _all_but("MXFP4", scheme, settings.get("modules_to_not_convert") or ())
    return replace(recognized, may_be_dense=lambda names: ".experts." not in names[0])


def _modelopt(settings: Settings) -> Format:
    settings = settings.get("quantization", {}) | settings
    excluded = settings.get("ignore", settings.get("exclude_modules")) or ()
    cache_scales = bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
    if str(settings["quant_algo"]).upper() != "MIXED_PRECISION":
        return replace(_all_but("ModelOpt", _modelopt_scheme(settings), excluded), cache_scales=cache_scales)
    by_name = {name: _modelopt_scheme(own) for name, own in settings["quantized_layers"].items()}
    is_excluded = listed_in(excluded)

    def scheme_for(names: Names, classes: Classes) -> Scheme | None:
        return None if is_excluded(names) else next((by_name[name] for name in names if name in by_name), None)

    return Format("ModelOpt", list(by_name.values()), scheme_for, lambda names: False, cache_scales=cache_scales)


def _modelopt_scheme(settings: Settings) -> Scheme:
    nvfp4 = partial(layouts.from_nvfp4, values="weight", global_scale="weight_scale_2", divides=False)
    size, static = settings.get("group_size"), ("input_scale",)
    by_block = partial(layouts.from_values, scales=["weight_scale", "weight_scale_inv"])
    schemes = {
        "FP8": Scheme(layouts.from_values, FP8, (WHOLE, WHOLE), activation_scales=static),
        "W8A16_FP8": Scheme(layouts.from_values, FP8, (WHOLE, WHOLE)),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme(layouts.from_values, FP8, (1, WHOLE)),
        "FP8_PB_WO": Scheme(by_block, FP8, _block([size or 128] * 2)),
        "NVFP4": replace(_NVFP4, layout=nvfp4, block=_block([1, size or 16]), activation_scales=static),
        "W4A16_NVFP4": replace(_NVFP4, layout=nvfp4, block=_block([1, size or 16])),
        "MXFP4": replace(_MXFP4, layout=layouts.from_values),
        "MXFP8": _MXFP8,
    }
    if (algorithm := str(settings["quant_algo"]).upper()) not in schemes or settings.get("weight_scale_encoding"):
        raise unsupported(f"ModelOpt {algorithm} {settings.get('weight_scale_encoding') or ''}".strip())
    return schemes[algorithm]


def _auto_round(settings: Settings) -> Format:
    usual, blocks = _auto_round_scheme(settings), settings.get("block_name_to_quantize") or ()
    prefixes = tuple(prefix.strip() for prefix in (blocks.split(",") if isinstance(blocks, str) else blocks))
    special = {name: _auto_round_scheme(settings | own) for name, own in (settings.get("extra_config") or {}).items()}
    patterns = {name: re.compile(name) for name in special if re.search(r"[*+?^$()\[\]|\\]", name)}

    def scheme_for(names: Names, classes: Classes) -> Scheme | None:
        by_pattern = (entry for entry, pattern in patterns.items() if any(map(pattern.search, names)))
        if entry := next((name for name in names if name in special), None) or next(by_pattern, None):
            return special[entry]
        in_blocks = any(name.startswith(prefixes) for name in names) if prefixes else not _is_head(names)
        return usual if in_blocks else None

    packed_as_awq = usual is not None and usual.layout is layouts.from_awq
    return Format(
        "AutoRound", [scheme for scheme in (usual, *special.values()) if scheme], scheme_for, _is_often_dense,
        word_dim=0 if packed_as_awq else 1, transformed=bool(settings.get("rotation_config")),
    )  # fmt: skip


def _auto_round_scheme(settings: Settings) -> Scheme | None:
    kind, bits, size = settings.get("data_type") or "int", settings["bits"], settings.get("group_size")
    packing = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    if bits >= 16:
        return None
    if kind.startswith("int") and "awq" in packing:
        return _awq_scheme({"bits": bits, "group_size": size})
    if kind.startswith("int") and "llm_compressor" not in packing:
        is_version_1 = "gptq" in packing and "gptqmodel" not in packing
        return _gptq_scheme(settings, "each less one" if is_version_1 else "as they are")
    if kind.startswith("mx_fp") and "e5m2" not in kind and (bits, size) in ((4, 32), (8, 32)):
        return _MXFP4 if bits == 4 else _MXFP8
    if kind.startswith("nv_fp") and (bits, size) == (4, 16):
        static = "static_gs" in str(settings.get("act_data_type")) and settings.get("act_bits", 16) < 16
        return replace(_NVFP4, activation_scales=("input_global_scale",) * static)
    if (kind, bits) == ("fp", 8) and isinstance(size, list):
        return _fp8_scheme(size)
    raise unsupported(f"AutoRound {kind} with {bits} bits, packed as {packing}")


_RECOGNIZERS = {
    "compressed-tensors": _compressed_tensors, "gptq": _gptq, "awq": _awq, "fp8": _fp8, "mxfp4": _gpt_oss,
    "modelopt": _modelopt, "auto-round": _auto_round,
}  # fmt: skip


def _all_but(name: str, scheme: Scheme, excluded: Collection[str]) -> Format:
    """Returns a format with one scheme for all modules but the excluded ones."""
    is_excluded = listed_in(excluded)

    def may_be_dense(names: Names) -> bool:  # some loaders take any part of a name for an entry
        return _is_often_dense(names) or any(entry in name for name in names for entry in excluded)

    return Format(name, [scheme], lambda names, classes: None if is_excluded(names) else scheme, may_be_dense)


def _is_often_dense(names: Names) -> bool:
    """Returns whether writers leave this module dense without saying so."""
    return is_outside_the_language_model(names[0]) or not PROJECTION.fullmatch(names[0])


def _is_head(names: Names) -> bool:
    return names[0].endswith("lm_head")


def _block(sizes: Iterable[object]) -> tuple[int, int]:
    rows, columns = sizes
    if type(rows) is not int or type(columns) is not int or any(n < 1 and n != WHOLE for n in (rows, columns)):
        raise ValueError(f"block or group size {sizes!r}")
    return rows, columns
