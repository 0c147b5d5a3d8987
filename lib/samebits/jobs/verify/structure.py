"""What can be checked in each tensor of a foreign checkpoint without its source."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator

import torch

from samebits.core.errors import DamagedData, some_of
from samebits.core.verdict import Outcome
from samebits.inference.checkpoints.configs import PROJECTION
from samebits.inference.checkpoints.experts import Stored, chunks
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.inference.checkpoints.grids import FP4
from samebits.inference.checkpoints.layouts import Scheme
from samebits.inference.checkpoints.names import aliases, is_outside_the_language_model
from samebits.inference.checkpoints.weight import ImportedWeight
from samebits.inference.packed.weight import WEIGHT_DTYPES
from samebits.jobs.verify.architecture import Architecture
from samebits.jobs.verify.completeness import is_beyond_the_layers
from samebits.jobs.verify.outcomes import STRUCTURE, outcome_of
from samebits.jobs.verify.steps import spread_over

# The scales and zero points of activations and of the KV cache, which no source has.
CALIBRATED = re.compile(
    r"(?:input|output|activation|[qkv]|kv|prob)_(?:global_)?(?:scale|zero_point)|[kv]_bias|input_scale_ub"
)
_ROUTER = re.compile(r".*\.(?:gate|router|shared_expert_gate)")


class Structure:
    """Reads each quantized weight once, and remembers whether its parts fit each other and the config."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture | None) -> None:
        self._checkpoint, self._architecture = checkpoint, architecture
        self._problems: dict[str, str | None] = {}
        self.shapes: dict[str, tuple[int, int]] = {}  # of the weights that could be read
        self.schemes = {module: checkpoint.format.scheme_for(*self._described(module)) for module in checkpoint}

    def read(self, module: str) -> ImportedWeight | None:
        """Returns a quantized weight, or None if it cannot be read."""
        scheme = self.schemes[module]
        unnamed = None if scheme else "it is stored quantized, and the config ignores it or does not target it"
        try:
            weight = self._checkpoint.read(module, scheme)
        except DamagedData as error:
            self._problems[module] = unnamed or f"{error} (the config says {scheme})"
            return None
        self.shapes[module] = weight.shape
        self._problems[module] = unnamed or _implausible(weight) or self._missing_activation_scales(module, scheme)
        return weight

    def outcomes(self) -> Iterator[Outcome]:
        for module in self._checkpoint:
            if module not in self._problems:
                self.read(module)
            yield outcome_of(STRUCTURE, module, self._problems[module])
        yield outcome_of(STRUCTURE, "the config names the dense layers", self._unexpectedly_dense())
        dense = self._checkpoint.dense
        unfit = [name for name, tensor in dense.items() if not _is_sound(name, tensor)]
        scales = [name for name in unfit if name.endswith(("_scale", ".scales"))]
        weights = sorted(set(unfit) - set(scales))
        yield outcome_of(
            STRUCTURE, "dense weights are finite", f"not finite floats: {some_of(weights)}" if weights else None
        )
        problem = f"not finite and positive: {some_of(scales)}" if scales else None
        missing, doubt = self._missing_cache_scales()
        yield outcome_of(STRUCTURE, "activation and cache scales", problem or missing, doubt)

    def _described(self, module: str) -> tuple[list[str], list[str] | None]:
        if self._architecture is None:
            return aliases(module), None
        return aliases(module, self._architecture.module_name(module)), self._architecture.classes(module)

    def _missing_activation_scales(self, module: str, scheme: Scheme | None) -> str | None:
        for name in scheme.activation_scales if scheme else ():
            spellings = {name, name.replace("input_scale", "activation_scale")}
            if not any(f"{module}.{spelling}" in self._checkpoint.dense for spelling in spellings):
                return f"{name} is missing, and the config says that the activations have static scales"
        return None

    def _unexpectedly_dense(self) -> str | None:
        """Describes the dense matrices that a loader would take for quantized ones."""
        checkpoint, architecture, kind = self._checkpoint, self._architecture, self._checkpoint.format
        if not checkpoint:
            return f"the config says {kind.name}, but no tensor is stored that way"
        dense = [name for name, tensor in checkpoint.dense.items() if len(tensor.shape) == 2]
        if architecture:  # a tied head is dense, whether it is stored or not
            stored = {architecture.name_of(name) for name in (*dense, *(f"{module}.weight" for module in checkpoint))}
            dense += [name for name, original in architecture.tied.items() if name not in stored]
        quantized_alike, found = {_without_numbers(module) for module in checkpoint}, []
        for module in (name.removesuffix(".weight") for name in dense if name.endswith(".weight")):
            names, classes = self._described(module)
            is_linear = (
                classes[0] == "Linear" if classes else PROJECTION.fullmatch(module) or module.endswith("lm_head")
            )
            # A router was no Linear in some releases of transformers, and engines never quantize one.
            is_target = _without_numbers(module) in quantized_alike or (is_linear and not _ROUTER.fullmatch(module))
            is_loaded = not is_beyond_the_layers(module, checkpoint.files.config)
            if is_target and is_loaded and kind.scheme_for(names, classes) and not kind.may_be_dense(names):
                found.append(module)
        return (
            f"stored dense, although the config targets it and does not ignore it: {some_of(found)}" if found else None
        )

    def _missing_cache_scales(self) -> tuple[str | None, str | None]:
        """Returns a problem and a doubt about the scales of the KV cache."""
        checkpoint = self._checkpoint
        if not checkpoint.format.cache_scales:
            return None, None
        held: dict[str, set[str]] = defaultdict(set)
        for name in checkpoint.dense:
            if found := re.fullmatch(
                r"(.*?)\.(?:(?:\w+_proj|attn)\.)?(k|v|kv)_scale|(.*)\.(k|v)_proj\.output_scale", name
            ):
                held[found[1] or found[3]] |= set(found[2] or found[4])
        keys = re.compile(r"(.*)\.(?:k_proj|qkv_proj|kv_b_proj|query_key_value)(?:\.weight)?")
        attentions = {found[1] for name in (*checkpoint, *checkpoint.dense) if (found := keys.fullmatch(name))}
        missing = [
            f"{attention}.{side}_scale"
            for attention in sorted(attentions)
            if not is_outside_the_language_model(attention)
            and not is_beyond_the_layers(attention, checkpoint.files.config)
            for side in "kv"
            if side not in held.get(attention, ())
        ]
        if missing and not held and checkpoint.format.name == "ModelOpt":
            return None, "the KV cache is quantized, and has no scales: they are lost, or ModelOpt fixed them at 1"
        return f"the config quantizes the KV cache, and the files lack {some_of(missing)}" if missing else None, None


