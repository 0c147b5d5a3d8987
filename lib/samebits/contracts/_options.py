"""Checks of the options that several contracts take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from samebits.core.errors import InputError
from samebits.harness.problem import positive_ints
from samebits.inference.packed.weight import WEIGHT_DTYPES


def weight_dtypes(values: Any) -> tuple[torch.dtype, ...]:
    found = tuple(values) if isinstance(values, Iterable) else (values,)
    if not found or not all(value in WEIGHT_DTYPES for value in found):
        raise InputError(f"dtypes must be among torch.bfloat16, torch.float16 and torch.float32, not {values!r}")
    return found


def one_of(name: str, value: str, *allowed: str) -> None:
    if value not in allowed:
        raise InputError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")


def multiples_of_n_and_k(multiple_of: Any, n_is: str = "N") -> Mapping[str, int]:
    """Returns `multiple_of`, which may be the pair (N, K), as a dict. `n_is` names the contract's axis for N."""
    if isinstance(multiple_of, Mapping):
        return {n_is if name == "N" else name: unit for name, unit in multiple_of.items()}
    if len(multiples := positive_ints("multiple_of", multiple_of)) != 2:
        raise InputError(f"multiple_of must be a pair, for N and K, not {multiple_of!r}")
    return dict(zip((n_is, "K"), multiples, strict=True))
