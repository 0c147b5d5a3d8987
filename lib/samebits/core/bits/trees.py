"""Finds and replaces the tensors in nested tuples, lists, mappings, dataclasses and plain objects."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

_PLAIN_LEAVES = frozenset({torch.Tensor, type(None), bool, int, float, str, torch.dtype})


def named_tensors(result: Any, root: str = "output") -> dict[str, torch.Tensor]:
    """Returns all that a result holds, by path. Numbers, arrays and text become tensors; other objects are refused."""
    found: dict[str, torch.Tensor] = {}
    for path, leaf in leaves(result, root):
        if type(leaf) is torch.Tensor:
            found[path] = leaf
            continue
        if isinstance(leaf, str | bytes):
            leaf = np.array(bytearray(leaf.encode() if isinstance(leaf, str) else leaf), np.uint8)
        if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
            leaf = torch.as_tensor(
                np.require(np.asarray(leaf), requirements=["C", "W"])
            )  # torch takes no negative strides
        if hasattr(leaf, "__tensor_flatten__"):  # a subclass that wraps other tensors, such as a quantized one
            found |= named_tensors({name: getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]}, path)
        elif isinstance(leaf, torch.Tensor):
            is_a_wrapper = type(leaf).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            found[path] = leaf if is_a_wrapper else leaf.as_subclass(torch.Tensor)
        elif leaf is not None:
            raise TypeError(f"{path} is a {type(leaf).__name__}, which cannot be compared: return tensors")
    if not found:
        raise TypeError(f"the {root} is {result!r}, so there is nothing to compare: return the result")
    return found


def tensors_by_path(root: str, tree: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors of a tree by path, and passes over its other leaves."""
    return {path: leaf for path, leaf in leaves(tree, root) if isinstance(leaf, torch.Tensor)}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its path, such as `output.cache[0]`."""
    if (children := _children(tree)) is None:
        yield path, tree
        return
    is_indexed = isinstance(tree, list | tuple)
    for key, child in children.items():
        yield from leaves(child, f"{path}[{key}]" if is_indexed else f"{path}.{key}")


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Returns the tree with each leaf replaced by `change(leaf)`. An unchanged container is not copied."""
    if (children := _children(tree)) is None:
        return change(tree)
    changed = {key: map_leaves(change, child) for key, child in children.items()}
    if all(changed[key] is child for key, child in children.items()):
        return tree
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(changed.values())  # a named tuple has _make
    rebuilt = {} if isinstance(tree, Mapping) and not isinstance(tree, dict) else copy.copy(tree)
    for key, child in changed.items():
        (operator.setitem if isinstance(tree, Mapping) else object.__setattr__)(rebuilt, key, child)
    return rebuilt


def with_tensors(tree: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """Returns the tree with its tensors replaced, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def _children(tree: Any) -> Mapping[Any, Any] | None:
    if type(tree) in _PLAIN_LEAVES:
        return None
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | Mapping):
        return {
            field.name: getattr(tree, field.name) for field in dataclasses.fields(tree) if hasattr(tree, field.name)
        }
    if isinstance(tree, Mapping):
        return tree
    # A plain object counts if it holds a tensor itself, as an engine's metadata does. Modules and functions do not.
    attributes = {} if callable(tree) or isinstance(tree, torch.Tensor | ModuleType) else getattr(tree, "__dict__", {})
    return dict(attributes) if any(isinstance(value, torch.Tensor) for value in attributes.values()) else None
