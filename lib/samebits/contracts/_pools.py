"""What caches and recurrent states share: a pool in which slots are chosen, and one too large for 32-bit offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from samebits.core.bits.seeded import Seeded
from samebits.harness.problem import Problem
from samebits.harness.scenario import Function, Inputs
from samebits.harness.values import LeftOut

PADDING = -1
HUGE_POOL = {"pool": "past-2^31-elements", "gpu_only": True}  # the settings of such a point
_ELEMENTS_BEFORE = 1 << 31


def shuffled_slots(count: int, bits: Seeded) -> torch.Tensor:
    """Returns the slots of a pool in the order in which to hand them out.

    The first and the last slot are where padding goes astray, so each is either handed out early or kept until the end.
    """
    ranks = bits.integers(0, 1 << 40, (count,))
    ranks[[0, -1]] = bits.signs((2,)) << 41
    return ranks.argsort(stable=True)


def in_its_pool(function: Function, problem: Problem, pools: Sequence[int], slots: int, per_entry: int = 1) -> Function:
    """Returns the function, with its pools moved to the end of huge ones if the problem asks for that.

    `pools` and `slots` are positions of arguments. The first axis of a pool has `per_entry` slots in each entry.
    """

    def call(*inputs: Any) -> Any:
        torch.cuda.empty_cache()
        try:
            return call_in_huge_pools(inputs)
        finally:
            torch.cuda.empty_cache()  # others may share the GPU

    def call_in_huge_pools(inputs: Inputs) -> Any:
        moved, first = list(inputs), inputs[pools[0]]
        skipped = -(-_ELEMENTS_BEFORE // first[0].numel())
        # As much room again lies before the pools, so that an offset which wraps around hits nothing else.
        entries = skipped + len(pools) * (skipped + len(first))
        if first.is_cuda and torch.cuda.mem_get_info()[0] < 1.25 * entries * first[0].nbytes:
            raise LeftOut("too little free GPU memory for a pool of 2^31 elements")
        memory = first.new_empty(entries, *first.shape[1:])
        for position, huge in zip(pools, memory[skipped:].chunk(len(pools)), strict=True):
            huge[skipped:] = inputs[position]
            moved[position] = huge
        moved[slots] = inputs[slots].where(inputs[slots] == PADDING, inputs[slots] + skipped * per_entry)
        returned = function(*moved)
        for position in pools:
            inputs[position].copy_(moved[position][skipped:])
        return returned

    return call if "pool" in problem.fields else function
