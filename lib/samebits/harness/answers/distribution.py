"""The answer of a random kernel: over many calls, its outcomes must follow a distribution."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import torch

from samebits.harness.answers.base import Answer, Objections, specified
from samebits.harness.scenario import Case, Inputs
from samebits.harness.values import Snapshot

if TYPE_CHECKING:
    from samebits.harness.rig import Rig

MISS, FALSE_ALARM = 1e-3, 1e-8  # the chances of one case; a run has fewer than 100 such cases

# Gives one call's inputs, and a function from its outputs to each row's outcome, or to a complaint.
Sample = Callable[[int], tuple[Inputs, Callable[..., torch.Tensor | str]]]


@dataclass(frozen=True)
class Distribution(Answer):
    """Outcome number i has the chance `probabilities[i]`, and the rows of a batch are independent.

    `sample(call)` gives the inputs of that call, and a function that turns its outputs into an int64 outcome for each
    row, or into a complaint. The subject is called until a total variation of `bias` would be found.
    `explain(excess)` may add a line to a failure, from each outcome's share less its chance.
    """

    probabilities: torch.Tensor
    sample: Sample
    _: KW_ONLY
    bias: float = 0.01
    explain: Callable[[torch.Tensor], str] | None = None

    complaint = "what it emits does not follow the right distribution"

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        cells, calls = len(self.probabilities), 0
        seen = torch.zeros(cells, dtype=torch.float64)
        while (count := int(seen.sum())) < samples_needed(cells, self.bias):
            inputs, outcomes_of = self.sample(calls)
            outcomes = outcomes_of(*(tensor.cpu() for tensor in specified(rig.run(inputs), case, rig).values()))
            if isinstance(outcomes, str):
                return [outcomes]
            if not len(outcomes) or outcomes.min() < 0 or outcomes.max() >= cells:
                return [f"a call gave no outcome, or one that is not from 0 to {cells - 1}"]
            seen, calls = seen + outcomes.bincount(minlength=cells), calls + 1
        excess, level = seen / count - self.probabilities, alarm_level(cells, count)
        if (variation := float(excess.abs().sum() / 2)) <= level:
            return []
        figures = f"over {count:,} draws the total variation is {variation:.4f}, and chance allows {level:.4f}"
        return [figures, self.explain and self.explain(excess)]


def alarm_level(cells: int, samples: int) -> float:
    """Returns the total variation that a correct sampler exceeds with the chance FALSE_ALARM.

    Its mean is at most sqrt(cells / n) / 2, and McDiarmid's inequality bounds its tail.
    """
    return (math.sqrt(cells) / 2 + math.sqrt(math.log(1 / FALSE_ALARM) / 2)) / math.sqrt(samples)


def samples_needed(cells: int, bias: float) -> int:
    """Returns how many draws find this bias, but for the chance MISS.

    By Hoeffding's bound, the cells that a biased sampler overfills show nearly all of the bias.
    """
    return math.ceil(((alarm_level(cells, 1) + math.sqrt(math.log(1 / MISS) / 2)) / bias) ** 2)
