"""What the checks need to know about a subject, whether a user or a contract describes it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from samebits.checks.values import Snapshot

Inputs = tuple[Any, ...]
Function = Callable[..., Any]

# Both sides of the sizes at which kernels change tiles or strategy.
THRESHOLD_ROWS = tuple(sorted({*range(1, 10), 12, 24, 48, 96, *(2**k + d for k in range(4, 14) for d in (-1, 0, 1))}))


class Purpose(Enum):
    ANSWERS = auto()  # the whole domain, to be held against the right answers
    BEHAVIOUR = auto()  # a few setups, each called many times and in many ways
    ORDER = auto()  # setups in which the order of summation shows


@dataclass(frozen=True)
class Case:
    inputs: Inputs  # on the CPU
    expected: Any = None  # the exact answer, which only contracts know
    may_refuse: bool = False  # raising is as good as answering


class Scenario(ABC):
    """One way to build the subject, and the inputs that suit it."""

    name = ""
    max_rows = 1025
    one_right_answer = False  # on every input, and not only on chosen ones
    order_shows = False  # in nearly every output of the ordinary inputs

    @abstractmethod
    def build(self, device: torch.device, place: Callable[[torch.Tensor], torch.Tensor]) -> Function:
        """The function under test. Any tensors that it is built from go through `place`."""

    @abstractmethod
    def draw(self, rows: int, label: str = "") -> Case:
        """Ordinary inputs. The shapes depend on `rows`, the values on `label` too."""

    def cases(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        """What the reference check runs, smallest first."""
        for rows in self.within(THRESHOLD_ROWS):
            yield f"rows={rows}", partial(self.draw, rows)

    def sharpen(self, inputs: Inputs) -> Inputs | None:
        """The same inputs made to show the order of summation; None if they do already, or cannot."""
        return None

    def sibling(self) -> Scenario:
        """The same shapes with other weights."""
        return self

    def settle(self, output: torch.Tensor) -> torch.Tensor:
        """Erase the differences that the contract permits."""
        return output

    def hint(self, case: Case, actual: Snapshot) -> str:
        """What a wrong answer suggests, if anything."""
        return ""

    def within(self, rows: Sequence[int]) -> list[int]:
        return sorted({min(count, self.max_rows) for count in rows})


@dataclass(frozen=True)
class Contract:
    name: str
    function: Function  # the user's
    domain: Callable[[Purpose, int, torch.device], Iterator[Scenario]]  # from a seed; smallest first
