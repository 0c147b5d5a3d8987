"""The parts of a contract's definition, and a problem: one choice of its sizes and settings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from samebits.core.bits.elements import dtype_name
from samebits.core.bits.seeded import Seeded
from samebits.core.errors import InputError
from samebits.harness.scenario import Case

if TYPE_CHECKING:
    from samebits.harness.contract import Contract

Fields = Mapping[str, Any]
Value = TypeVar("Value")

# Keys of a variant or a point that speak to the planner, and are no part of the problem.
PLANNER_KEYS = ("rows", "may_refuse", "gpu_only")
_SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Axis:
    """A size that the planner varies: tiny, ragged, on both sides of the powers of two, and up to `largest`.

    `usual` is a small, well-aligned size. `tile` names a setting, such as a group's size, whose multiples are edges
    too. `large`, if given, are the only sizes above 513 to try.
    """

    usual: int
    largest: int
    _: KW_ONLY
    smallest: int | str = 1  # or the name of the setting that gives it
    tile: str | None = None
    large: Sequence[int] | None = None


@dataclass(frozen=True)
class Recipe:
    """One kind of inputs. `draw(problem, rows, bits)` returns a Case, and takes all its randomness from `bits`.

    A recipe that `shows_order` gives no exact answer, and serves the checks that compare a kernel with itself.
    Unless it is used `at_every_size`, a recipe is left out of the large problems. `max_rows` caps its rows.
    """

    name: str
    draw: Callable[[Problem, int, Seeded], Case]
    _: KW_ONLY
    shows_order: bool = False
    at_every_size: bool = True
    max_rows: int | None = None


@dataclass
class Problem:
    """Each axis and each setting is an attribute, such as `problem.K` and `problem.dtype`."""

    fields: Fields
    recipe: Recipe
    rows: list[int]  # the numbers of rows that are planned for it, rising
    seed: int
    device: torch.device
    nearest_rows: Callable[[int], int]  # the nearest number of rows that the kernel supports, for special cases
    is_usual: bool = False  # every axis has its usual size, and the recipe is the first
    instance: int = 0  # 1 while the weights of a second instance are drawn, which must differ from the first's
    weights: tuple[Any, ...] = ()
    _derived: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False, repr=False)

    def __getattr__(self, name: str) -> Any:
        if name == "fields" or name not in self.fields:
            raise AttributeError(f"the problem has no axis or setting named {name!r}")
        return self.fields[name]

    @property
    def name(self) -> str:
        parts = [_label(key, value) for key, value in self.fields.items() if key not in PLANNER_KEYS]
        return "-".join(filter(None, [*parts, self.recipe.name]))

    def bits(self, *labels: object) -> Seeded:
        """Returns a stream of random bits that depends on the run's seed, the problem and the labels alone."""
        return Seeded(self.seed, self.name, *labels)

    def derived(self, compute: Callable[[Problem], Value]) -> Value:
        """Returns `compute(problem)`, which is worked out only once. It suits such things as the dense weight."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]


def _label(key: str, value: object) -> str:
    if isinstance(value, torch.dtype):
        return _SHORT_NAMES.get(value, dtype_name(value))
    if isinstance(value, bool):
        return key * value
    if isinstance(value, int | float):
        return f"{key}{value}" if isinstance(value, int) else f"{key}{value:.6g}"
    return value if isinstance(value, str) else ""


@dataclass(frozen=True)
class SupportedSizes:
    """What a user said that a kernel supports. Names are those of the contract's axes and settings, and `rows`."""

    dtypes: Collection[torch.dtype] | None
    multiple_of: Mapping[str, int]
    sizes: Mapping[str, Sequence[int]]  # rising

    @classmethod
    def stated(cls, contract: Contract, dtypes: Any, multiple_of: Any, sizes: Any) -> SupportedSizes:
        """Checks the user's options against the contract."""
        every = (*contract.variants, *contract.points)
        settings = [key for fields in every for key, value in fields.items() if type(value) is int]
        names = list(dict.fromkeys(["rows", *contract.axes, *settings]))
        for option, stated in (("multiple_of", multiple_of), ("sizes", sizes)):
            if stated is not None and (not isinstance(stated, Mapping) or not stated.keys() <= set(names)):
                raise InputError(f"{option} must be a dict whose keys are among {', '.join(names)}, not {stated!r}")
        supported = cls(
            [dtypes] if isinstance(dtypes, torch.dtype) else dtypes,
            {name: positive_ints("multiple_of", [unit])[0] for name, unit in (multiple_of or {}).items()},
            {name: sorted(positive_ints("sizes", listed)) for name, listed in (sizes or {}).items()},
        )
        if not any(supported.admits(fields, contract.axes) for fields in every):
            raise InputError(f"{contract.name} has no problem with the dtypes and sizes that were stated")
        return supported

    def nearest(self, name: str, size: int) -> int:
        """Returns the smallest supported size that is at least `size`, or else the largest."""
        unit = self.multiple_of.get(name, 1)
        listed = [one for one in self.sizes.get(name, ()) if one % unit == 0] or self.sizes.get(name)
        return next((one for one in listed if one >= size), listed[-1]) if listed else -(-size // unit) * unit

    def admits(self, fields: Fields, axes: Collection[str]) -> bool:
        """Returns whether the settings are supported. The sizes of axes are not refused, but moved to the nearest."""
        settings = {key: value for key, value in fields.items() if type(value) is int and key not in (*axes, "rows")}
        has_dtype = self.dtypes is None or fields.get("dtype", next(iter(self.dtypes), None)) in self.dtypes
        return has_dtype and all(self.nearest(key, value) == value for key, value in settings.items())


def positive_ints(name: str, values: Any) -> tuple[int, ...]:
    found = tuple(values) if isinstance(values, Collection) else (values,)
    if not found or not all(type(value) is int and value > 0 for value in found):
        raise InputError(f"{name} must be positive ints, not {values!r}")
    return found
