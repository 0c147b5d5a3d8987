"""AWQ and SmoothQuant multiply a layer's columns, and divide whatever feeds them: a norm, or another layer's rows.

So the factors are not fitted freely. They are read off the feeding side, and a rescaling that nothing undoes shows.
"""

from __future__ import annotations

import re
from collections.abc import Container

import torch

from samebits.core.files.model_files import ModelFiles
from samebits.jobs.verify.steps import Reading

_FED_BY_ROWS = {"o_proj": ("v_proj", "qkv_proj"), "down_proj": ("up_proj", "gate_up_proj")}
_MULTIPLIES_BY_ONE_PLUS_WEIGHT = re.compile("gemma(?!3n|4)|nemotron$|qwen3_next|qwen3_5|qwen4|minimax_m3|muse_|step3p7")
_NORMS = {"attention": ("input_layernorm",), "mlp": ("pre_feedforward_layernorm", "post_attention_layernorm")}


def feeding_norm(module: str, modules: Container[str]) -> str | None:
    found = re.fullmatch(r"(.*\.\d+\.)(\w*(?:attn|attention)|mlp|\w*moe)\.(?:.*\.)?(\w+)", module)
    if found is None or found[3] in (*_FED_BY_ROWS, "out_proj"):
        return None
    names = _NORMS["attention" if "att" in found[2] else "mlp"]
    return next((found[1] + name for name in names if found[1] + name in modules), None)


def feeding_layer(module: str, modules: Container[str]) -> str | None:
    parent, dot, member = module.rpartition(".")
    return next((name for row in _FED_BY_ROWS.get(member, ()) if (name := parent + dot + row) in modules), None)


def feeding_rows(model: ModelFiles, consumer: str, producer: str) -> torch.Tensor | None:
    """Returns, for each column of the consumer, the row of the producer that feeds it."""
    rows, columns = model.tensors[f"{producer}.weight"].shape[0], model.tensors[f"{consumer}.weight"].shape[-1]
    fed = torch.arange(columns)
    if consumer.endswith("o_proj") and rows != columns:
        config = model.config.get("text_config") or model.config
        heads = config.get("num_attention_heads", 0)
        shared = config.get("num_key_value_heads") or heads
        if not all(type(count) is int and count > 0 for count in (heads, shared)) or columns % heads or heads % shared:
            return None
        size = columns // heads
        fed = fed // size // (heads // shared) * size + fed % size
    first = rows - int(fed.max()) - 1  # in a fused layer, v and up come last
    return fed + first if first >= 0 else None


def norm_factors(model: ModelFiles, source: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    """Returns the column factors that undo a norm's change."""
    one = int(_MULTIPLIES_BY_ONE_PLUS_WEIGHT.search(str(model.config.get("model_type"))) is not None)
    return ((source + one) / (stored + one)).nan_to_num(1, 1, 1)


def row_factors(reading: Reading, source: torch.Tensor) -> torch.Tensor:
    """Returns what each row of the source was multiplied by; exactly 1 unless the codes show otherwise."""
    factors = []
    for rows, band in reading.bands():
        codes, zeros = band.codes(), band.spread(band.zeros)
        target = (source[rows] / band.spread(band.scales)).nan_to_num_(0, 0, 0)
        # Small values round to zero and clipped ones stop short, so neither says much about the factor.
        weights = codes.abs().sub_(1).clamp_(0.01, 1) * torch.where((band.nibbles > 0) & (band.nibbles < 15), 1, 0.01)
        rough = (weights * codes.square()).sum(dim=1) / (weights * codes * target).sum(dim=1)
        # The second fit chooses its elements by the source, since choosing by the codes would favour their noise.
        predicted = rough[:, None] * target
        telling = (predicted.abs() > 0.75) & ((predicted + zeros - 7.5).abs() < 8)
        codes, target, count = codes * telling, target * telling, telling.sum(dim=1)
        length = target.norm(dim=1)
        slope = (codes * target).sum(dim=1) / length.square()
        noise = ((codes - slope[:, None] * target).norm(dim=1) / count.sqrt()).clamp(min=0.25)
        shown = ((slope - 1).abs() * length > 5 * noise) & (noise < 0.8) & (slope > 1e-6)
        factors.append(slope.where(shown, 1))
    return torch.cat(factors)
