"""Finds the tensors in nested results, and names each by its path."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch


def named_tensors(result: Any, root: str = "output") -> dict[str, torch.Tensor]:
    """All that there is to compare in a result. Numbers, arrays and text become tensors; other objects are refused."""
    found = {}
    for path, leaf in _leaves(root, result):
        if isinstance(leaf, str | bytes):
            leaf = np.array(bytearray(leaf.encode() if isinstance(leaf, str) else leaf), np.uint8)
        if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
            leaf = torch.as_tensor(
                np.require(np.asarray(leaf), requirements=["C", "W"])
            )  # torch takes no negative strides
        if isinstance(leaf, torch.Tensor):
            found[path] = leaf
        elif leaf is not None:
            raise TypeError(f"{path} is a {type(leaf).__name__}, which cannot be compared: return tensors")
    if not found:
        raise TypeError(f"the {root} is {result!r}, so there is nothing to compare: return the result")
    return found


def tensors_by_path(root: str, value: Any) -> dict[str, torch.Tensor]:
    """The tensors alone."""
    return {path: leaf for path, leaf in _leaves(root, value) if isinstance(leaf, torch.Tensor)}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        yield path, value
