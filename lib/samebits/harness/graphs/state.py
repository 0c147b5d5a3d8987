"""Takes a worker back to the moment before a step, and forward again."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import torch


class SavedState:
    """A copy of some tensors, some attributes of the worker, and torch's own random generators."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], worker: object, attributes: Sequence[str]) -> None:
        self._live, self._worker = dict(tensors), worker
        self.tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        self._bound = {name: getattr(worker, name) for name in attributes}
        self._contents = {
            name: copy.copy(value) for name, value in self._bound.items() if isinstance(value, list | dict | set)
        }
        self._host_generator = torch.get_rng_state()
        self._gpu_generator = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        with torch.inference_mode():  # the worker's tensors may have been made in that mode
            for name, tensor in self._live.items():
                # A broadcast axis holds its values once, and cannot be written as a whole.
                once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
                tensor.data[once].copy_(self.tensors[name][once])
        for name, value in self._bound.items():
            setattr(self._worker, name, value)
            if name in self._contents:  # the same container, since others may hold it too
                value.clear()
                (value.extend if isinstance(value, list) else value.update)(self._contents[name])
        torch.set_rng_state(self._host_generator)
        if self._gpu_generator is not None:
            torch.cuda.set_rng_state(self._gpu_generator)
