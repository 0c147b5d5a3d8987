"""Chooses the sizes at which a contract's kernel is tried, from the contract's axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch

from samebits.harness.problem import Axis, Fields, Problem, Recipe, SupportedSizes
from samebits.harness.scenario import THRESHOLD_ROWS, Purpose

if TYPE_CHECKING:
    from samebits.harness.contract import Contract

Item = TypeVar("Item")
_Entry = tuple[Fields, Sequence[Recipe], Sequence[int]]  # sizes, recipes and numbers of rows

_SMALL = (1, 2, 3, 8, 16, 17, 33, 48, 63, 65, 127, 129, 255, 257, 511, 513)
_LARGE = (1023, *(2**power + step for power in range(10, 21) for step in (0, 1)))
_NARROW = 24  # the size of the other axes while one is large
_MOST_VARIANTS_IN_FULL = 4
_MOST_SIZES_IN_FULL = 64  # of those that a user lists
_MOST_GROWTH = 4  # of a point's work, when its sizes move to supported ones
_ROWS_OF_A_POINT = (1, 2, 8, 16, 17, 32, 33, 64, 65, 128, 129, 257, 513, 2049)


@dataclass(frozen=True)
class Planner:
    contract: Contract
    supported: SupportedSizes
    max_rows: int
    device: torch.device

    def problems(self, purpose: Purpose, seed: int) -> list[Problem]:
        """Returns the problems for this purpose, smallest first."""
        variants = self._admitted(self.contract.variants) or self._admitted(self.contract.points)[:1]
        if purpose is Purpose.TIMING:
            fields = self._fields(
                variants[0], self.contract.timed(self.device) if self.contract.timed else self._scaled(4)
            )
            most_rows = self.supported_rows(fields.get("rows", 1025))
            return [Problem(fields, self.contract.recipes[0], [most_rows], seed, self.device, self.supported_rows)]
        if purpose is not Purpose.ANSWERS and len(variants) > _MOST_VARIANTS_IN_FULL:
            variants = [variants[0], variants[-1]]
        planned: dict[str, Problem] = {}
        for number, variant in enumerate(variants):
            plan = self._for_answers if purpose is Purpose.ANSWERS else self._for_behaviour
            usual = self._fields(variant, self._scaled(1))
            for sizes, recipes, rows in plan(variant, (number, len(variants)), self._recipes(purpose)):
                fields = self._fields(variant, sizes)
                for recipe in recipes:
                    is_usual = fields == usual and recipe is self.contract.recipes[0]
                    problem = Problem(fields, recipe, [], seed, self.device, self.supported_rows, is_usual)
                    problem = planned.setdefault(problem.name, problem)
                    capped = [min(count, recipe.max_rows or count) for count in rows]
                    problem.rows = sorted({*problem.rows, *self._rows(fields, capped)})
        return sorted(planned.values(), key=lambda problem: self.work(problem.fields))

    def work(self, fields: Fields) -> int:
        """Returns the cost of one row."""
        return math.prod(fields[name] for name in self.contract.axes)

    def supported_rows(self, rows: int) -> int:
        """Returns the nearest number of rows that the kernel supports."""
        for wanted in range(min(rows, self.max_rows), 0, -1):
            if (nearest := self.supported.nearest("rows", wanted)) <= self.max_rows:
                break
        return nearest

    def _for_answers(self, variant: Fields, turn: tuple[int, int], recipes: list[Recipe]) -> Iterator[_Entry]:
        axes, on_gpu = self.contract.axes, self._on_gpu
        first, everywhere = recipes[:1], [recipe for recipe in recipes if recipe.at_every_size]
        small = {name: _small_sizes(axis, variant) for name, axis in axes.items()}
        yield {name: sizes[0] for name, sizes in small.items()}, recipes, (1, 2, 7, 16, 17)
        for step in range(max(map(len, small.values()), default=0)):
            # Each axis starts elsewhere in its list, so that the shapes are not square.
            shape = {name: sizes[(step + 3 * at) % len(sizes)] for at, (name, sizes) in enumerate(small.items())}
            yield shape, recipes, (1, 2, 7, 16, 17)
        in_full = turn[0] == 0 or turn[1] <= _MOST_VARIANTS_IN_FULL
        thresholds = THRESHOLD_ROWS if in_full else _ROWS_OF_A_POINT
        yield self._ragged(variant), first, thresholds
        yield self._scaled(1), recipes, [rows for rows in thresholds if rows <= 1025 or on_gpu or not axes]
        yield self._scaled(1), first, range(1, 67 if in_full else 2)
        yield self._scaled(4), recipes, [1, 4, 16, 17, 33, 65, 129] + [513, 1025] * on_gpu
        large = [self._narrow(variant) | {name: size} for name, axis in axes.items() for size in _large_sizes(axis)]
        listed = {name: sizes for name, sizes in self.supported.sizes.items() if len(sizes) <= _MOST_SIZES_IN_FULL}
        large += [self._narrow(variant) | {name: size} for name in axes for size in listed.get(name, ())]
        yield self._scaled(1), first, listed.get("rows", [1])
        for shape in large if on_gpu and turn[1] <= _MOST_VARIANTS_IN_FULL else _share(large, turn):
            yield shape, everywhere[:1], [1, 4, 17, 65] + [257] * on_gpu
            yield shape, everywhere[1:], (1, 16)
        for point in _share(self._admitted(self.contract.points), turn):
            yield point, everywhere[:1], point.get("rows", _ROWS_OF_A_POINT if on_gpu else (1, 17))
            yield point, everywhere[1:], point.get("rows", (1, 16, 129) if on_gpu else (4,))

    def _for_behaviour(self, variant: Fields, turn: tuple[int, int], recipes: list[Recipe]) -> Iterator[_Entry]:
        recipes, ragged = recipes[:1], self._ragged(variant)
        shapes, rows = [self._scaled(4)], 513 if self._on_gpu else 129
        for name, axis in list(self.contract.axes.items())[-1:]:
            shapes.append(self._scaled(1) | {name: min(8192, axis.largest)})
            if recipes[0].shows_order:  # the order shows only in sums that are long enough to be split
                ragged = {name: size * 2 - 1 for name, size in ragged.items()} | {name: max(3 * ragged[name], 529)}
                ragged = {name: min(size, self.contract.axes[name].largest) for name, size in ragged.items()}
                shapes = [
                    shape | {name: min(size, axis.largest)} for shape, size in zip(shapes, (4096, 14336), strict=True)
                ]
                rows = 2049 if self._on_gpu else rows
        real = [point for point in self._admitted(self.contract.points) if "rows" not in point][:2] * self._on_gpu
        yield ragged, recipes, [2049 if recipes[0].shows_order else 1025]
        for shape in _share(shapes, turn) + _share(real, turn):
            yield shape, recipes, [rows]

    @property
    def _on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _recipes(self, purpose: Purpose) -> list[Recipe]:
        recipes = self.contract.recipes
        wanted = [recipe for recipe in recipes if recipe.shows_order == (purpose is Purpose.ORDER)]
        return wanted or list(recipes)

    def _admitted(self, listed: Sequence[Fields]) -> list[Fields]:
        here = [fields for fields in listed if self._on_gpu or not fields.get("gpu_only")]
        return [fields for fields in here if self.supported.admits(fields, self.contract.axes)]

    def _scaled(self, factor: int) -> dict[str, int]:
        return {name: min(factor * axis.usual, axis.largest) for name, axis in self.contract.axes.items()}

    def _ragged(self, variant: Fields) -> dict[str, int]:
        def size(axis: Axis) -> int:
            return min(5 * variant[axis.tile] + 17 if axis.tile else axis.usual // 2 + 1, axis.largest)

        return {name: size(axis) for name, axis in self.contract.axes.items()}

    def _narrow(self, variant: Fields) -> dict[str, int]:
        axes = self.contract.axes.items()
        return {name: min(2 * variant[axis.tile] if axis.tile else _NARROW, axis.usual) for name, axis in axes}

    def _fields(self, variant: Fields, sizes: Fields) -> Fields:
        """Returns all the settings, then the supported sizes. A point's own values come before the variant's."""
        axes = self.contract.axes
        given = self._scaled(1) | dict(sizes) | {name: variant[name] for name in axes if name in variant}
        given |= {name: sizes[name] for name in axes if name in sizes and sizes in self.contract.points}
        settings = {key: value for key, value in {**variant, **sizes}.items() if key not in axes}
        supported = {
            name: self.supported.nearest(name, max(given[name], _smallest(axis, settings)))
            for name, axis in axes.items()
        }
        if not isinstance(settings.get("rows", 0), int) and self.work(supported) > _MOST_GROWTH * self.work(given):
            del settings["rows"]  # a point's rows were chosen for far smaller sizes, so they are cut like any others
        return self.contract.fitted(settings | supported, self.supported.nearest)

    def _rows(self, fields: Fields, rows: Sequence[int]) -> set[int]:
        """Returns the supported numbers of rows, cut down to what is affordable. A point's own are not cut."""
        stated = fields.get("rows", self.max_rows)
        most = (
            min(stated, self.contract.most_work[self._on_gpu] // self.work(fields))
            if type(stated) is int
            else self.max_rows
        )
        return {self.supported_rows(max(1, min(count, most))) for count in rows}


def _smallest(axis: Axis, settings: Fields) -> int:
    return settings[axis.smallest] if isinstance(axis.smallest, str) else axis.smallest


def _small_sizes(axis: Axis, variant: Fields) -> list[int]:
    smallest, tile = _smallest(axis, variant), variant[axis.tile] if axis.tile else 1
    sizes = {smallest, smallest + 1, *_SMALL, tile - 1, tile, tile + 1, 2 * tile, 3 * tile - 1, 4 * tile}
    return sorted(size for size in sizes if smallest <= size <= axis.largest) or [smallest]


def _large_sizes(axis: Axis) -> list[int]:
    sizes = {*_LARGE, axis.largest} if axis.large is None else axis.large
    return sorted(size for size in sizes if _SMALL[-1] < size <= axis.largest)


def _share(items: Sequence[Item], turn: tuple[int, int]) -> list[Item]:
    """Returns one variant's share of the costly items. Each variant gets at least one."""
    number, variants = turn
    return list(items[number % len(items) :: variants]) if items else []
