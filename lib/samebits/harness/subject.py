"""A subject: the code under test, with its inputs and its promises."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.core.bits.trees import map_tensors, tensors_in
from samebits.core.errors import InputError
from samebits.harness.graphs.capture import CapturedStep
from samebits.harness.scenario import Case, Contract, Function, Inputs, Purpose, Scenario
from samebits.harness.values import is_arithmetic

CLAIMS = ("batch-invariant", "layout-invariant", "compile", "graph")
_LARGEST_INPUT_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Subject:
    """`build(device)` gives the function under test, and `inputs(rows, generator)` a tuple of CPU arguments for it.

    `reference` must give the same bytes. `claims` are promises beyond the default checks. `known_failures` maps a
    check to the reason why it fails. `max_rows` bounds `rows`. `padding_index` is what an engine writes into the
    padded rows of integer inputs, which the subject must then ignore. `capture` is how the graph claim is captured.
    """

    build: Callable[[torch.device], Function]
    inputs: Callable[[int, torch.Generator], Any]
    reference: Function | None = None
    claims: Collection[str] = frozenset()
    known_failures: Mapping[str, str] = field(default_factory=dict)
    max_rows: int = 2049
    padding_index: int | None = None
    contract: Contract | None = field(default=None, repr=False)  # set by samebits.contracts
    capture: type[CapturedStep[Any]] = field(default=CapturedStep, repr=False)

    def __post_init__(self) -> None:
        for role in ("build", "inputs", "reference"):
            if not callable(value := getattr(self, role)) and (role, value) != ("reference", None):
                raise InputError(f"{role} must be a function, not {type(value).__name__}")
        claims = frozenset([self.claims] if isinstance(self.claims, str) else self.claims or ())
        object.__setattr__(self, "claims", claims)
        if unknown := claims - set(CLAIMS):
            raise InputError(f"there is no claim {min(map(repr, unknown))}; there are {', '.join(CLAIMS)}")
        if not isinstance(self.known_failures, Mapping):
            raise InputError("known_failures must map each check's name to the reason why it fails")
        if type(self.max_rows) is not int or self.max_rows < 2:
            raise InputError(f"max_rows must be an int of at least 2, not {self.max_rows!r}")


def scenarios_of(subject: Subject, purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
    if subject.contract is None:
        yield _DescribedByUser(subject, seed)
        return
    for scenario in subject.contract.domain(purpose, seed, device):
        scenario.max_rows = min(scenario.max_rows, subject.max_rows)
        yield scenario


def knows_the_answers(subject: Subject) -> bool:
    return subject.reference is not None or subject.contract is not None


class _DescribedByUser(Scenario):
    def __init__(self, subject: Subject, seed: int) -> None:
        self._subject, self._seed = subject, seed

    @cached_property
    def max_rows(self) -> int:  # type: ignore[override]
        one, two = (sum(tensor.nbytes for tensor in tensors_in(self.draw(rows).inputs)) for rows in (1, 2))
        return min(self._subject.max_rows, max(17, _LARGEST_INPUT_BYTES // max(1, two - one)))

    def build(self, device: torch.device, place: Callable[[torch.Tensor], torch.Tensor]) -> Function:
        with _global_generators_seeded(self._key("build"), device):
            function = self._subject.build(device)
        if not callable(function):
            raise TypeError(f"build(device) must return the function under test, not {type(function).__name__}")
        return function

    def draw(self, rows: int, label: str = "") -> Case:
        key = self._key("inputs", rows, label)
        with _global_generators_seeded(key + 1, torch.device("cpu")):
            drawn = self._subject.inputs(rows, torch.Generator().manual_seed(key))
        inputs = tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,)
        if not tensors_in(inputs):
            raise TypeError("inputs(rows, generator) must return a tuple with at least one tensor in it")
        return Case(map_tensors(lambda tensor: tensor.detach().cpu(), inputs))

    def sharpen(self, inputs: Inputs) -> Inputs | None:
        if not any(map(_can_take_spikes, tensors_in(inputs))):
            return None
        bits = Seeded("spikes", self._seed)
        return map_tensors(lambda tensor: _with_spikes(tensor, bits) if _can_take_spikes(tensor) else tensor, inputs)

    def siblings(self) -> list[Scenario]:
        return [_DescribedByUser(self._subject, self._seed + 1)]

    def _key(self, *labels: object) -> int:
        return int(Seeded(self._seed, *labels).integers(0, (1 << 31) - 1, ()))


@contextmanager
def _global_generators_seeded(seed: int, device: torch.device) -> Iterator[None]:
    """So that a module with random weights is the same module each time it is built."""
    python_state, numpy_state, on_gpu = random.getstate(), np.random.get_state(), device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _can_take_spikes(tensor: torch.Tensor) -> bool:
    return is_arithmetic(tensor) and tensor.numel() > 0 and tensor.dim() > 0 and tensor.shape[-1] >= 4


def _with_spikes(tensor: torch.Tensor, bits: Seeded) -> torch.Tensor:
    """Two huge entries in each row, of opposite signs if the data has both: they swallow small terms, then cancel."""
    width = tensor.shape[-1]
    rows = tensor.reshape(-1, width).clone()
    finite = rows.nan_to_num(0, 0, 0).float()
    size = finite.abs().amax(dim=1, keepdim=True) * powers_of_two(bits.integers(7, 14, (len(rows), 1)))
    size = size.clamp(max=torch.finfo(tensor.dtype).max / 4).to(tensor.dtype)
    first = bits.integers(0, width // 2 - 1, (len(rows), 1))
    rows.scatter_(1, first, size if (finite > 0).any() else -size)
    rows.scatter_(1, bits.integers(width // 2, width - 1, (len(rows), 1)), -size if (finite < 0).any() else size)
    return torch.empty_like(tensor).copy_(rows.view(tensor.shape))
