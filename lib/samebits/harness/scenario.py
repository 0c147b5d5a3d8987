"""What the checks need to know about a subject, whether a user or a contract describes it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from samebits.harness.values import Snapshot

Inputs = tuple[Any, ...]
Function = Callable[..., Any]

_AROUND_POWERS_OF_TWO = (2**power + step for power in range(4, 14) for step in (-1, 0, 1))
_BETWEEN_THEM = (10, 12, 20, 24, 28, 40, 48, 56, 80, 96, 112, 160, 192, 224, 320, 384, 448, 768, 1536)
# The sizes at which kernels change tiles or strategy, and at which engines capture graphs.
THRESHOLD_ROWS = tuple(sorted({*range(1, 10), *_AROUND_POWERS_OF_TWO, *_BETWEEN_THEM}))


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
    weight_bytes = 0  # that every call must read
    one_right_answer = False  # on every input, and not only on chosen ones
    takes_any_floats = True  # so that a check may change some
    may_refuse = False  # the whole scenario, by raising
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

    def trials(self, run: Callable[[Inputs], Snapshot]) -> Iterator[tuple[str, Callable[[], None]]]:
        """Further cases of the reference check, for answers that are right or wrong without being known bytes."""
        return iter(())

    def sharpen(self, inputs: Inputs) -> Inputs | None:
        """The same inputs made to show the order of summation; None if they do already, or cannot."""
        return None

    def siblings(self) -> list[Scenario]:
        """The same shapes with other weights, or with some of them changed."""
        return [self]

    def name_of_input(self, number: int) -> str:
        return f"input tensor {number}"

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
