"""Opens another tool's quantized checkpoint, and reads its weights on demand."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import torch

from samebits.core.errors import DamagedData
from samebits.core.files.model_files import ModelFiles, find_folder, open_model
from samebits.inference.checkpoints.configs import read_format, unsupported
from samebits.inference.checkpoints.experts import Stored, unstacked
from samebits.inference.checkpoints.layouts import Scheme
from samebits.inference.checkpoints.names import aliases
from samebits.inference.checkpoints.weight import ImportedWeight

_PACKED = {"qweight", "weight_packed", "blocks"}
_PARTS = _PACKED | {
    "qzeros", "scales", "g_idx", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale",
    "weight_shape", "weight_zero_point", "weight_g_idx",
}  # fmt: skip


class Checkpoint(Mapping[str, ImportedWeight]):
    """The quantized weights by module name. Each is read from disk when it is asked for."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, self.format = files, read_format(files.folder, files.name)
        self.dense: dict[str, Stored] = {}  # every tensor that is no part of a quantized weight
        self._parts: dict[str, dict[str, Stored]] = {}
        by_module: dict[str, dict[str, Stored]] = {}
        for name, tensor in sorted(unstacked(files.tensors, files.config.get("model_type")).items()):
            module, _, part = name.rpartition(".")
            by_module.setdefault(module, {})[part] = tensor
            self.dense[name] = tensor
        for module, tensors in by_module.items():
            if parts := _weight_parts(tensors):
                self._parts[module] = {part: self.dense.pop(f"{module}.{part}", tensors[part]) for part in parts}
                if any(len(tensors[part].shape) > 2 for part in parts & {"qweight", "weight_packed", "weight"}):
                    raise unsupported(f"{self.format.name} with the matrices of {module} stacked")

    def __getitem__(self, module: str) -> ImportedWeight:
        return self.read(module, self.format.scheme_for(aliases(module), None))

    def read(self, module: str, scheme: Scheme | None) -> ImportedWeight:
        """Returns a module's weight. With no scheme, it takes the first of the config's that fits the tensors."""
        parts = {part: tensor.read() for part, tensor in self._parts[module].items()}
        errors = [DamagedData("the config quantizes nothing")]
        for candidate in [scheme] if scheme else self.format.schemes:
            try:
                return _finite(candidate.layout(parts, candidate))
            except DamagedData as error:
                errors.append(error)
        raise errors[-1]

    def __contains__(self, module: object) -> bool:
        return module in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def read_checkpoint(checkpoint: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Opens a quantized checkpoint: a folder or a Hugging Face name. One that cannot be read is not downloaded."""
    read_format(find_folder(checkpoint, revision, with_weights=False), os.fspath(checkpoint))
    return Checkpoint(open_model(checkpoint, revision))


def _weight_parts(tensors: Mapping[str, Stored]) -> set[str]:
    """Returns which of a module's tensors make up a quantized weight."""
    parts = _PARTS & tensors.keys()
    if parts == {"scales"} and len(tensors["scales"].shape) < 2:  # AWQ's factors for an activation
        return set()
    weight = tensors.get("weight")
    if weight and not parts & _PACKED and (parts or (weight.dtype.itemsize == 1 and weight.dtype != torch.bool)):
        parts.add("weight")
    return parts


def _finite(weight: ImportedWeight) -> ImportedWeight:
    """Returns the weight, unless it would dequantize to an infinity or a NaN."""
    # No level lies beyond 512, so nearly every weight is cleared by its scales alone.
    safe = torch.finfo(weight.dtype).max / 512 / max(1, weight.global_scale or 1)
    if all(abs(float(end)) <= safe for end in weight.scales.aminmax()):
        return weight
    for rows, band in weight.bands():
        for row, column in (~band.values().to(weight.dtype).isfinite()).nonzero()[:1].tolist():
            raise DamagedData(
                f"its scales are not usable: element [{rows.start + row}, {column}] is not finite, "
                f"or would not dequantize to a finite {weight.dtype} value"
            )
    return weight
