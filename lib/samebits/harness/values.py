"""Snapshots of a subject's outputs, how they are compared, and the ways in which a check can end early."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import DifferentBits, Mismatch
from samebits.core.bits.elements import as_words, is_sign_magnitude
from samebits.harness.recompiling import OwnLimitReached, always_recompiling

Snapshot = dict[str, torch.Tensor]  # every tensor that a call returned or wrote in place, by its path


class Fault(DifferentBits):
    """The subject gave wrong bytes, or touched bytes that are not its own."""

    is_a_cause = False  # shown to be more than a consequence of its not being repeatable


class WrongAnswer(Fault):
    """The outputs are not those of the case's answer."""


class SubjectError(Exception):
    """The subject raised the error that is this one's `__cause__`. No other error is held against it."""


class CannotTest(Exception):
    """The check could not be made. That is no fault, and no pass either."""


class LeftOut(Exception):
    """A contract's `build` raises it for a problem that does not suit this kernel. The result names the reason."""


@contextmanager
def in_the_subject() -> Iterator[None]:
    """Surrounds the subject's own code, and turns whatever that raises into a SubjectError."""
    try:
        with always_recompiling():
            yield
    except (KeyboardInterrupt, SubjectError, CannotTest, LeftOut):
        raise
    except OwnLimitReached as limit:
        raise CannotTest(str(limit)) from None
    except BaseException as error:
        raise SubjectError from error


def cloned(outputs: Snapshot) -> Snapshot:
    return {path: tensor.detach().clone() for path, tensor in outputs.items()}


def first_difference(
    actual: Snapshot, expected: Snapshot, *erasers: Callable[[torch.Tensor], torch.Tensor]
) -> Mismatch | str | None:
    """Returns how the first unequal output differs. `erasers` remove the differences that are permitted."""
    if actual.keys() != expected.keys():
        return f"the output holds {', '.join(actual)}, and should hold {', '.join(expected)}"
    for path, left in actual.items():
        right = expected[path]
        mismatch = find_difference(left, right)
        for erase in erasers:
            if mismatch:
                left, right = erase(left), erase(right)
                mismatch = find_difference(left, right)
        if mismatch:
            return replace(mismatch, name=path)
    return None


def distance(actual: Snapshot, expected: Snapshot) -> float:
    """Returns a coarse relative distance: near 0 where only roundings differ, and near 1 for unrelated values."""

    def between(left: torch.Tensor, right: torch.Tensor) -> float:
        if left.shape != right.shape:
            return 1.0
        if not is_sign_magnitude(left.dtype):
            return float((left != right.to(left.device)).double().mean().nan_to_num())
        left, right = (side.to(left.device).double().nan_to_num(0, 0, 0) for side in (left, right))
        return float(((left - right).norm() / left.norm().maximum(right.norm())).nan_to_num())

    if actual.keys() != expected.keys():
        return 1.0
    return max((between(actual[path], expected[path]) for path in actual), default=0.0)


def one_zero(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with every zero as +0."""
    if not is_sign_magnitude(tensor.dtype):
        return tensor
    words, negative_zero = as_words(tensor), int(as_words(torch.tensor(-0.0).to(tensor.dtype)))
    return words.masked_fill(words == negative_zero, 0).view(tensor.dtype)


def one_nan(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with the same payload in every NaN."""
    if not is_sign_magnitude(tensor.dtype):
        return tensor
    usual = int(as_words(torch.tensor(torch.nan).to(tensor.dtype)))
    return as_words(tensor).masked_fill(tensor.float().isnan(), usual).view(tensor.dtype)


def is_arithmetic(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor has a floating type that torch can compute with, which FP8 is not."""
    return tensor.is_floating_point() and tensor.element_size() > 1
