"""What the checks need to know about a subject, whether a user or a contract describes it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from samebits.core.bits.trees import tensors_by_path, tensors_in

if TYPE_CHECKING:
    from samebits.harness.answers.base import Answer

Inputs = tuple[Any, ...]
Function = Callable[..., Any]
Place = Callable[[torch.Tensor], torch.Tensor]  # copies a tensor to the device under test

_AROUND_POWERS_OF_TWO = (2**power + step for power in range(4, 14) for step in (-1, 0, 1))
_BETWEEN_THEM = (10, 12, 20, 24, 28, 40, 48, 56, 80, 96, 112, 160, 192, 224, 320, 384, 448, 768, 1536)
# The sizes at which kernels change tiles or strategy, and at which engines capture graphs.
THRESHOLD_ROWS = tuple(sorted({*range(1, 10), *_AROUND_POWERS_OF_TWO, *_BETWEEN_THEM}))


class Purpose(Enum):
    """What a check wants of its scenarios."""

    ANSWERS = auto()  # the whole domain, to be held against the right answers
    BEHAVIOUR = auto()  # a few sizes, each called many times and in many ways
    ORDER = auto()  # the same, with inputs on which the order of summation shows
    TIMING = auto()  # the one size that `samebits bench` times


@dataclass(frozen=True)
class Argument:
    """One argument of the function under test. It may be a nest of tensors."""

    name: str
    _: KW_ONLY
    written: bool = False  # in place; its final bytes are an output
    shared: bool = False  # by all rows, as a paged cache is, although it may grow with them
    constrained: bool = False  # its values must stay as they were drawn, as probabilities must


@dataclass(frozen=True)
class Case:
    """The arguments of one call, on the CPU, and the right answer if it is known."""

    inputs: Inputs
    answer: Answer | None = None
    may_refuse: bool = False  # raising is as good as answering
    comes_after: Inputs | None = None  # the arguments of a call that is made just before, to leave stale plans behind


@dataclass(frozen=True)
class Chunks:
    """How a contract's requests are cut into several calls. What the function returns has the tokens as its first axis.

    `starts(*inputs)` gives the offsets of the requests' tokens. `cut(inputs, requests, tokens, first, stop)` gives the
    inputs of the call in which each of `requests` brings its tokens from `first` up to `stop`, counted within the
    request. `tokens` are the places of all those in the batch. An argument that is both written and shared is the
    state: `inputs` holds it as the call before left it.
    """

    starts: Callable[..., torch.Tensor]
    cut: Callable[[Inputs, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], Inputs]


NamedCases = Iterator[tuple[str, Callable[[], Case]]]


class Scenario(ABC):
    """One way to build the subject, and the inputs that suit it."""

    name = ""
    max_rows = 1025
    weight_bytes = 0  # that every call must read
    one_right_answer = False  # on every input, and not only on chosen ones
    may_refuse = False  # the whole scenario, by raising
    is_usual = True  # not one of a contract's many unusual sizes
    shows_order = False  # of summation, in nearly every output of the ordinary inputs
    chunks: Chunks | None = None

    @abstractmethod
    def build(self, device: torch.device, place: Place) -> Function:
        """Returns the function under test. Any tensors that it is built from go through `place`."""

    @abstractmethod
    def draw(self, rows: int, label: str = "") -> Case:
        """Returns ordinary inputs. The shapes depend on `rows`, and the values on `label` too."""

    @abstractmethod
    def argument(self, position: int) -> Argument: ...

    @abstractmethod
    def siblings(self) -> list[Scenario]:
        """Returns scenarios of the same shapes, with other weights or with some of them changed."""

    @property
    def weights(self) -> Inputs:
        """Returns what the function is built from, as far as samebits supplies it."""
        return ()

    def rebatched(self, inputs: Inputs) -> Inputs:
        """Returns rows that were taken from a batch, with whatever describes the whole batch brought up to date."""
        return inputs

    def cases(self) -> NamedCases:
        """Yields the cases that are held against their answers, smallest first."""
        for rows in self.within(THRESHOLD_ROWS):
            yield f"rows={rows}", partial(self.draw, rows)

    def within(self, rows: Sequence[int]) -> list[int]:
        """Returns the nearest numbers of rows that the subject supports, rising and without repeats."""
        return sorted({min(count, self.max_rows) for count in rows})

    def arguments_of(self, inputs: Inputs) -> list[Argument]:
        """Returns the argument that each tensor belongs to, in the order of `tensors_in`."""
        return [self.argument(position) for position, value in enumerate(inputs) for _ in tensors_in(value)]

    def named(self, inputs: Inputs, only_written: bool = False) -> dict[str, torch.Tensor]:
        """Returns the input tensors by name, in the order of `tensors_in`."""
        found: dict[str, torch.Tensor] = {}
        for position, value in enumerate(inputs):
            if (argument := self.argument(position)).written or not only_written:
                found |= tensors_by_path(argument.name, value)
        return found
