"""Stands in for a module that holds all the experts of a layer in stacked parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from samebits.inference.packed.linear import DequantizedWeight
from samebits.inference.packed.weight import PackedWeight


class PackedExperts(nn.Module):
    """Dequantizes the stacks for the length of one call and runs the module's own forward, whose bytes it then gives.

    `stacks` has the rows of all experts end to end, by the name of the parameter. Call `release` to free those.
    """

    def __init__(self, experts: nn.Module, stacks: Mapping[str, PackedWeight]) -> None:
        super().__init__()
        self.experts = experts
        self.stacks = nn.ModuleDict({name: DequantizedWeight(weight) for name, weight in stacks.items()})
        self._shapes = {name: experts.get_parameter(name).shape for name in stacks}

    def release(self) -> None:
        for name in self.stacks:
            delattr(self.experts, name)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        # Other threads may be in the module too, so the dense stacks go into a shallow copy of it.
        dense = {name: self._dense(name) for name in self._shapes}
        experts = object.__new__(type(self.experts))
        vars(experts).update(vars(self.experts) | dense)
        return type(self.experts).forward(experts, *arguments, **options)  # torch.compile cannot trace experts.forward

    def _dense(self, name: str) -> torch.Tensor:
        stack: Any = self.stacks[name]
        return stack.dense().view(self._shapes[name])

    def __getattr__(self, name: str) -> Any:
        """Finds the module's own attributes too, since its parent may read them."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name in ("experts", "stacks"):
                raise
        return self._dense(name) if name in self._shapes else getattr(self.experts, name)
