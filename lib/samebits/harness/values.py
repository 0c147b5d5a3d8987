"""Inputs and outputs as trees of tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import DifferentBits, Mismatch
from samebits.core.bits.elements import as_words, is_sign_magnitude
from samebits.core.bits.trees import named_tensors

Snapshot = dict[str, torch.Tensor]  # every tensor of an output, by its path


class Fault(DifferentBits):
    """The subject gave wrong bytes, or touched bytes that are not its own."""


class CannotTest(Exception):
    """The check could not be made. That is no fault, and no pass either."""


def snapshot(output: Any) -> Snapshot:
    return {path: tensor.detach().clone() for path, tensor in named_tensors(output).items()}


def first_difference(
    actual: Snapshot, expected: Snapshot, *settle: Callable[[torch.Tensor], torch.Tensor]
) -> Mismatch | str | None:
    """`settle` erases permitted differences, and runs only after a plain comparison has found some."""
    if actual.keys() != expected.keys():
        return f"the output holds {', '.join(actual)}, and should hold {', '.join(expected)}"
    for path, left in actual.items():
        right = expected[path]
        mismatch = find_difference(left, right)
        for erase in settle:
            if mismatch:
                left, right = erase(left), erase(right)
                mismatch = find_difference(left, right)
        if mismatch:
            return replace(mismatch, name=path)
    return None


def one_zero(tensor: torch.Tensor) -> torch.Tensor:
    """Every zero as +0."""
    if not is_sign_magnitude(tensor.dtype):
        return tensor
    words, negative_zero = as_words(tensor), int(as_words(torch.tensor(-0.0).to(tensor.dtype)))
    return words.masked_fill(words == negative_zero, 0).view(tensor.dtype)


def one_nan(tensor: torch.Tensor) -> torch.Tensor:
    """Every NaN with the same payload."""
    if not is_sign_magnitude(tensor.dtype):
        return tensor
    usual = int(as_words(torch.tensor(torch.nan).to(tensor.dtype)))
    return as_words(tensor).masked_fill(tensor.float().isnan(), usual).view(tensor.dtype)


def is_arithmetic(tensor: torch.Tensor) -> bool:
    """A floating type that torch can compute with, which FP8 is not."""
    return tensor.is_floating_point() and tensor.element_size() > 1
