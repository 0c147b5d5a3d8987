"""The contract of a lookup in a sharded FP8 table."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits.contracts._options import one_of
from samebits.core.bits.compare import find_difference
from samebits.core.bits.difference import Difference
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Exact
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Case, Function, NamedCases
from samebits.harness.subject import Subject
from samebits.harness.values import LeftOut, one_nan
from samebits.inference.table.samples import PREFIX, SampleTable

OpenTable = Callable[[Path, str, torch.device], Function]

_HEADS = 16
_NEIGHBOURS = (f"{PREFIX}_2", f"draft.{PREFIX}", PREFIX.replace("layers.1", "layers.11"))
# One, ordinary ones, both kinds of tie in bfloat16, and ones whose results are huge or subnormal. Zero draws one.
_SCALES = (1.0, 37.3, 300.7, 2.9e-7, 1 + 2**-8, 1 + 3 * 2**-8, 1.3e30, 1.3 * 2**-120, 0.0)
_SPARSE_BYTES, _RESIDENT_BYTES = 1 << 31, 1 << 30
_SCALE_IN = {"output": "the scale rounded to bfloat16 first", "float32": "the scale kept in float32"}
_POINTS: list[dict[str, Any]] = [
    {"table": 16, "shards": 1, "width": 16, "rows": (1, 17)},
    *({"table": 24, "shards": 2, "width": 16, "scale": scale, "rows": (1, 2, 17)} for scale in _SCALES),
    {"table": 1400, "shards": 128, "width": 16, "rows": (1, 17)},
    {"table": 515, "shards": 3, "width": 1025, "rows": (1, 17)},
    {"table": 70_001, "shards": 2, "width": 16, "rows": (1, 17, 129, 2049)},
    {"table": (1 << 25) + 1000, "shards": 1, "width": 64, "rows": (1, 17)},
    *({"table": (1 << 32) // 160 + 1000, "shards": shards, "width": 160, "rows": (1, 17)} for shards in (1, 12)),
]


def fp8_lookup(open_table: OpenTable, scale_in: str = "output", **options: Any) -> Subject:
    """`open_table(folder, prefix, device)` returns `lookup`, and `lookup(ids)` gives the scaled bfloat16 rows.

    `ids` is int64 of any shape, all in range. With `scale_in="float32"`, the scale is not rounded before it is applied.
    """
    one_of("scale_in", scale_in, *_SCALE_IN)
    kept_in_memory = False

    def build(open_table: OpenTable, problem: Problem, seed: int, scale: float) -> Function:
        nonlocal kept_in_memory
        size = problem.table * problem.width
        if kept_in_memory and size >= 2 * _SPARSE_BYTES:
            raise LeftOut("tables of 4 GiB, since it held one of 2 GiB in memory")
        folder, before = problem.derived(_written), _private_bytes(problem.device)
        lookup = open_table(Path(folder.name), PREFIX, problem.device)
        kept_in_memory |= size >= _SPARSE_BYTES and _private_bytes(problem.device) - before >= _RESIDENT_BYTES
        return lambda ids, kept_alive=folder: lookup(ids)

    def draw(problem: Problem, rows: int, bits: Seeded) -> Case:
        shape = (rows, 3, 2) if problem.width % 2 else (rows, _HEADS)
        return _case(scale_in, problem, _ids(problem, shape, bits))

    contract = Contract(
        "fp8_lookup",
        ["ids"],
        [Recipe("", draw)],
        axes={"table": Axis(1003, 1003), "width": Axis(160, 160)},
        variants=[
            {"table": 1003, "shards": 11, "width": 160, "scale": 0.0123},
            {"table": 73, "shards": 11, "width": 33, "scale": 0.0123, "rows": 17},
        ],
        points=_POINTS,
        weights=_seed_and_scale,
        build=build,
        special_cases=partial(_chosen_ids, scale_in),
        most_work=(1 << 40, 1 << 40),
        one_right_answer=True,
    )
    return contract(open_table, **options)


def _e4m3_value(code: int) -> float:
    exponent, fraction = code >> 3 & 15, code & 7
    size = math.ldexp(fraction, -9) if exponent == 0 else math.ldexp(8 + fraction, exponent - 10)
    return math.nan if code & 0x7F == 0x7F else -size if code & 0x80 else size


def scaled_codes(scale: float, scale_in: str) -> torch.Tensor:
    """Returns the bfloat16 result for each of the 256 codes, from the format's definition."""
    factor = torch.tensor(scale, dtype=torch.float32)
    values = torch.tensor([_e4m3_value(code) for code in range(256)], dtype=torch.float32)
    return (values * (factor.bfloat16().float() if scale_in == "output" else factor)).bfloat16()


