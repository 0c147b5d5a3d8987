"""What feeds each matrix. AWQ and SmoothQuant multiply a layer's columns, and divide whatever feeds them.

So the factors are not fitted freely. They are read off the feeding side, and a rescaling that nothing undoes shows.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import torch

_MULTIPLIES_BY_ONE_PLUS_WEIGHT = re.compile("gemma(?!3n|4)|nemotron$|qwen3_next|qwen3_5|qwen4|minimax_m3|muse_|step3p7")
_INPUT_NORMS = ("input_layernorm", "ln_1", "attention_norm")
_ATTENTION_NORMS = ("ln_attn", "self_attn_layer_norm", *_INPUT_NORMS)
# Where attention and MLP run side by side, as in Cohere, Falcon-7B and GPT-J, one norm feeds both.
_MLP_NORMS = (
    "pre_feedforward_layernorm", "pre_mlp_layernorm", "ln_mlp", "post_attention_layernorm", "ln_2", "ffn_norm",
    *_INPUT_NORMS,
)  # fmt: skip
_ATTENTION_INPUT = re.compile(
    r"\w*(?:attn|attention)\.(?:(?:q|k|v|qkv|q_a|gate|g)_proj|kv_a_proj_with_mqa|query_key_value|c_attn|W_pack"
    r"|in_proj_\w+|wq|wk|wv|wqkv)"
)
_MLP_INPUT = re.compile(
    r"(?:mlp|\w*moe|feed_forward)\.(?:(?:experts\.\d+|shared_experts?)\.)?"
    r"(?:(?:gate|up|gate_up)_proj|w1|w3|gate|router|shared_expert_gate|c_fc|fc_in|fc1|dense_h_to_4h)"
)
_SIBLING_NORMS = {"q_b_proj": "q_a_layernorm", "kv_b_proj": "kv_a_layernorm"}
_FED_BY_ROWS = {
    "o_proj": ("v_proj", "qkv_proj"), "out_proj": ("v_proj",), "down_proj": ("up_proj", "gate_up_proj"), "w2": ("w3",),
}  # fmt: skip
# In an MLP without a gate: the second layer, and the first.
_FIRST_LAYERS = {"c_proj": "c_fc", "fc_out": "fc_in", "fc2": "fc1", "dense_4h_to_h": "dense_h_to_4h"}
# These rows go into the residual stream, a score or an activation function, where no factor can be undone.
_FIXED_ROWS = re.compile(r"(?:q|k|o|out|gate|down|q_a|q_b)_proj|kv_a_proj_with_mqa|w2|gate|router|dense")
_FEEDS_NO_MATRIX = re.compile(r"[qk]_(?:layer)?norm|post_(?:attention|feedforward|mlp)_layernorm")


def block_of(module: str) -> str | None:
    """Returns the prefix of the numbered layer that holds a module, such as `model.layers.3.`."""
    return found[0] if (found := re.match(r"(?:.*?\.)??\d+\.", module)) else None


class Wiring:
    """`shapes` holds the shape of each module's weight, and `tensors` the names of the checkpoint's dense tensors."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], tensors: Container[str], config: dict[str, Any]) -> None:
        self._shapes, self._config = shapes, config.get("text_config") or config
        self._adds_one = _MULTIPLIES_BY_ONE_PLUS_WEIGHT.search(str(config.get("model_type"))) is not None
        self.norm_of: dict[str, str] = {}
        self.producer_of: dict[str, str] = {}  # the layer whose rows feed a layer's columns
        self.activation_of: dict[str, str] = {}  # the tensor by which AWQ divides the activation before a layer
        self._fixed_rows: set[str] = set()
        self._fixed_columns: set[str] = set()
        activation = "".join(
            str(self._config.get(key) or "") for key in ("hidden_act", "activation_function", "activation")
        )
        for module in (module for module, shape in shapes.items() if len(shape) == 2):
            parent, _, member = module.rpartition(".")
            scales = [f"{parent}.{name}.scales" for name in ("act", "gelu_impl", "act_fn", "activation_fn")]
            producers = [f"{parent}.{name}" for name in _FED_BY_ROWS.get(member, ())]
            first = f"{parent}.{_FIRST_LAYERS.get(member)}"
            if shapes.get(first, ())[:1] == shapes[module][1:]:  # a fused gate would make it twice as tall
                if activation == "relu":
                    producers = [first]
                elif "relu" not in activation:  # no factor passes through a GELU
                    self._fixed_rows.add(first)
                    self._fixed_columns.add(module)
            if member == "w2" and f"{parent}.w3" in shapes:
                self._fixed_rows.add(f"{parent}.w1")
            if norm := self._feeding_norm(module):
                self.norm_of[module] = norm
            elif member in (*_FIRST_LAYERS, "down_proj") and (found := [n for n in scales if n in tensors]):
                self.activation_of[module] = found[0]
            elif found := [name for name in producers if self._can_feed(name, module)]:
                self.producer_of[module] = found[0]
        self.consumer_of = {producer: module for module, producer in self.producer_of.items()}
        self._fed = self.norm_of.keys() | self.producer_of.keys() | self.activation_of.keys() | self._fixed_columns
        self.activation_scales = set(self.activation_of.values())
        self.norms_in: dict[str | None, set[str]] = defaultdict(set)  # those that feed a matrix, by block
        for norm in self.norm_of.values():
            self.norms_in[block_of(norm)].add(norm)
        self._open_blocks = {
            block_of(m) for m, shape in shapes.items() if len(shape) == 2 and 1 in self.unknown_dims(m)
        }

    def unknown_dims(self, module: str) -> tuple[int, ...]:
        """Returns the dimensions of a matrix along which it may be rescaled in a way that is not known here."""
        if block_of(module) is None:
            return ()
        member = module.rpartition(".")[2]
        rows_known = module in self.consumer_of or module in self._fixed_rows
        rows_known |= member in _FIRST_LAYERS or _FIXED_ROWS.fullmatch(member) is not None
        return (0,) * (not rows_known) + (1,) * (module not in self._fed)

    def may_feed_unknown(self, module: str) -> bool:
        """Returns whether this is a norm that may feed a matrix whose wiring is not known."""
        member = module.rpartition(".")[2]
        is_norm = len(self._shapes.get(module, ())) == 1 and re.search(r"norm|^ln", member, re.IGNORECASE)
        is_known = module in self.norms_in[block_of(module)] or _FEEDS_NO_MATRIX.fullmatch(member)
        return bool(is_norm) and not is_known and block_of(module) in self._open_blocks

    def feeding_rows(self, consumer: str, producer: str) -> torch.Tensor | None:
        """Returns, for each column of the consumer, the row of the producer that feeds it."""
        rows, columns = self._shapes[producer][0], self._shapes[consumer][-1]
        fed = torch.arange(columns)
        if consumer.endswith(("o_proj", "out_proj")) and rows != columns:
            heads = self._config.get("num_attention_heads", 0)
            shared = self._config.get("num_key_value_heads") or heads
            if (
                not all(type(count) is int and count > 0 for count in (heads, shared))
                or columns % heads
                or heads % shared
            ):
                return None
            size = columns // heads
            fed = fed // size // (heads // shared) * size + fed % size
        first = rows - int(fed.max()) - 1  # in a fused layer, v and up come last
        return fed + first if first >= 0 else None

    def adds_one(self, module: str) -> bool:
        """Returns whether this is a norm that multiplies by one plus its weight."""
        return self._adds_one and "norm" in module and not re.search("vision_tower|visual", module)

    def norm_factors(self, norm: str, source: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        """Returns the column factors that undo a norm's change."""
        one = int(self.adds_one(norm))
        return ((source + one) / (stored + one)).nan_to_num(1, 1, 1)

    def _can_feed(self, producer: str, consumer: str) -> bool:
        is_matrix = len(shape := self._shapes.get(producer, ())) == 2 and all(shape) and all(self._shapes[consumer])
        return is_matrix and self.feeding_rows(consumer, producer) is not None

    def _feeding_norm(self, module: str) -> str | None:
        block, (parent, _, member) = block_of(module) or "", module.rpartition(".")
        inner = module.removeprefix(block)
        if member in _SIBLING_NORMS:
            names = [f"{parent}.{_SIBLING_NORMS[member]}"]
        elif not block or not any(block + name in self._shapes for name in _ATTENTION_NORMS):
            return None  # as in OLMo 2, whose norms follow their layers
        elif self._config.get("do_layer_norm_before") is False or self._config.get("is_encoder_decoder"):
            return None
        elif _ATTENTION_INPUT.fullmatch(inner):
            names = [block + name for name in _ATTENTION_NORMS]
        elif _MLP_INPUT.fullmatch(inner):
            names = [block + name for name in _MLP_NORMS]
        else:
            names = [block + "final_layer_norm"] * (inner == "fc1")
        norm = next((name for name in names if name in self._shapes), None)
        return norm if norm and self._shapes[norm] == self._shapes[module][1:] else None
