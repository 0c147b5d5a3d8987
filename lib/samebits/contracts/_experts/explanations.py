"""Says what went wrong with a token, in terms of its slots and experts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

import torch
import torch.nn.functional as F

from samebits.core.bits.difference import Difference
from samebits.harness.problem import Problem

Tensor = torch.Tensor
_ENOUGH_TO_TELL = 8  # columns; with fewer, some story always fits
_OTHER_ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gate and up were swapped": lambda gate, up: F.silu(up) * gate,
    "its activation is GELU or ReLU, and not SiLU": lambda gate, up: F.gelu(gate) * up,
    "the gate went through a sigmoid, and not SiLU": lambda gate, up: gate.sigmoid() * up,
}


@dataclass(frozen=True)
class Explanation:
    """`steps(x, ids)` gives the gate, up and down's weight behind each output [T, K] of one expert for each token."""

    problem: Problem
    x: Tensor
    ids: Tensor
    shares: Tensor
    steps: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    remark: Callable[[int, int], str | None]  # on a token and a column

    def __call__(self, difference: Difference, actual: Tensor) -> str:
        token, column = difference.samples[0].index
        counts = self.ids.flatten().bincount(minlength=self.problem.E)
        slots = [
            f"slot {slot}: expert {expert}, weight {float(self.shares[token, slot]):.6g}, as token"
            f" {int((self.ids[: token + 1] == expert).sum())} of its {int(counts[expert])}"
            for slot, expert in enumerate(self.ids[token].tolist())
        ]
        given = actual[token].cpu().double()
        stories = self._stories(token) if len(given) >= _ENOUGH_TO_TELL else ()
        story = next((story for story, row in stories if _is_near(given, row)), None)
        lines = [f"token {token} is wrong" + f": {story}" * bool(story), *(f"  {line}" for line in slots)]
        return "\n".join(filter(None, [*lines, self.remark(token, column)]))

    def _stories(self, token: int) -> Iterator[tuple[str | None, Tensor]]:
        """Yields what may have happened, and the row that it would give."""
        ids, shares = self.ids[token].tolist(), self.shares[token].double()
        gate, up, down = self.steps(self.x[token].expand(self.problem.E, -1), torch.arange(self.problem.E))
        of_expert = (F.silu(gate) * up * down).double()
        own = of_expert[ids]
        yield None, (right := shares @ own)  # an error of rounding has no story
        yield "it got zeros, as if no expert had seen it", right * 0
        yield "its routing weights were ignored", own.sum(dim=0)
        yield "its routing weights were normalized again", right / shares.sum()
        yield "its routing weights were applied twice", shares.square() @ own
        for story, activate in _OTHER_ACTIVATIONS.items():
            yield story, shares @ (activate(gate, up) * down).double()[ids]
        for slot, expert in enumerate(ids):
            without = right - shares[slot] * own[slot]
            yield f"slot {slot} (expert {expert}) was lost", without
            yield f"slot {slot} (expert {expert}) was counted twice", right + shares[slot] * own[slot]
            yield f"slot {slot} (expert {expert}) overwrote the others", shares[slot] * own[slot]
        for one, other in combinations(range(len(ids)), 2):
            moved = (shares[one] - shares[other]) * (own[other] - own[one])
            yield f"the weights of slots {one} and {other} were swapped", right + moved
        for slot, expert in enumerate(ids):
            for other, row in enumerate(right + shares[slot] * (of_expert - own[slot])):
                yield f"slot {slot} went to expert {other} in place of expert {expert}", row
        near = torch.arange(max(0, token - 256), min(len(self.x), token + 257))
        rows = torch.zeros(len(near), self.problem.K, dtype=torch.float64)
        for slot in range(len(ids)):
            gate, up, down = self.steps(self.x[near], self.ids[near, slot])
            rows += F.silu(gate) * up * down * self.shares[near, slot, None]
        for other, row in zip(near.tolist(), rows, strict=True):
            yield f"it got the result of token {other}", row


def _is_near(given: Tensor, row: Tensor) -> bool:
    return torch.allclose(given, row, rtol=2**-6, atol=float(row.abs().max()) * 2**-12 + 2**-30)
