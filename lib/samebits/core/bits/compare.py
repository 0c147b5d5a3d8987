"""The comparator: dtype, shape and every bit must agree; strides and device need not."""

from __future__ import annotations

from dataclasses import replace

import torch

from samebits.core.bits.difference import DifferentBits, Incomparable, Mismatch
from samebits.core.bits.elements import dtype_name
from samebits.core.bits.pieces import flat_words, is_stored_flat, row_major_pieces
from samebits.core.bits.scan import differing_spans, same_host_bytes
from samebits.core.bits.tally import Tally

_SMALL_BYTES = 1 << 20


def assert_same_bits(actual: torch.Tensor, expected: torch.Tensor, *, what: str = "") -> None:
    """Raise an AssertionError that explains the mismatch, if there is one. `what` names the tensors in it."""
    __tracebackhide__ = True
    if mismatch := find_difference(actual, expected):
        raise DifferentBits(replace(mismatch, name=what))


def find_difference(actual: torch.Tensor, expected: torch.Tensor) -> Mismatch | None:
    """Returns how the two tensors differ, or None if they are the same."""
    actual, expected = _readable("actual", actual), _readable("expected", expected)
    if mismatch := compare_headers(actual.dtype, tuple(actual.shape), expected.dtype, tuple(expected.shape)):
        return mismatch
    if actual.is_quantized:
        return _quantizer_difference(actual, expected) or find_difference(actual.int_repr(), expected.int_repr())
    if not actual.numel() or _small_and_equal_on_the_host(actual, expected):
        return None

    tally = Tally(actual.dtype, tuple(actual.shape))
    together = actual.device == expected.device
    if together and is_stored_flat(actual) and is_stored_flat(expected):
        tally.add(0, flat_words(actual), flat_words(expected))
    elif not (together and _equal_in_storage_order(actual, expected)):
        device, start = actual.device if actual.is_cuda else expected.device, 0
        for left, right in zip(row_major_pieces(actual), row_major_pieces(expected), strict=True):
            tally.add(start, left.to(device), right.to(device))
            start += len(left)
    return tally.difference()


def compare_headers(
    actual_dtype: torch.dtype,
    actual_shape: tuple[int, ...],
    expected_dtype: torch.dtype,
    expected_shape: tuple[int, ...],
) -> Incomparable | None:
    """Returns how the dtypes or the shapes differ, or None if they agree."""
    if actual_dtype != expected_dtype:
        return Incomparable("dtype", dtype_name(actual_dtype), dtype_name(expected_dtype))
    if actual_shape != expected_shape:
        return Incomparable("shape", list(actual_shape), list(expected_shape))
    return None


def _readable(role: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in a form whose bytes can be read, or raises a TypeError that says why there is none."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{role} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.is_meta:
        raise TypeError(f"{role} is a meta tensor, which holds no bytes")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{role} is sparse or nested: compare its parts, or its dense form")
    # A wrapper's own address says nothing about its elements.
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{role} is a {type(tensor).__name__}, which wraps other tensors: compare those")
    if not (tensor.is_cuda or tensor.is_cpu):
        tensor = tensor.cpu()
    return tensor.detach() if tensor.requires_grad else tensor


def _small_and_equal_on_the_host(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """The checks compare thousands of small tensors, and making views of them would take longer than the scan."""
    both_flat = actual.is_cpu and expected.is_cpu and is_stored_flat(actual) and is_stored_flat(expected)
    return both_flat and actual.nbytes <= _SMALL_BYTES and same_host_bytes(actual, expected)


def _equal_in_storage_order(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Returns True if the two are transposed alike and hold the same bytes, which needs no copy."""
    order = sorted(range(actual.dim()), key=actual.stride, reverse=True)
    left, right = actual.permute(order), expected.permute(order)
    return is_stored_flat(left) and is_stored_flat(right) and not differing_spans(flat_words(left), flat_words(right))


def _quantizer_difference(actual: torch.Tensor, expected: torch.Tensor) -> Incomparable | None:
    def parameters(tensor: torch.Tensor) -> tuple[object, ...]:
        if tensor.qscheme() == torch.per_tensor_affine:
            return tensor.q_scale(), tensor.q_zero_point()
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return scales.tolist(), zeros.tolist(), tensor.q_per_channel_axis()

    left, right = parameters(actual), parameters(expected)
    return None if left == right else Incomparable("scale or zero point", left, right)
