"""The contract of a lookup in a sharded FP8 table."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from samebits.contracts._subjects import Claims, KnownFailures, one_of, subject_of
from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import Difference
from samebits.core.bits.seeded import Seeded
from samebits.harness.scenario import THRESHOLD_ROWS, Case, Contract, Function, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import Snapshot, first_difference, one_nan
from samebits.inference.table.samples import PREFIX, SampleTable

OpenTable = Callable[[Path, str, torch.device], Function]

_HEADS = 16
_NEIGHBOURS = (f"{PREFIX}_2", f"draft.{PREFIX}", PREFIX.replace("layers.1", "layers.11"))
# One, ordinary ones, both kinds of tie in bfloat16, and ones whose results are huge or subnormal.
_SCALES = (1.0, 37.3, 300.7, 2.9e-7, 1 + 2**-8, 1 + 3 * 2**-8, 1.3e30, 1.3 * 2**-120)
_RESIDENT_BYTES = 1 << 30
_SCALE_IN = {"output": "the scale rounded to bfloat16 first", "float32": "the scale kept in float32"}


def fp8_lookup(
    open_table: OpenTable, scale_in: str = "output", *, claims: Claims = (), known_failures: KnownFailures = None
) -> Subject:
    """`open_table(folder, prefix, device)` returns `lookup`, and `lookup(ids)` gives the scaled bfloat16 rows.

    `ids` is int64 of any shape, all in range. With `scale_in="float32"`, the scale is not rounded before it is applied.
    """
    one_of("scale_in", scale_in, *_SCALE_IN)

    def domain(purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
        def scenario(*geometry: int, scale: float = 0.0123, sparse: bool = False, max_rows: int = 17) -> _Lookup:
            rows, width, shards, files = geometry
            return _Lookup(open_table, scale_in, SampleTable(rows, width, shards, files, scale, seed, sparse), max_rows)

        if purpose is not Purpose.ANSWERS:
            yield scenario(1003, 160, 11, 3, max_rows=513)
            yield replace(scenario(73, 33, 11, 4), ids_per_row=(3, 2))
            return
        yield scenario(16, 16, 1, 1)
        for scale in (*_SCALES, 0.001 + int(Seeded(seed).integers(0, 999, ())) / 1e4):
            yield scenario(24, 16, 2, 2, scale=scale)
        yield scenario(73, 33, 11, 4)
        yield scenario(1003, 160, 11, 3, max_rows=THRESHOLD_ROWS[-1])
        yield scenario(1400, 16, 128, 5)
        yield scenario(515, 1025, 3, 1)
        yield scenario(70_001, 16, 2, 1, max_rows=2049)
        yield (past_2_gib := scenario((1 << 25) + 1000, 64, 1, 1, sparse=True))
        if past_2_gib.stayed_on_disk is not False:  # a table held in memory might not fit at these sizes
            yield scenario((1 << 32) // 160 + 1000, 160, 1, 1, sparse=True)
            yield scenario((1 << 32) // 160 + 1000, 160, 12, 12, sparse=True)

    return subject_of(Contract("fp8_lookup", open_table, domain), claims, known_failures)


def _e4m3_value(code: int) -> float:
    exponent, fraction = code >> 3 & 15, code & 7
    size = math.ldexp(fraction, -9) if exponent == 0 else math.ldexp(8 + fraction, exponent - 10)
    return math.nan if code & 0x7F == 0x7F else -size if code & 0x80 else size


def scaled_codes(scale: float, scale_in: str) -> torch.Tensor:
    """The bfloat16 result for each of the 256 codes, from the format's definition."""
    factor = torch.tensor(scale, dtype=torch.float32)
    values = torch.tensor([_e4m3_value(code) for code in range(256)], dtype=torch.float32)
    return (values * (factor.bfloat16().float() if scale_in == "output" else factor)).bfloat16()


def _private_bytes(device: torch.device) -> int:
    anonymous = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return sum(map(int, anonymous)) * 1024 + (torch.cuda.memory_allocated() if device.type == "cuda" else 0)