def _private_bytes(device: torch.device) -> int:
    anonymous = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return sum(map(int, anonymous)) * 1024 + (torch.cuda.memory_allocated() if device.type == "cuda" else 0)


def _seed_and_scale(problem: Problem, bits: Seeded) -> tuple[int, float]:
    scale = 0.0457 if problem.instance else problem.scale or 0.001 + int(bits.integers(0, 999, ())) / 1e4
    return problem.seed + problem.instance, scale


def _table(problem: Problem) -> SampleTable:
    (seed, scale), sparse = problem.weights, problem.table * problem.width >= _SPARSE_BYTES
    files = problem.shards if sparse else min(problem.shards, 3)
    return SampleTable(problem.table, problem.width, problem.shards, files, scale, seed, sparse)


def _written(problem: Problem) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="samebits-")
    problem.derived(_table).write(Path(folder.name), PREFIX, _NEIGHBOURS)
    return folder


def _ids(problem: Problem, shape: tuple[int, ...], bits: Seeded) -> torch.Tensor:
    """Returns ids of which a quarter are edge rows, so there are repeats in all but the smallest batches."""
    table = problem.derived(_table)
    at_an_edge = table.edge_rows[bits.integers(0, len(table.edge_rows) - 1, shape)]
    anywhere = at_an_edge if table.sparse else bits.integers(0, table.rows - 1, shape)
    return torch.where(bits.integers(0, 3, shape) == 0, at_an_edge, anywhere)


def _case(scale_in: str, problem: Problem, ids: torch.Tensor, may_refuse: bool = False) -> Case:
    table, (distinct, places) = problem.derived(_table), ids.unique(return_inverse=True)

    def rows(convention: str) -> torch.Tensor:
        return scaled_codes(table.scale, convention)[table.stored_bytes(distinct).int()][places]

    def explain(difference: Difference, actual: torch.Tensor) -> str:
        (other,) = set(_SCALE_IN) - {scale_in}
        if not find_difference(one_nan(actual), one_nan(rows(other))):
            return f'the other convention fits, with {_SCALE_IN[other]}: if that is meant, state scale_in="{other}"'
        row = int(ids[difference.samples[0].index[:-1]])
        shard, inside = divmod(row, table.rows_per_shard)
        return f"the first wrong row is that of id {row}, which is row {inside} of shard {shard}"

    return Case((ids,), Exact(rows(scale_in), explain=explain, any_nan_payload=True), may_refuse)


def _chosen_ids(scale_in: str, problem: Problem) -> NamedCases:
    table, case = problem.derived(_table), partial(_case, scale_in, problem)
    last = table.rows - 1
    for name, ids in {
        "first-row": [0],
        "last-row": [last],
        "repeated": [last, 0, last, last, 1, 0],
        "nearly-a-range": [0, 2, 1, 3],
        "range-with-a-repeat": [0, 1, 1, 3],
        "edges": table.edge_rows.tolist(),
        "edges-falling": table.edge_rows.tolist()[::-1],
    }.items():
        yield name, partial(case, torch.tensor(ids))
    if not table.sparse:
        yield "every-row", partial(case, torch.arange(table.rows))
    for shape in ((1, 1), (2, 3, 5), (2, 1, 3, 2), (), (0,), (0, _HEADS)):
        name = f"shape={'x'.join(map(str, shape)) or 'scalar'}"
        yield name, partial(case, _ids(problem, shape, problem.bits(name)), not shape or 0 in shape)
    # A second call of the same size shows rows that were left over from the first.
    for rows in (rows for rows in problem.rows if rows < 600):
        yield f"rows={rows}-once-more", partial(problem.recipe.draw, problem, rows, problem.bits(rows, "once"))
        yield f"rows={rows}-again", partial(problem.recipe.draw, problem, rows, problem.bits(rows, "again"))
