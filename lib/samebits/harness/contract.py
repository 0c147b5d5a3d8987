"""A contract: the definition of an operation, with named axes, inputs and right answers. A kernel plugs into it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from samebits.core.errors import InputError
from samebits.harness.contract_scenario import Binding
from samebits.harness.known_failures import KnownFailures
from samebits.harness.problem import Axis, Fields, Problem, Recipe, SupportedSizes
from samebits.harness.scenario import Argument, Chunks, Function, Inputs, NamedCases, Purpose, Scenario
from samebits.harness.subject import Subject

_NO_LIMIT = 1 << 20


@dataclass(frozen=True, eq=False)
class Contract:
    """Calling it with a kernel returns a Subject. One shared planner chooses the problems on which that is tried.

    `arguments` are those of the function under test, in order, and each of `recipes` draws them with their answer.
    `axes` are the sizes besides the rows; list the one that is summed over last. `variants` are the settings, such as a
    dtype, that are tried at every kind of size. `points` are further problems, such as a real model's sizes.
    `weights(problem, bits)` gives what the function is built from, and `build(kernel, problem, *weights)` builds it.
    `special_cases(problem)` yields further named cases. `most_work` bounds the rows times all axes, on a CPU and on a
    GPU. `one_right_answer` says that correct kernels agree on every input, and not only on chosen ones.
    `timed(device)` gives the sizes that `samebits bench` times, and `weight_bytes(problem)` what each call must read.
    `chunks` allows the claim `chunk-invariant`. `rebatched(inputs)` corrects what describes a whole batch, such as its
    greatest length, after `batch-invariant` has taken some of its rows.
    `fitted(fields, nearest)` changes planned sizes that do not go together; `nearest(name, size)` is a supported one.
    `padding_index` is what an engine writes into the padded rows of the integer arguments, as for any subject.
    """

    name: str
    arguments: Sequence[str | Argument]
    recipes: Sequence[Recipe]
    _: KW_ONLY
    axes: Mapping[str, Axis] = field(default_factory=dict)
    variants: Sequence[Mapping[str, Any]] = ({},)
    points: Sequence[Mapping[str, Any]] = ()
    weights: Callable[[Problem, Any], tuple[Any, ...]] | None = None
    build: Callable[..., Function] | None = None
    special_cases: Callable[[Problem], NamedCases] | None = None
    most_work: tuple[int, int] = (1 << 21, 1 << 24)
    one_right_answer: bool = False
    timed: Callable[[torch.device], Mapping[str, Any]] | None = None
    weight_bytes: Callable[[Problem], int] = lambda problem: 0
    chunks: Chunks | None = None
    rebatched: Callable[[Inputs], Inputs] = lambda inputs: inputs
    padding_index: int | None = None
    fitted: Callable[[Fields, Callable[[str, int], int]], Fields] = lambda fields, nearest: fields

    def __post_init__(self) -> None:
        arguments = [Argument(one) if isinstance(one, str) else one for one in self.arguments]
        object.__setattr__(self, "arguments", arguments)
        for what, values, kind in (("arguments", arguments, Argument), ("recipes", self.recipes, Recipe)):
            if not values or not all(isinstance(value, kind) for value in values):
                raise InputError(f"the {what} of {self.name} must be a list of at least one samebits.{kind.__name__}")
        if not isinstance(self.axes, Mapping) or not all(isinstance(axis, Axis) for axis in self.axes.values()):
            raise InputError(f"the axes of {self.name} must map each name to a samebits.Axis")
        if not self.variants or not all(isinstance(fields, Mapping) for fields in (*self.variants, *self.points)):
            raise InputError(
                f"the variants and points of {self.name} must be lists of dicts, such as [{{'dtype': ...}}]"
            )

    def __call__(
        self,
        kernel: Function,
        *,
        dtypes: Collection[torch.dtype] | torch.dtype | None = None,
        multiple_of: Mapping[str, int] | None = None,
        sizes: Mapping[str, Collection[int] | int] | None = None,
        max_rows: int | None = None,
        mutates: Collection[int] = (),
        claims: Collection[str] = (),
        known_failures: KnownFailures | None = None,
    ) -> Subject:
        """Returns the kernel as a subject. `dtypes`, `multiple_of`, `sizes` and `max_rows` state what it supports.

        The subject's `build` and `inputs` are those of one ordinary problem. The checks use all that are planned.
        """
        if not callable(kernel):
            raise InputError(f"{self.name} takes a function, not {type(kernel).__name__}")
        binding = Binding(self, kernel, SupportedSizes.stated(self, dtypes, multiple_of, sizes))
        usual = {name: binding.supported.nearest(name, axis.usual) for name, axis in self.axes.items()}
        self.fitted({**usual, **self.variants[0]}, binding.supported.nearest)  # it may refuse the stated sizes

        def example() -> Scenario:
            return next(binding.scenarios(subject, Purpose.BEHAVIOUR, 0, torch.device("cpu")))

        subject: Subject = Subject(
            build=lambda device: example().build(torch.device(device), lambda tensor: tensor.to(device)),
            inputs=lambda rows, generator: example().draw(rows, str(generator.initial_seed())).inputs,
            claims=claims,
            known_failures={} if known_failures is None else known_failures,
            max_rows=_NO_LIMIT if max_rows is None else max_rows,
            padding_index=self.padding_index,
            contract=binding,
            mutates=mutates,
        )
        if any(position >= len(self.arguments) for position in subject.mutates):
            raise InputError(f"mutates must be positions among the {len(self.arguments)} arguments of {self.name}")
        return subject