@dataclass
class _Lookup(Scenario):
    open_table: OpenTable
    scale_in: str
    table: SampleTable
    max_rows: int
    ids_per_row: tuple[int, ...] = (_HEADS,)
    stayed_on_disk: bool | None = None  # known once it has been built

    one_right_answer = True

    def __post_init__(self) -> None:
        self.name = f"table{self.table.rows}x{self.table.width}-shards{self.table.shards}-scale{self.table.scale:.4g}"

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        folder = tempfile.TemporaryDirectory(prefix="samebits-")
        self.table.write(Path(folder.name), PREFIX, _NEIGHBOURS)
        return folder

    def build(self, device: torch.device, place: Callable[[torch.Tensor], torch.Tensor]) -> Function:
        folder, before = self._folder, _private_bytes(device)
        lookup = self.open_table(Path(folder.name), PREFIX, device)
        self.stayed_on_disk = _private_bytes(device) - before < _RESIDENT_BYTES
        return lambda ids, kept_alive=folder: lookup(ids)

    def _case(self, ids: torch.Tensor, may_refuse: bool = False) -> Case:
        return Case((ids,), self._answer(ids, self.scale_in), may_refuse)

    def _answer(self, ids: torch.Tensor, scale_in: str) -> torch.Tensor:
        distinct, places = ids.unique(return_inverse=True)
        return scaled_codes(self.table.scale, scale_in)[self.table.stored_bytes(distinct).int()][places]

    def _ids(self, shape: tuple[int, ...], label: str = "") -> torch.Tensor:
        """A quarter are edge rows, so there are repeats in all but the smallest batches."""
        bits, edges = Seeded(self.table.seed, self.name, shape, label), self.table.edge_rows
        at_an_edge = edges[bits.integers(0, len(edges) - 1, shape)]
        anywhere = at_an_edge if self.table.sparse else bits.integers(0, self.table.rows - 1, shape)
        return torch.where(bits.integers(0, 3, shape) == 0, at_an_edge, anywhere)

    def draw(self, rows: int, label: str = "") -> Case:
        return self._case(self._ids((rows, *self.ids_per_row), label))

    def cases(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        table, last = self.table, self.table.rows - 1
        for name, ids in {
            "first-row": [0],
            "last-row": [last],
            "repeated": [last, 0, last, last, 1, 0],
            "nearly-a-range": [0, 2, 1, 3],
            "range-with-a-repeat": [0, 1, 1, 3],
            "edges": table.edge_rows.tolist(),
            "edges-falling": table.edge_rows.tolist()[::-1],
        }.items():
            yield name, partial(self._case, torch.tensor(ids))
        if not table.sparse:
            yield "every-row", partial(self._case, torch.arange(table.rows))
        for shape in ((1, 1), (2, 3, 5), (2, 1, 3, 2), (), (0,), (0, _HEADS)):
            yield (
                f"shape={'x'.join(map(str, shape)) or 'scalar'}",
                partial(self._case, self._ids(shape), not shape or 0 in shape),
            )
        for rows in self.within(THRESHOLD_ROWS):
            for label in ("", "-again")[: 1 + (rows < 600)]:
                yield f"rows={rows}{label}", partial(self.draw, rows, label)

    def siblings(self) -> list[Scenario]:
        return [
            replace(self, table=replace(self.table, **change))
            for change in ({"seed": self.table.seed + 1}, {"scale": 0.0457})
        ]

    def name_of_input(self, number: int) -> str:
        return "ids"

    def settle(self, output: torch.Tensor) -> torch.Tensor:
        return one_nan(output)

    def hint(self, case: Case, actual: Snapshot) -> str:
        (other,) = set(_SCALE_IN) - {self.scale_in}
        if not first_difference(actual, {"output": self._answer(case.inputs[0], other)}, one_nan):
            return f'the other convention fits, with {_SCALE_IN[other]}: if that is meant, state scale_in="{other}"'
        difference = find_difference(one_nan(next(iter(actual.values()))), one_nan(case.expected))
        if not isinstance(difference, Difference):
            return ""
        row = int(case.inputs[0][difference.samples[0].index[:-1]])
        shard, inside = divmod(row, self.table.rows_per_shard)
        return f"the first wrong row is that of id {row}, which is row {inside} of shard {shard}"
