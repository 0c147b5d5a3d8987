"""The rig on which one check calls the subject, in one scenario."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from samebits.core.bits.difference import Mismatch
from samebits.core.bits.trees import leaves, map_leaves, named_tensors
from samebits.core.errors import shortage
from samebits.harness import made_up
from samebits.harness.answers.base import specified
from samebits.harness.fences import Fences
from samebits.harness.findings import Findings, summary_of
from samebits.harness.scenario import Case, Function, Inputs, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import (
    CannotTest,
    Fault,
    Snapshot,
    SubjectError,
    WrongAnswer,
    cloned,
    first_difference,
    in_the_subject,
    one_nan,
)

# A check yields its cases by name, smallest first. Running one raises Fault, or nothing.
Trials = Iterator[tuple[str, Callable[[], None]]]

FEW_ROWS = (1, 2, 3, 8, 16, 17, 33, 64, 129, 513)


@dataclass
class Rig:
    subject: Subject
    scenario: Scenario
    device: torch.device
    is_first: bool  # costly cases run on the first scenario alone
    findings: Findings = field(default_factory=Findings)
    holds_to_answers: bool = True  # False once the values are known to be wrong, which another check has reported
    on_call: Callable[[], None] = lambda: None  # shows that a long case is not a hang
    on_oracle: Callable[[bool], None] = lambda running: None  # a crash in a reference is not the subject's

    @cached_property
    def function(self) -> Function:
        return self.build()

    def build(self) -> Function:
        return self.scenario.build(self.device, self.place)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a private copy on the device, with room around it so that a stray write cannot hurt samebits."""
        return Fences(0).copy(tensor, self.device)

    def put(self, inputs: Inputs, place: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Inputs:
        """Returns private copies of the arguments. A random generator among them starts every call in one state."""

        def own(leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):
                return torch.Generator(leaf.device).set_state(leaf.get_state())
            if isinstance(leaf, np.ndarray | np.random.Generator | np.random.RandomState | random.Random):
                return copy.deepcopy(leaf)
            return (place or self.place)(leaf) if isinstance(leaf, torch.Tensor) else leaf

        return map_leaves(own, inputs)

    def invoke(self, placed: Inputs, function: Function | None = None, wait: bool = True) -> Any:
        """Calls the subject, and returns what it returned."""
        function = self.function if function is None else function
        with in_the_subject():
            returned = function(*placed)
            if wait and self.device.type == "cuda":
                torch.cuda.synchronize()
        self.on_call()
        return returned

    def outputs_of(self, returned: Any, placed: Inputs) -> Snapshot:
        """Returns the tensors that a call returned and those that it wrote in place, without copying them."""
        written = self.scenario.named(placed, only_written=True)
        if all(leaf is None for _, leaf in leaves(returned)):
            if not written:
                advice = (
                    "return the result or, if the function writes an argument in place, say which with mutates=(0,)"
                )
                raise CannotTest(f"it returns {returned!r}, so there is nothing to compare: {advice}")
            return written
        try:
            return named_tensors(returned) | written
        except TypeError as error:
            raise CannotTest(str(error)) from error

    def call(self, placed: Inputs, function: Function | None = None, wait: bool = True) -> Snapshot:
        return self.outputs_of(self.invoke(placed, function, wait), placed)

    def run(self, inputs: Inputs, function: Function | None = None) -> Snapshot:
        """Calls the subject on private copies of the inputs, and returns a copy of its outputs."""
        return cloned(self.call(self.put(inputs), function))

    def run_case(self, case: Case, function: Function | None = None) -> Snapshot:
        """Like `run`, but a contract's answer must hold too."""
        actual = self.run(case.inputs, function)
        self.require_contracts_answer(actual, case)
        return actual

    def ask(self, role: str, function: Function, inputs: Inputs) -> Snapshot:
        """Returns the outputs of a reference or a formula, which gets copies of the inputs."""

        def on(device: torch.device) -> Snapshot:
            placed = self.put(inputs, lambda tensor: Fences(0).copy(tensor, device))
            return cloned(self.outputs_of(function(*placed), placed))

        self.on_oracle(True)
        try:
            try:
                return on(self.device)
            except (RuntimeError, TypeError):
                if self.device.type == "cpu":
                    raise
                self.findings.counts[f"{role} ran on the CPU"] += 1  # it uses numpy, or weights that lie there
                return on(torch.device("cpu"))
        except Exception as error:
            cause = error if isinstance(error, CannotTest) else summary_of(error)
            raise CannotTest(shortage(error) or f"the {role} gave no answer: {cause}") from error
        finally:
            self.on_oracle(False)

    def wait(self) -> None:
        if self.device.type == "cuda":
            with in_the_subject():
                torch.cuda.synchronize()

    def answer_or_refusal(self, call: Callable[[], Snapshot]) -> Snapshot | SubjectError:
        """For inputs that the subject may refuse. A typo, a lack of memory or a poisoned context is no refusal."""
        try:
            return call()
        except SubjectError as raised:
            self.wait()
            error = raised.__cause__ or raised
            if isinstance(error, NameError | ImportError) or not isinstance(error, Exception) or shortage(error):
                raise
            return raised

    def run_unless_refused(self, inputs: Inputs | None, function: Function | None = None) -> Snapshot | None:
        """Returns the outputs, or None if there are no inputs or the subject refuses them, which is recorded."""
        if inputs is None:
            return None
        result = self.answer_or_refusal(lambda: self.run(inputs, function))
        if isinstance(result, SubjectError):
            self.findings.refused(result.__cause__ or result)
            return None
        return result

    def accepted(self, inputs: Inputs | None, function: Function | None = None) -> list[Inputs]:
        """Returns a list of the inputs, which is empty if there are none or the subject refuses them."""
        return [] if inputs is None or self.run_unless_refused(inputs, function) is None else [inputs]

    def variants(self, rows: int, label: str = "") -> Iterator[tuple[Case, bool]]:
        """Yields the ordinary case, then one with spikes if the subject takes it; each with whether it is made up."""
        yield (case := self.scenario.draw(rows, label)), False
        for spiked in self.accepted(made_up.with_spikes(self.scenario, case.inputs)):
            yield Case(spiked), True

    @cached_property
    def _example(self) -> Case:
        return self.scenario.draw(1)

    def difference(self, actual: Snapshot, expected: Snapshot, made_up: bool = False) -> Mismatch | str | None:
        """Returns how two calls' outputs differ, apart from what the scenario's answers permit."""
        if first_difference(actual, expected) is None:
            return None
        actual, expected = (specified(side, self._example, self) for side in (actual, expected))
        erasers = [] if self._example.answer is None else self._example.answer.erasers
        # Made-up inputs may overflow, and nobody promises the payload of the NaN that follows.
        return first_difference(actual, expected, *erasers, *[one_nan] * made_up)

    def require_same(self, actual: Snapshot, expected: Snapshot, complaint: str, made_up: bool = False) -> None:
        if difference := self.difference(actual, expected, made_up):
            raise Fault(complaint + " (on your inputs with two huge entries put in each row)" * made_up, difference)

    def require_right(self, actual: Snapshot, case: Case, complaint: str | None = None) -> None:
        """Holds the outputs against the case's answer, if it has one."""
        if case.answer is not None and (evidence := case.answer.objections(actual, case, self)):
            raise WrongAnswer(complaint or case.answer.complaint, *evidence)

    def require_contracts_answer(self, actual: Snapshot, case: Case) -> None:
        """For the checks that compare a subject with itself, where a wrong answer would otherwise go by twice."""
        if self.subject.contract is not None and self.holds_to_answers:
            self.require_right(actual, case)
