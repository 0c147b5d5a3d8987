"""What all contracts share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from samebits.core.errors import InputError
from samebits.harness.scenario import THRESHOLD_ROWS, Contract, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.inference.packed.weight import WEIGHT_DTYPES

Claims = Collection[str]
KnownFailures = Mapping[str, str] | None


def subject_of(
    contract: Contract, claims: Claims, known_failures: KnownFailures, max_rows: int | None = None
) -> Subject:
    """Its `build` and `inputs` are those of one ordinary scenario; the checks use the whole domain."""
    if not callable(contract.function):
        raise InputError(f"{contract.name} takes a function, not {type(contract.function).__name__}")

    def example() -> Scenario:
        return next(contract.domain(Purpose.BEHAVIOUR, 0, torch.device("cpu")))

    return Subject(
        build=lambda device: example().build(torch.device(device), lambda tensor: tensor.to(device)),
        inputs=lambda rows, generator: example().draw(rows, str(generator.initial_seed())).inputs,
        claims=claims,
        known_failures={} if known_failures is None else known_failures,
        max_rows=THRESHOLD_ROWS[-1] if max_rows is None else max_rows,
        contract=contract,
    )


def positive_ints(name: str, values: Any) -> tuple[int, ...]:
    found = tuple(values) if isinstance(values, Iterable) else (values,)
    if not found or not all(type(value) is int and value > 0 for value in found):
        raise InputError(f"{name} must be positive ints, not {values!r}")
    return found


def weight_dtypes(values: Any) -> tuple[torch.dtype, ...]:
    found = tuple(values) if isinstance(values, Iterable) else (values,)
    if not found or not all(value in WEIGHT_DTYPES for value in found):
        raise InputError(f"dtypes must be among torch.bfloat16, torch.float16 and torch.float32, not {values!r}")
    return found


def one_of(name: str, value: str, *allowed: str) -> None:
    if value not in allowed:
        raise InputError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")
