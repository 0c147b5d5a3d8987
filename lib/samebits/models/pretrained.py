"""Loads a Hugging Face causal model from a folder or by name. Nothing is unpickled, and no remote code runs."""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samebits.core.errors import InputError
from samebits.inference.checkpoints.formats import read_checkpoint
from samebits.models.decoded import add_channel_factors, decoded_state

DTYPES = ("auto", "bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Pretrained:
    name: str  # of a folder, only the last part
    model: Any
    tokenizer: Any

    @property
    def vocab_size(self) -> int:
        return self.model.get_output_embeddings().weight.shape[0]

    @property
    def max_positions(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def tokenizer_digest(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def read(self, tokens: torch.Tensor, cache: Any, last: int | torch.Tensor, **options: Any) -> tuple[Any, Any]:
        """Runs one step. Returns the output, with logits for the `last` tokens, and the cache for the next step."""
        # transformers is renaming this argument and this field.
        name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        output = self.model(input_ids=tokens, use_cache=True, logits_to_keep=last, **{name: cache}, **options)
        cache = output.get(name)
        if cache is None:
            raise InputError(f"{self.name} keeps no key-value cache, which samebits needs")
        return output, cache


def load_pretrained(name: str, device: str, dtype: str = "auto") -> Pretrained:
    require_dtype(dtype)
    model = load_causal_model(name, dtype).to(device)
    return Pretrained(Path(name).resolve().name if Path(name).exists() else name, model, load_tokenizer(name))


def require_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"the dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")


def load_causal_model(name: str, dtype: str | torch.dtype, *, decode: bool = False) -> Any:
    """Returns the frozen model. INT4 weights in compressed-tensors are dequantized, so that gives their dense twin.

    With `decode`, so are the weights of any other format, and whatever it says about activations is dropped.
    """
    with _loading(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if decode or _has_only_int4_weights(getattr(config, "quantization_config", None) or {}):
            model, loading = _load_dequantized(transformers, name, config, dtype)
        else:
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be left random")
    return model.requires_grad_(False).eval()


def _has_only_int4_weights(settings: dict[str, Any]) -> bool:
    """Returns whether this quantization_config has nothing but packed INT4 weights, which a dense model can hold."""
    schemes = (settings.get("config_groups") or {}).values()
    others = [settings.get(key) for key in ("kv_cache_scheme", "transform_config", "sparsity_config")]
    others += [scheme.get(key) for scheme in schemes for key in ("input_activations", "output_activations")]
    bits = {(scheme.get("weights") or {}).get("num_bits") for scheme in schemes}
    return settings.get("format") == "pack-quantized" and bits == {4} and not any(others)


def _load_dequantized(transformers: Any, name: str, config: Any, dtype: str | torch.dtype) -> tuple[Any, Any]:
    """Loads a checkpoint through samebits' own reader, since transformers would need the compressed-tensors package."""
    for settings in (config, config.get_text_config()):
        vars(settings).pop("quantization_config", None)
    if (kind := transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)) is None:
        raise InputError(f"transformers has none of the type {config.model_type}")
    checkpoint = read_checkpoint(name)
    state = decoded_state(checkpoint, dtype if isinstance(dtype, torch.dtype) else None)
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    model, loading = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype, output_loading_info=True)
    add_channel_factors(model, checkpoint)
    if (checkpoint.files.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.files.folder)
    return model, loading


def load_tokenizer(name: str) -> Any:
    with _loading(name) as transformers:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # the hub, transformers and safetensors each have their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} cannot be loaded as a causal language model: {cause}") from error
