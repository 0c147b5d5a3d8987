"""Works out a subject's BatchLayout, by watching what grows with the rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

import torch

from samebits.core.bits.seeded import Seeded
from samebits.core.bits.trees import leaves
from samebits.harness.answers.exact import ReferenceBytes
from samebits.harness.answers.formula import Formula
from samebits.harness.batch_layout import BatchLayout, RowAxis, leaves_of
from samebits.harness.rig import Rig
from samebits.harness.scenario import Case, Inputs
from samebits.harness.values import CannotTest, Snapshot, distance

_ROWS = (1, 2, 5, 17)
_MOST_GUESSES = 64
_ONLY_ROUNDING = 1 / 16  # as a `distance`
_ADVICE = "if all rows share it, as they do a cache, name its argument in shared=(...)"


def find_layout(rig: Rig) -> BatchLayout:
    """Raises CannotTest if the rows cannot be taken apart, so that a wrong guess accuses nobody."""
    cases = [rig.scenario.draw(rows) for rows in rig.scenario.within(_ROWS)]
    draws = _Draws.of(rig, cases)
    declared = rig.subject.contract is not None or rig.subject.shared is not None
    shared, doubtful = set(draws.declared_shared), []
    for number in draws.growing():
        if number in shared:
            continue
        is_addressed = not declared and draws.is_addressed(number)
        if draws.row_axis(draws.sizes(number)) is not None:
            doubtful += [number] * is_addressed
        elif is_addressed:
            shared.add(number)
        else:
            shapes = " and ".join(str(list(draws.values[number][at].shape)) for at in (0, -1))
            raise CannotTest(
                f"{draws.names[number]} is {shapes} in two batches, and no one axis holds the rows: {_ADVICE}"
            )
    outputs = [rig.run(case.inputs) for case in cases]
    # Beside offsets, other integers may number the tokens or the requests, and would then not fit a part of the batch.
    may_mislead = bool(draws.offsets) and any(_is_integer(draws.values[n][0]) for n in draws.growing())
    if rig.subject.contract is not None or not (doubtful or may_mislead or len(set(draws.rows)) == 1):
        return draws.layout(shared, outputs)
    # A cache may have as many slots as there are rows. With the right guess, shuffling the rows shuffles the outputs.
    answer, inputs = _oracle(rig, cases[-1]), cases[-1].inputs
    order, expected = Seeded("shuffle").permutation(draws.rows[-1]), answer(inputs)
    order = order.roll(1) if order.equal(order.sort().values) else order
    guesses = (set(caches) for count in range(len(doubtful) + 1) for caches in combinations(doubtful, count))
    for caches in islice(guesses, _MOST_GUESSES):
        if draws.has_rows(shared | caches):
            layout = draws.layout(shared | caches, outputs)
            shuffled = answer(layout.of_inputs(inputs, order))
            if (
                shuffled.keys() == expected.keys()
                and distance(shuffled, layout.of_outputs(expected, inputs, order)) < _ONLY_ROUNDING
            ):
                return layout
    raise CannotTest(
        "its rows cannot be shuffled. List any cache in shared=(...), and work out in the function any index that "
        "follows from the offsets, such as each token's request"
    )


def _oracle(rig: Rig, case: Case) -> Callable[[Inputs], Snapshot]:
    """Returns the formula or the reference if there is one, since a faulty subject could mislead the guess."""
    answer = case.answer

    def ask(inputs: Inputs) -> Snapshot:
        if isinstance(answer, Formula | ReferenceBytes):
            given = answer.outputs_for(inputs, rig)
            if given.keys() == rig.run(case.inputs).keys():
                return given
        return rig.run_unless_refused(inputs) or {}

    return ask


@dataclass(frozen=True)
class _Draws:
    """The inputs for several numbers of rows. `values[n]` lists leaf n of each."""

    values: list[tuple[Any, ...]]
    names: list[str]
    declared_shared: list[int]
    written: list[int]
    offsets: tuple[int, ...]
    rows: list[int]

    @classmethod
    def of(cls, rig: Rig, cases: list[Case]) -> _Draws:
        each = [leaves_of(case.inputs) for case in cases]
        if len({tuple(isinstance(leaf, torch.Tensor) for leaf in one) for one in each}) > 1:
            raise CannotTest("the number of inputs, or a list among them, changes with the rows: pass a tensor")
        arguments = [(rig.scenario.argument(position), value) for position, value in enumerate(cases[0].inputs)]
        owners = [(path, argument) for argument, value in arguments for path, _ in leaves(value, argument.name)]
        shared = [number for number, (_, argument) in enumerate(owners) if argument.shared]
        written = [number for number, (_, argument) in enumerate(owners) if argument.written]
        values, asked = list(zip(*each, strict=True)), rig.scenario.within(_ROWS)
        offsets = tuple(
            n for n, tensors in enumerate(values) if n not in shared and _are_offsets(tensors, asked, values)
        )
        rows = [len(tensor) - 1 for tensor in values[offsets[0]]] if offsets else asked
        if any([len(tensor) - 1 for tensor in values[number]] != rows for number in offsets):
            raise CannotTest("its inputs hold offsets for different numbers of requests")
        return cls(values, [path for path, _ in owners], shared, written, offsets, rows)

    def sizes(self, number: int) -> list[tuple[int, ...]]:
        """Returns a leaf's shape in each draw."""
        return [tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else () for leaf in self.values[number]]

    def numbers(self, number: int) -> list[int]:
        """Returns a leaf's value in each draw, if it is an int or a tensor of one."""
        is_one = all(type(leaf) is int or (_is_integer(leaf) and leaf.numel() == 1) for leaf in self.values[number])
        return list(map(int, self.values[number])) if is_one else []

    def growing(self) -> list[int]:
        tensors = [n for n, (leaf, *_) in enumerate(self.values) if isinstance(leaf, torch.Tensor)]
        return [n for n in tensors if n not in self.offsets and len(set(self.sizes(n))) > 1]

    def row_axis(self, shapes: Sequence[tuple[int, ...]]) -> RowAxis | None:
        """Returns the one axis whose size follows the rows or the tokens, if there is exactly one."""
        if len(set(map(len, shapes))) > 1:
            return None
        found = []
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            per_row = sizes[0] // self.rows[0]
            ragged = [n for n in self.offsets if list(sizes) == [int(tensor[-1]) for tensor in self.values[n]]]
            # With a fixed number of requests, only a first axis of just that size can be told to hold them.
            is_fixed = len(set(self.rows)) == 1
            if ragged:
                found.append(RowAxis(axis, offsets=ragged[0]))
            elif (
                per_row
                and list(sizes) == [per_row * rows for rows in self.rows]
                and (not is_fixed or (axis, per_row) == (0, 1))
            ):
                found.append(RowAxis(axis, per_row))
        return found[0] if len(found) == 1 else None

    def is_addressed(self, number: int) -> bool:
        """Returns whether another input may hold page numbers or slots of this one."""
        shapes = self.sizes(number)
        axis = next((axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1), 0)
        slots = [torch.Size(shape[axis : axis + 2]).numel() for shape in shapes]
        for other, tensors in enumerate(self.values):
            if (
                other != number
                and other not in self.offsets
                and all(_is_integer(one) and one.numel() for one in tensors)
            ):
                highest = [int(tensor.long().max()) for tensor in tensors]
                if (
                    all(index < count for index, count in zip(highest, slots, strict=True))
                    and highest[-1] >= shapes[0][axis]
                ):
                    return True
        return False

    def has_rows(self, shared: set[int]) -> bool:
        return bool(self.offsets or set(self.growing()) - shared)

    def layout(self, shared: set[int], outputs: list[Snapshot]) -> BatchLayout:
        if not self.has_rows(shared):
            raise CannotTest("no input grows with `rows`, so there is no batch to vary")
        candidates = [n for n in range(len(self.values)) if n not in shared and n not in self.offsets]
        inputs = {n: axis for n in candidates if (axis := self.row_axis(self.sizes(n)))}
        numbers = {n: values for n in candidates if len(set(values := self.numbers(n))) > 1}
        counts = {n: axis for n, values in numbers.items() if (axis := self.row_axis([(value,) for value in values]))}
        longest = {
            n: RowAxis(0, offsets=offsets)
            for n, values in numbers.items()
            for offsets in self.offsets
            if n not in counts and values == [int(tensor.diff().max()) for tensor in self.values[offsets]]
        }
        of_caches = [self.sizes(n) for n in shared if self.sizes(n) not in map(self.sizes, inputs)]
        found: dict[str, RowAxis] = {}
        for path in outputs[-1]:
            shapes = [tuple(output[path].shape) for output in outputs]
            if path in self.names:  # a written argument
                axis = inputs.get(self.names.index(path))
            elif (
                (axis := None if shapes in of_caches else self.row_axis(shapes)) is None
                and len(set(shapes)) > 1
                and shapes not in of_caches
            ):
                raise CannotTest(
                    f"{path} is {list(shapes[0])} and {list(shapes[-1])} in two batches, and no one axis holds the rows"
                )
            found |= {path: axis} if axis else {}
        has_cache = bool(shared & set(self.growing())) or any(n not in inputs for n in self.written)
        return BatchLayout(inputs, counts, longest, self.offsets, found, has_cache)


def _is_integer(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int16, torch.int32, torch.int64)


def _are_offsets(tensors: tuple[Any, ...], rows: list[int], values: list[tuple[Any, ...]]) -> bool:
    """Offsets start at 0 and never fall. There is one more than there are rows, or the last is a tensor's length."""
    if not all(
        _is_integer(one) and one.dim() == 1 and len(one) > 1 and one[0] == 0 and one.diff().min() >= 0
        for one in tensors
    ):
        return False
    ends = [int(tensor[-1]) for tensor in tensors]
    if [len(tensor) - 1 for tensor in tensors] == rows:
        return True
    others = (leaves for leaves in values if isinstance(leaves[0], torch.Tensor))
    return len(set(ends)) > 1 and any(
        all(end in one.shape for end, one in zip(ends, other, strict=True)) for other in others
    )