def _implausible(weight: ImportedWeight) -> str | None:
    """Describes scales that no trained weight has, or returns None."""
    low, high = map(float, weight.scales.aminmax())
    if max(-low, high) < 1e-37:  # E8M0 has no zero, and a byte of 0 means 2^-127
        return "all of its scales are zero"
    if low < 0 and weight.grid.is_float:
        return "some of its scales are negative"
    sample = weight.rows(spread_over(weight.shape[0], 8, weight.codes.device))
    levels, sizes = sample.levels(), sample.values().abs_()
    if ((sizes < 1e-35) & (levels != 0)).float().mean() > 0.4:
        return "most of its scales are zero, where its codes are not"
    if (typical := float(sizes.mean())) > (32 if weight.grid is FP4 else 1000):
        cause = "lost global scale" if weight.global_scale == 1 else "inverted scale"
        cause = "wrong exponent bias" if weight.scale_dtype == torch.float8_e8m0fnu else cause
        return f"its values are about {typical:.3g}, far beyond any trained weight's; likely cause: {cause}"
    return None


def _is_sound(name: str, tensor: Stored) -> bool:
    """Returns whether a tensor is finite, and positive too if it is an activation's or the cache's scale."""
    kind = name.rpartition(".")[2]
    if (kind.endswith("_scale") and CALIBRATED.fullmatch(kind)) or kind == "scales":
        scales = tensor.read().float()
        return bool(tensor.dtype.is_floating_point and scales.numel() and ((scales > 0) & scales.isfinite()).all())
    if tensor.dtype not in WEIGHT_DTYPES or not all(tensor.shape):
        return tensor.dtype.is_floating_point or kind != "weight"
    ends = [end for chunk in chunks(tensor) for end in map(float, chunk.aminmax())]
    # A mask or a bound may well be infinite.
    return all(map(math.isfinite, ends)) if kind in ("weight", "bias") else not any(map(math.isnan, ends))


def _without_numbers(module: str) -> str:
    return re.sub(r"\.\d+\b", ".", module)
