"""The settings in config.json that decide what a model computes, and that exporters lose."""

from __future__ import annotations

from typing import Any

_ROTARY_DEFAULTS = {"rope_theta": 10000, "rope_type": "default", "factor": 1, "partial_rotary_factor": 1}
_OTHERS = (
    "num_attention_heads", "num_key_value_heads", "head_dim", "num_experts_per_tok", "total_ut_steps", "hidden_act",
    "rms_norm_eps", "sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar",
    "low_freq_factor", "high_freq_factor",
)  # fmt: skip


def changed_settings(config: dict[str, Any], source: dict[str, Any]) -> list[str]:
    held, wanted = _flattened(config), _flattened(source)
    if "model_type" in held and not held.get("by_layer_type"):
        held = _ROTARY_DEFAULTS | held
    return [
        f"{name} is {held[name]!r}, and the source's {wanted[name]!r}"
        for name in (*_ROTARY_DEFAULTS, *_OTHERS)
        if name in held and name in wanted and held[name] != wanted[name]
    ]


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings in one level, since releases of transformers keep the rotary ones in different places."""
    settings = config | _as_object(config.get("text_config"))
    rotary = _as_object(settings.get("rope_scaling")) | _as_object(settings.get("rope_parameters"))
    rotary = {"rope_type": rotary.get("type"), "by_layer_type": any(map(_as_object, rotary.values()))} | rotary
    return {name: value for name, value in (settings | rotary).items() if value is not None}


def _as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
