"""The contract of the gated delta rule, the recurrence of linear attention layers such as Qwen3-Next's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F

from samebits.contracts._delta_data import Kind, Requests, fading, in_any_order, random, table
from samebits.contracts._options import weight_dtypes
from samebits.contracts._pools import HUGE_POOL, PADDING, in_its_pool, shuffled_slots
from samebits.core.bits.seeded import Seeded
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe, positive_ints
from samebits.harness.scenario import Argument, Case, Chunks, Function, Inputs, NamedCases
from samebits.harness.subject import Subject

_V, _STATES, _SLOTS = 2, 5, 6  # positions among the arguments
_SHORT_LENGTHS = (2, 1, 4, 1, 1, 3, 1, 1, 1, 1, 1, 1)
_LONGEST = (4097, 16385)  # on a CPU and on a GPU
_ELEMENTS_OF_A_LARGE_POOL = 1 << 21
_POINTS = [
    {"H": 2, "Dv": 128, "Dk": 128, "rows": (1, 9)},
    {"H": 3, "Dv": 192, "Dk": 96, "rows": (1, 5)},
    {"H": 1, "Dv": 256, "Dk": 256, "rows": (1, 5)},
    {"H": 32, "Dv": 128, "Dk": 128, "rows": (2,)},
    {"H": 1, "Dv": 8, "Dk": 8, "rows": (513, 1025)},
    {"H": 2, "Dv": 64, "Dk": 64, "rows": (9,), **HUGE_POOL},
]


def delta_rule(
    step: Function, dtypes: Sequence[torch.dtype] = (torch.bfloat16,), max_length: int = _LONGEST[1], **options: Any
) -> Subject:
    """`step(q, k, v, log_decay, beta, states, slots, starts)` gives `[T, H, Dv]`, and updates `states[slots]` in place.

    For each token: S *= exp(log_decay), then S += outer(k, beta * (v - k @ S)), and the output is q @ S. Slot -1 is
    padding. `max_length` is the longest request that it supports. The other options are those of every contract.
    """
    (most,) = positive_ints("max_length", [max_length])
    contract = Contract(
        "delta_rule",
        [
            "q",
            Argument("k", constrained=True),  # with longer keys the recurrence diverges
            "v",
            Argument("log_decay", constrained=True),
            Argument("beta", constrained=True),
            Argument("states", written=True, shared=True, constrained=True),
            "slots",
            "starts",
        ],
        [
            Recipe("table", partial(_mixed, table, most)),
            Recipe("random", partial(_mixed, random, most), at_every_size=False),
            Recipe("any-order", partial(_mixed, in_any_order, most), shows_order=True),
        ],
        axes={"H": Axis(2, 17), "Dv": Axis(16, 256), "Dk": Axis(16, 256)},
        variants=[{"dtype": dtype, "rows": 257} for dtype in weight_dtypes(dtypes)],
        points=_POINTS,
        build=lambda step, problem: in_its_pool(_with_padding_zeroed(step, subject), problem, [_STATES], _SLOTS),
        special_cases=partial(_special_cases, most),
        most_work=(1 << 18, 1 << 21),
        timed=lambda device: {"H": 16, "Dv": 128, "Dk": 128, "rows": 65},
        padding_index=PADDING,
        chunks=Chunks(lambda *inputs: inputs[-1], _cut),
    )
    subject: Subject = contract(step, **options)
    return subject


def _with_padding_zeroed(step: Function, subject: Subject) -> Function:
    """Returns the kernel with zeros in the outputs that belong to no live request, which it may leave unwritten."""

    def call(*inputs: torch.Tensor) -> Any:
        outputs, (v, slots, starts) = step(*inputs), (inputs[_V], *inputs[_SLOTS:])
        outputs = v if outputs is None and _V in subject.mutates else outputs
        if isinstance(outputs, torch.Tensor) and (outputs.shape, outputs.device) == (v.shape, v.device):
            request = torch.bucketize(torch.arange(len(v), device=v.device), starts[1:].contiguous(), right=True)
            # In place, so that the checks still see a buffer that the kernel reuses.
            with torch.inference_mode():
                outputs.masked_fill_((F.pad(slots, (0, 1), value=PADDING) == PADDING)[request, None, None], 0)
        return outputs

    return call


def _cut(
    inputs: Inputs, requests: torch.Tensor, tokens: torch.Tensor, first: torch.Tensor, stop: torch.Tensor
) -> Inputs:
    *per_token, states, slots, _ = inputs
    starts = F.pad((stop - first).cumsum(0), (1, 0)).int()
    return *(tensor[tokens] for tensor in per_token), states, slots[requests], starts


def _mixed(kind: Kind, most: int, problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns mostly decodes and short drafts, in any order. From 5 requests on, some of those are padding."""
    lengths = [_SHORT_LENGTHS[number % len(_SHORT_LENGTHS)] for number in range(rows)]
    if rows in (8, 33, 129):  # the sizes at which the checks of behaviour also meet a request of several chunks
        lengths[2] = 67
    order = bits.permutation(rows)
    return _case(kind, most, problem, torch.tensor(lengths)[order], order % 7 == 4, bits)


def _case(
    kind: Kind,
    most: int,
    problem: Problem,
    lengths: torch.Tensor,
    is_padding: torch.Tensor,
    bits: Seeded,
    pool: int = 0,
) -> Case:
    rows = len(lengths)
    pool = max(pool, rows + 2)
    slots = shuffled_slots(pool, bits)[:rows][bits.permutation(rows)].masked_fill(is_padding, PADDING)
    case = kind(Requests(problem, bits, lengths.clamp(max=most), slots, pool))
    return replace(case, may_refuse=bool((lengths == 0).any()))


def _special_cases(most: int, problem: Problem) -> NamedCases:
    """Yields batches by their lengths, in which a negative one is that of a padded request."""
    if problem.recipe.name != "table":
        return
    state = problem.H * problem.Dk * problem.Dv

    def case(kind: Kind, lengths: Sequence[int], pool: int = 0) -> tuple[str, Any]:
        signed = torch.tensor(lengths)[torch.arange(problem.nearest_rows(len(lengths))) % len(lengths)]
        name = f"{kind.__name__}-lengths={'+'.join(map(str, lengths)).replace('-', 'pad')}" + "-large-pool" * bool(pool)
        return name, partial(_case, kind, most, problem, signed.abs(), signed < 0, problem.bits(name), pool)

    for kind in (table, fading, random):
        yield case(kind, [70] if state > 1 << 16 else [1, 70, 17])
    if not problem.is_usual:
        return
    batches = [[1], [-1], [1] * 9, [1, 1, -1, 1, -1, -1], [-2, 2, 2], [4] * 4, [3, 5, 4], [64, 64], [-70, 33, -1, 65]]
    batches += [[0, 2, 1], [3, 0, 0, 66, 0], [0], [5, 6, 7, 8, 9, 12, 24, 48, 96, 192]]
    edges = [edge for edge in (16, 32, 64, 128, 256) if edge <= most + 1]
    batches += [lengths for edge in edges for lengths in ([edge - 1, edge, edge + 1], [edge], [edge + 1])]
    longest = min(most, _LONGEST[problem.device.type == "cuda"])
    batches += [[513, 1, 1025]] * (longest > 257)
    for lengths, kind in product(batches, (table, fading, random)):
        yield case(kind, lengths)
    yield from (case(kind, [longest]) for kind in (table, fading) if longest > 1)
    yield case(table, [1, 2, 1, 1, -1, 1, 1, 3], _ELEMENTS_OF_A_LARGE_POOL // state)
