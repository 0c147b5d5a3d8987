"""A subject: the code under test, with its inputs and its promises."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from samebits.core.errors import InputError
from samebits.harness.graphs.capture import CapturedStep
from samebits.harness.known_failures import KnownFailures, entries_of
from samebits.harness.scenario import Function

if TYPE_CHECKING:
    from samebits.harness.contract_scenario import Binding

CLAIMS = ("batch-invariant", "chunk-invariant", "layout-invariant", "compile", "graph")


@dataclass(frozen=True, eq=False)
class Subject:
    """`build(device)` gives the function under test, and `inputs(rows, generator)` a tuple of CPU arguments for it.

    Its values are held against `reference`, which must give the same bytes, or against `formula`, the mathematics in
    plain torch, which is called with float64 inputs. `behaviour_only` says that they are not to be checked.
    `mutates` are the positions of the arguments that it writes in place, and `shared` those that all rows share.
    `claims` are promises beyond the default checks. `known_failures` maps a check or a case to the reason why it fails.
    `max_rows` bounds `rows`. `padding_index` is what an engine writes into the padded rows of integer inputs, which
    the subject must then ignore. `capture` is how the graph claim is captured.
    """

    build: Callable[[torch.device], Function]
    inputs: Callable[[int, torch.Generator], Any]
    reference: Function | None = None
    claims: Collection[str] = frozenset()
    known_failures: KnownFailures = field(default_factory=dict)
    max_rows: int = 2049
    padding_index: int | None = None
    contract: Binding | None = field(default=None, repr=False)  # set by a Contract
    capture: type[CapturedStep[Any]] = field(default=CapturedStep, repr=False)
    _: KW_ONLY
    formula: Function | None = None
    behaviour_only: bool = False
    mutates: Collection[int] = ()
    shared: Collection[int] | None = None

    def __post_init__(self) -> None:
        for role in ("build", "inputs", "reference", "formula"):
            if not callable(value := getattr(self, role)) and (value is not None or role in ("build", "inputs")):
                raise InputError(f"{role} must be a function, not {type(value).__name__}")
        claims = frozenset([self.claims] if isinstance(self.claims, str) else self.claims or ())
        object.__setattr__(self, "claims", claims)
        object.__setattr__(self, "mutates", _positions("mutates", self.mutates))
        object.__setattr__(self, "shared", None if self.shared is None else _positions("shared", self.shared))
        if unknown := claims - set(CLAIMS):
            raise InputError(f"there is no claim {min(map(repr, unknown))}; there are {', '.join(CLAIMS)}")
        entries_of(self.known_failures)
        if type(self.max_rows) is not int or self.max_rows < 2:
            raise InputError(f"max_rows must be an int of at least 2, not {self.max_rows!r}")
        if self.behaviour_only and self.has_answers:
            raise InputError("behaviour_only=True contradicts a reference, a formula or a contract: leave one out")

    @property
    def has_answers(self) -> bool:
        return self.reference is not None or self.formula is not None or self.contract is not None


def _positions(name: str, value: Any) -> tuple[int, ...]:
    positions = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(type(position) is int and position >= 0 for position in positions):
        raise InputError(f"{name} must list positions of arguments, counted from 0, such as (0, 2); not {value!r}")
    return positions
