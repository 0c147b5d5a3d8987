"""How a checkpoint asks for a projection's input to be quantized, and that rounding in plain torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from samebits.core.errors import InputError
from samebits.inference.checkpoints.configs import quantization_settings
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.inference.checkpoints.grids import FP4, FP8, INT4, INT8, Grid
from samebits.inference.checkpoints.layouts import E8M0_DTYPES, WHOLE, Scheme
from samebits.inference.checkpoints.names import aliases, targeted_by

_GRIDS = {("float", 8): FP8, ("float", 4): FP4, ("int", 8): INT8, ("int", 4): INT4}
_MX_GROUP, _NVFP4_GROUP = 32, 16
_HALF_A_STEP = 2 ** (1 / 16)  # of FP8, so that a value that one scale rounds well, the other does not


class NoReference(InputError):
    """The model is sound as far as samebits can tell, but there is nothing to hold the engine against."""


def rounded_to(grid: Grid, levels: torch.Tensor) -> torch.Tensor:
    """Returns the nearest of the grid's levels."""
    levels = levels.clamp(*grid.ends)
    if not grid.is_float:
        return levels.round()
    mantissa_bits = grid.bits - 1 - grid.exponent_bits
    steps = torch.ldexp(torch.ones_like(levels), levels.frexp().exponent - 1 - mantissa_bits).clamp(min=grid.finest)
    return (levels / steps).round() * steps


@dataclass(frozen=True)
class Activations:
    grid: Grid
    block: tuple[int, int]  # the tokens and the channels that share a scale
    symmetric: bool = True
    static_range: tuple[float, float] | None = None  # the least and the greatest value that the stored scale allows

    @property
    def leaves_a_choice(self) -> bool:
        return self._has_exponents_as_scales or self.block[0] == WHOLE

    @property
    def _has_exponents_as_scales(self) -> bool:
        return self.grid.is_float and self.block[1] == _MX_GROUP

    def round(self, values: torch.Tensor, other_way: bool = False) -> torch.Tensor:
        """Returns the values as they are after quantizing and dequantizing them.

        Where sound engines differ in their scales, `other_way` takes a second choice.
        """
        width = values.shape[-1]
        group = width if self.block[1] == WHOLE else self.block[1]
        padded = torch.nn.functional.pad(values, (0, -width % group))
        groups = padded.reshape(1, -1) if self.block[0] == WHOLE else padded.reshape(-1, group)
        if self.static_range and self.block[0] == WHOLE:
            low, high = groups.new_tensor(self.static_range)
        else:
            low, high = groups.amin(dim=1, keepdim=True).clamp(max=0), groups.amax(dim=1, keepdim=True).clamp(min=0)
        bottom, top = self.grid.ends
        scales = torch.maximum(-low, high) / top if self.symmetric else (high - low) / (top - bottom)
        scales = self._chosen(scales, other_way).clamp(min=torch.finfo(torch.float32).tiny)
        zeros = 0 if self.symmetric else (bottom - low / scales).round()
        return ((rounded_to(self.grid, groups / scales + zeros) - zeros) * scales).view(padded.shape)[..., :width]

    def _chosen(self, scales: torch.Tensor, other_way: bool) -> torch.Tensor:
        if self.block[0] == WHOLE and other_way:  # the scale depends on the batch, or on what is fused
            return scales * _HALF_A_STEP
        if self._has_exponents_as_scales:  # rounded up so that nothing is clipped, or down as the MX standard says
            by_the_standard = (scales * self.grid.largest).log2().floor() - math.floor(math.log2(self.grid.largest))
            return (by_the_standard if other_way else scales.log2().ceil()).exp2()
        if self.grid is FP4 and self.static_range:
            global_scale = self.static_range[1] / FP4.largest / FP8.largest
            return rounded_to(FP8, scales / global_scale) * global_scale
        return scales

    def joined(self, other: Activations) -> Activations:
        """Returns the rounding that serves two projections in one kernel: it has the wider of their static ranges."""
        if not self.static_range or not other.static_range:
            return self
        lows, highs = zip(self.static_range, other.static_range, strict=True)
        return replace(self, static_range=(min(lows), max(highs)))


class AskedActivations:
    """What a checkpoint's config and its static scales say about each module's input."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._settings = checkpoint, quantization_settings(checkpoint.files.folder)[0]
        groups = (self._settings.get("config_groups") or {}).values()
        self._groups = {target: group for group in groups for target in group.get("targets", ["Linear"])}
        self._target_of = targeted_by(self._groups)

    def of(self, module: str, scheme: Scheme) -> Activations | None:
        if self._checkpoint.format.name == "compressed-tensors":
            usual = self._groups.get("Linear") or next(iter(self._groups.values()))
            group = self._groups.get(self._target_of(aliases(module)), usual)
            asked = _of_compressed_tensors(group["input_activations"]) if group.get("input_activations") else None
        else:
            asked = self._implied_by(scheme)
        return asked and replace(asked, static_range=self._static_range(module, asked))

    def _implied_by(self, scheme: Scheme) -> Activations | None:
        """Other formats quantize activations as they do weights, in the same groups of channels, or not at all."""
        name, columns = self._checkpoint.format.name, scheme.block[1]
        if name == "AutoRound":
            is_quantized = (self._settings.get("act_bits") or 16) < 16 or scheme.block[0] > 1
        elif name == "ModelOpt":  # its formats for weights alone are those that would need a static scale
            needs_a_scale = scheme.block[0] == WHOLE or (scheme.grid is FP4 and scheme.scale_dtypes != E8M0_DTYPES)
            is_quantized = bool(scheme.activation_scales) or not needs_a_scale
        else:
            is_quantized = name == "FP8"
        return Activations(scheme.grid, (WHOLE if scheme.block[0] == WHOLE else 1, columns)) if is_quantized else None

    def _static_range(self, module: str, asked: Activations) -> tuple[float, float] | None:
        def stored(part: str) -> float | None:
            tensor = self._checkpoint.dense.get(f"{module}.{part}")
            return None if tensor is None else float(tensor.read().float().max())

        divisor = stored("input_global_scale")
        if not (scale := 1 / divisor if divisor else stored("input_scale")):
            return None
        if asked.block[1] == _NVFP4_GROUP:
            scale *= FP8.largest
        bottom, top = asked.grid.ends
        zero = stored("input_zero_point") or 0
        return ((-top if asked.symmetric else bottom - zero) * scale, (top - zero) * scale)


def _of_compressed_tensors(settings: dict[str, Any]) -> Activations:
    kind, bits = settings.get("type", "int"), settings["num_bits"]
    if (kind, bits) not in _GRIDS:
        raise NoReference(f"samebits cannot round activations to {kind}{bits}")
    group = settings.get("group_size")
    block = (1, group) if group else (1, WHOLE) if settings.get("strategy") == "token" else (WHOLE, WHOLE)
    return Activations(_GRIDS[kind, bits], block, bool(settings.get("symmetric", True)))
