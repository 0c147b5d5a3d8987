"""Compares the settings in two config.json files, once their defaults are filled in."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

from samebits.core.files.model_files import ModelFiles
from samebits.jobs.verify.architecture import Architecture, UnknownArchitecture, built

# Whether the head is tied is left to the tensors, since a quantizer may store a copy of it.
_HARMLESS = re.compile(
    r"_.*|.*_version|(?:torch_)?dtype|(?:quantization|compression)_config|auto_map|name_or_path"
    r"|use_cache|cache_implementation|return_dict|output_\w+|(?:attn|experts)_implementation|use_flash_attn\w*"
    r"|(?:pad|bos|eos|sep|decoder_start|forced_bos|forced_eos)_token_id|tokenizer_class|tie_word_embeddings"
    r"|initializer_\w+|init_std|\w*(?:dropout|pdrop|layerdrop|drop_path)\w*|\w*loss\w*|gradient_checkpointing"
    r"|pretraining_tp|ep_size|id2label|label2id|problem_type|chunk_size_feed_forward|task_specific_params"
    r"|transformers\.js_config|unsloth_\w+|is_llama_config"
)
# transformers 4 wrote these into nested configs. They matter only where a model's config declares them.
_LEFT_OVER = re.compile(
    r"(?:max|min)_length|do_sample|early_stopping|num_beams?(?:_groups)?|\w+_penalty|temperature|top_[kp]|typical_p"
    r"|\w*no_repeat_ngram_size|bad_words_ids|num_return_sequences|remove_invalid_values|\w*suppress_tokens|prefix"
    r"|return_dict_in_generate|torchscript|use_bfloat16|tf_legacy_loss|pruned_heads|finetuning_task|is_decoder"
    r"|add_cross_attention|cross_attention_hidden_size|tie_encoder_decoder"
)
# Engines read such settings even where transformers does not, so one that only the checkpoint has is no stray note.
_READ_BY_ENGINES = re.compile("rope|rotary|window|softcap|scal(?:e|ing)|multiplier|attention|attn|norm|expert|head|act")
_RESOLVED_INTO_LAYER_TYPES = ("max_window_layers", "sliding_window_pattern", "full_attention_interval")
_ROTARY_AT_THE_TOP = ["rope_theta", "partial_rotary_factor"]
_PLAIN_ROTARY = {"rope_type": "default", "factor": 1, "partial_rotary_factor": 1}


def changed_settings(
    files: ModelFiles, source: ModelFiles, architecture: Architecture | None, padded: Container[tuple[int, int]]
) -> tuple[list[str], list[str]]:
    """Returns the settings that differ, and those that may: the source leaves them to a default that is unknown.

    `padded` holds the sizes of the source's MLPs that were padded, each with the size that it was padded to.
    """
    configs, declared = [files.config, source.config], None
    with suppress(UnknownArchitecture):
        if architecture:
            configs = [model.config.to_dict() for model in (architecture.model, built(source))]
            declared = set(_declared(architecture.model.config))
    held, wanted = (dict(_flattened(config)) for config in configs)
    changed: list[str] = []
    doubtful: list[str] = []
    for name in sorted(held.keys() | wanted.keys()):
        ours, theirs, last = held.get(name), wanted.get(name), name.rpartition(".")[2]
        is_padding = "intermediate_size" in last and type(ours) is type(theirs) is int and (theirs, ours) in padded
        is_declared = "rope_parameters." in name or name in (declared or ())
        if ours == theirs or is_padding or _is_moot(name, held, wanted, is_declared):
            continue
        text = f"{name} is {_shown(ours)}, and the source's {_shown(theirs)}"
        if is_declared or None not in (ours, theirs):
            changed.append(text)
        elif theirs is not None:
            changed += [text] * (declared is None or theirs is not False)
        elif _READ_BY_ENGINES.search(last) and ours is not False:
            (doubtful if declared is None else changed).append(text)
    return changed, doubtful


def _is_moot(name: str, held: dict[str, Any], wanted: dict[str, Any], is_declared: bool) -> bool:
    """Returns whether a setting that differs has no effect, or is compared under another name."""
    prefix, dot, last = name.rpartition(".")
    if last in _RESOLVED_INTO_LAYER_TYPES and all(side.get(f"{prefix}{dot}layer_types") for side in (held, wanted)):
        return True
    switches = [f"{place}use_sliding_window" for place in (prefix + dot, "text_config.")]
    if last in ("max_window_layers", "sliding_window") and any(held.get(switch) is False for switch in switches):
        return True
    if None not in (held.get(name), wanted.get(name)):
        return not is_declared and _LEFT_OVER.fullmatch(last) is not None
    # Some releases of transformers wrote a multimodal model's settings both at the top and in its text_config.
    twin = name.removeprefix("text_config.") if name.startswith("text_config.") else f"text_config.{name}"
    side = wanted if held.get(name) is None else held
    is_copy = side[name] == held.get(twin) == wanted.get(twin) and not (is_declared and name.startswith("text_config."))
    return is_copy or last == "architectures" or (not is_declared and _LEFT_OVER.fullmatch(last) is not None)


def _declared(config: Any, prefix: str = "") -> Iterator[str]:
    for name in getattr(config, "__dataclass_fields__", ()):
        yield prefix + name
        if name in config.sub_configs:
            yield from _declared(getattr(config, name), f"{prefix}{name}.")


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting that matters by its dotted name. The rotary ones are put where transformers 5 keeps them."""
    settings = dict(settings)
    if "rope_parameters." not in prefix:
        parts = [settings.pop(name, None) for name in ("rope_scaling", "rope_parameters")]
        rotary = {name: settings.pop(name) for name in _ROTARY_AT_THE_TOP if name in settings}
        for part in parts:
            rotary |= part if isinstance(part, dict) else {"rope_type": part} if part else {}
        settings["rope_parameters"] = rotary
        width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
        if type(width) is type(heads) is int and heads:  # models work these out when they are unset
            usual = {"head_dim": width // heads, "num_key_value_heads": heads}
            settings |= {name: value for name, value in usual.items() if settings.get(name) is None}
    else:
        settings = {"rope_type": settings.pop("type", None)} | settings
        settings = {name: value for name, value in settings.items() if value != _PLAIN_ROTARY.get(name)}
    for name, value in settings.items():
        if isinstance(value, dict) and not _HARMLESS.fullmatch(str(name)):
            yield from _flattened(value, f"{prefix}{name}.")
        elif not _HARMLESS.fullmatch(str(name)):
            yield f"{prefix}{name}", list(value) if isinstance(value, tuple) else value


def _shown(value: object) -> str:
    text = "unset" if value is None else repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
