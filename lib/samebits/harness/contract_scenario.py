"""A kernel in a contract, and the scenarios that the checks get from it: one for each planned problem."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from samebits.core.bits.trees import map_tensors
from samebits.harness.planner import Planner
from samebits.harness.problem import Problem, SupportedSizes
from samebits.harness.scenario import Argument, Case, Function, Inputs, NamedCases, Place, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import CannotTest, in_the_subject

if TYPE_CHECKING:
    from samebits.harness.contract import Contract

_MOST_WORK_FOR_ALL_SIBLINGS = 1 << 20


@dataclass(frozen=True)
class Binding:
    contract: Contract
    kernel: Function
    supported: SupportedSizes

    def scenarios(self, subject: Subject, purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
        planner = Planner(self.contract, self.supported, subject.max_rows, device)
        for problem in planner.problems(purpose, seed):
            yield ContractScenario(self.kernel, planner, problem, tuple(subject.mutates))


@dataclass
class ContractScenario(Scenario):
    kernel: Function
    planner: Planner
    planned: Problem  # without its weights, which are made only if the scenario runs
    mutates: tuple[int, ...]
    given_weights: Inputs | None = None

    def __post_init__(self) -> None:
        problem, self.contract = self.planned, self.planner.contract
        self.name, self.max_rows, self.shows_order = problem.name, problem.rows[-1], problem.recipe.shows_order
        self.may_refuse, self.weight_bytes = (
            problem.fields.get("may_refuse", False),
            self.contract.weight_bytes(problem),
        )
        self.one_right_answer, self.is_usual = self.contract.one_right_answer, problem.is_usual
        self.chunks = self.contract.chunks

    @cached_property
    def problem(self) -> Problem:
        return replace(self.planned, weights=self.given_weights or self._weights_of(instance=0))

    @property
    def weights(self) -> Inputs:
        return self.problem.weights

    def _weights_of(self, instance: int) -> Inputs:
        if self.contract.weights is None:
            return ()
        return tuple(
            self.contract.weights(replace(self.planned, instance=instance), self.planned.bits("weights", instance))
        )

    def argument(self, position: int) -> Argument:
        argument: Any = self.contract.arguments[position]
        return replace(argument, written=True) if position in self.mutates else argument

    def build(self, device: torch.device, place: Place) -> Function:
        problem, build, weights = self.problem, self.contract.build, map_tensors(place, self.weights)
        problem.device = device
        with in_the_subject():
            function = (
                build(self.kernel, problem, *weights) if build else self.kernel(*weights) if weights else self.kernel
            )
        if not callable(function):
            raise CannotTest(f"building the function under test gave {type(function).__name__}: return the function")
        return _giving_its_argument(function, self.mutates) if self.mutates else function

    def draw(self, rows: int, label: str = "") -> Case:
        rows = self.planner.supported_rows(rows)
        case = self.problem.recipe.draw(self.problem, rows, self.problem.bits(rows, label))
        if (
            not isinstance(case, Case)
            or not isinstance(case.inputs, tuple)
            or len(case.inputs) != len(self.contract.arguments)
        ):
            raise CannotTest(f"a recipe of {self.contract.name} must return a Case with a tuple of all its arguments")
        return case

    def within(self, rows: Sequence[int]) -> list[int]:
        return sorted({self.planner.supported_rows(count) for count in super().within(rows)})

    def rebatched(self, inputs: Inputs) -> Inputs:
        return self.contract.rebatched(inputs)

    def cases(self) -> NamedCases:
        for rows in self.planned.rows:
            yield f"rows={rows}", partial(self.draw, rows)
        if self.contract.special_cases is not None:
            yield from self.contract.special_cases(self.problem)

    def siblings(self) -> list[Scenario]:
        """Each has one weight from a second instance, and the last has all of them."""
        ours, theirs = self.weights, self._weights_of(instance=1)
        mixed = [(*ours[:at], theirs[at], *ours[at + 1 :]) for at in reversed(range(len(ours))) if len(ours) > 1]
        is_small = self.planner.work(self.planned.fields) <= _MOST_WORK_FOR_ALL_SIBLINGS
        return [replace(self, given_weights=weights) for weights in [*mixed, theirs][: None if is_small else 1]]


def _giving_its_argument(function: Function, mutates: tuple[int, ...]) -> Function:
    """A kernel that writes its result in place may return nothing, where the contract expects the result."""

    def call(*inputs: Any) -> Any:
        if (returned := function(*inputs)) is not None:
            return returned
        return inputs[mutates[0]] if len(mutates) == 1 else tuple(inputs[position] for position in mutates)

    return call
