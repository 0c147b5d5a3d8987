"""The one scenario of a subject that a user described with `build` and `inputs`."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import torch

from samebits.core.bits.seeded import Seeded
from samebits.core.bits.trees import leaves, map_tensors, tensors_in, with_tensors
from samebits.harness.answers.exact import ReferenceBytes
from samebits.harness.answers.formula import Formula
from samebits.harness.fences import fresh_memory_holding
from samebits.harness.scenario import Argument, Case, Function, Inputs, Place, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import CannotTest, in_the_subject

_LARGEST_INPUT_BYTES = 64 << 20


def scenarios_of(subject: Subject, purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
    """Yields the scenarios in which a check tries the subject, smallest first."""
    if subject.contract is None:
        yield UserScenario(subject, seed)
    else:
        yield from subject.contract.scenarios(subject, purpose, seed, device)


class UserScenario(Scenario):
    def __init__(self, subject: Subject, seed: int) -> None:
        self._subject, self.seed = subject, seed

    @cached_property
    def max_rows(self) -> int:  # type: ignore[override]
        few, more = (min(rows, self._subject.max_rows) for rows in (1, 9))
        small, large = (sum(tensor.nbytes for tensor in tensors_in(self._drawn(rows))) for rows in (few, more))
        return min(self._subject.max_rows, max(17, _LARGEST_INPUT_BYTES * (more - few) // max(1, large - small)))

    def argument(self, position: int) -> Argument:
        written, shared = position in self._subject.mutates, position in (self._subject.shared or ())
        return Argument(f"argument {position}", written=written, shared=shared)

    def build(self, device: torch.device, place: Place) -> Function:
        with _global_generators_seeded(self._key("build"), device), in_the_subject():
            function = self._subject.build(device)
        if not callable(function):
            raise CannotTest(f"build(device) must return the function under test, not {type(function).__name__}")
        return self._taking_subclasses(function)

    def draw(self, rows: int, label: str = "") -> Case:
        inputs = map_tensors(lambda tensor: tensor.as_subclass(torch.Tensor).detach().cpu(), self._drawn(rows, label))
        return Case(inputs, self.formula or self.reference)

    @cached_property
    def reference(self) -> ReferenceBytes | None:
        return (
            None
            if self._subject.reference is None
            else ReferenceBytes(self._taking_subclasses(self._subject.reference))
        )

    @cached_property
    def formula(self) -> Formula | None:
        return None if self._subject.formula is None else Formula(self._taking_subclasses(self._subject.formula))

    def siblings(self) -> list[Scenario]:
        return [UserScenario(self._subject, self.seed + 1)]

    def _drawn(self, rows: int, label: str = "") -> Inputs:
        key = self._key("inputs", rows, label)
        # An `out` buffer from torch.empty must hold the same bytes in every run, and NaN shows what is left unwritten.
        with _global_generators_seeded(key + 1, torch.device("cpu")), fresh_memory_holding(0xFF, torch.device("cpu")):
            drawn = self._subject.inputs(rows, torch.Generator().manual_seed(key))
        inputs = tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,)
        _require_usable(inputs, self._subject)
        _require_apart(inputs, self._subject.mutates)
        return inputs

    def _taking_subclasses(self, function: Function) -> Function:
        """The checks work on plain tensors, so each gets its class and attributes back as the function is called."""
        models = tensors_in(self._drawn(1))
        if all(type(model) in (torch.Tensor, torch.nn.Parameter) and not vars(model) for model in models):
            return function
        if repr([vars(model) for model in models]) != repr([vars(model) for model in tensors_in(self._drawn(2))]):
            raise CannotTest("an input tensor has attributes that differ between draws: pass them as arguments")

        def like(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
            dressed = tensor.as_subclass(type(model))
            vars(dressed).update(map_tensors(lambda held: held.to(tensor.device), vars(model)))
            return dressed

        return lambda *inputs: function(*with_tensors(inputs, map(like, models, tensors_in(inputs))))

    def _key(self, *labels: object) -> int:
        return int(Seeded(self.seed, *labels).integers(0, (1 << 31) - 1, ()))


def _require_usable(inputs: Inputs, subject: Subject) -> None:
    if not tensors_in(inputs):
        raise CannotTest("inputs(rows, generator) must return a tuple with at least one tensor in it")
    for position in (*subject.mutates, *(subject.shared or ())):
        if position >= len(inputs) or not tensors_in(inputs[position]):
            raise CannotTest(f"mutates or shared names argument {position}, and inputs gives no tensor there")
    for position, argument in enumerate(inputs):
        for path, leaf in leaves(argument, f"argument {position}"):
            if isinstance(leaf, Iterator):
                raise CannotTest(f"{path} is an iterator, which one call would use up: make it a list")
            if isinstance(leaf, torch.Tensor) and not _is_strided(leaf):
                advice = "give its plain tensors as inputs, and put it together in the function"
                raise CannotTest(f"{path} is sparse, nested or a subclass that wraps other tensors: {advice}")


def _require_apart(inputs: Inputs, mutates: Collection[int]) -> None:
    """Every argument is copied by itself, so a written one must not share elements with another."""
    tensors = [(position, tensor) for position, value in enumerate(inputs) for tensor in tensors_in(value)]
    for (first, one), (second, other) in combinations(tensors, 2):
        if (first in mutates or second in mutates) and _overlap(one, other):
            advice = "pass that tensor once, and take its views in the function"
            raise CannotTest(f"arguments {first} and {second} share memory, and one is written: {advice}")


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    storage = one.untyped_storage()
    if storage.data_ptr() != other.untyped_storage().data_ptr() or not one.numel() or not other.numel():
        return False
    marks = torch.zeros(storage.nbytes(), dtype=torch.bool)

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, size), (*strides, 1), int(tensor.storage_offset()) * size)

    bytes_of(one).fill_(True)
    return bool(bytes_of(other).any())


def _is_strided(tensor: Any) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not tensor.is_nested and not wraps_others


@contextmanager
def _global_generators_seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch, numpy and Python for a while, so that a module with random weights is the same in every build."""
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
