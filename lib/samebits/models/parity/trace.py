"""A trace: the values at each site of a model, by request and position."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch

from samebits.core.errors import InputError
from samebits.core.files.tensor_files import tensors_in

SCHEMA = "samebits.trace/1"


@dataclass(frozen=True)
class Rows:
    """The values at one site, with one row for each token."""

    places: torch.Tensor  # int64 [n, 2]: the request, counted in order of arrival, and the position
    values: torch.Tensor  # [n, width]

    def __post_init__(self) -> None:
        if self.places.dtype != torch.int64 or self.values.ndim != 2 or self.places.shape != (len(self.values), 2):
            found = f"{self.places.dtype} {list(self.places.shape)} and {list(self.values.shape)}"
            raise InputError(f"places must be int64 [n, 2] and values [n, width], not {found}")

    @cached_property
    def _sorted(self) -> tuple[torch.Tensor, torch.Tensor]:
        return _keys(self.places).sort(stable=True)

    def find(self, places: torch.Tensor) -> torch.Tensor:
        """Returns the number of the last row at each place, or -1 where there is none."""
        keys, rows = self._sorted
        if not len(keys):
            return torch.full((len(places),), -1)
        last = torch.searchsorted(keys, _keys(places), right=True) - 1
        return rows[last].where(keys[last] == _keys(places), -1)

    def in_order(self) -> Rows:
        """Returns the rows sorted by place. If one was computed twice, as after a preemption, the later row stays."""
        places = self.places.unique(dim=0)
        return Rows(places, self.values[self.find(places)])


Trace = dict[str, Rows]  # in the order in which the model reaches the sites


def _keys(places: torch.Tensor) -> torch.Tensor:
    return places[:, 0] << 32 | places[:, 1]


def trace_to_bytes(trace: Trace) -> bytes:
    tensors = {}
    for number, (site, rows) in enumerate(trace.items()):
        for part, tensor in (("places", rows.places), ("values", rows.values)):
            tensors[f"{number:06} {part} {site}"] = tensor.detach().to("cpu", copy=True).contiguous()
    return safetensors.torch.save(tensors, {"schema": SCHEMA})


def trace_from_bytes(content: bytes) -> Trace:
    tensors, metadata = tensors_in(Path("the trace"), memoryview(bytearray(content)))
    if metadata.get("schema") != SCHEMA:
        raise InputError(f"the trace is not a {SCHEMA}")
    names = [name for name in sorted(tensors) if name[6:14] == " places "]
    return {name[14:]: Rows(tensors[name], tensors[name.replace(" places ", " values ", 1)]) for name in names}
