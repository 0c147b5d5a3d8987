"""The experts' matrices, dense or `Scaled`, and what both kinds of inputs need to know about a format."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from samebits.contracts._quantized_formats import FORMATS
from samebits.contracts._routing import routed
from samebits.core.bits.seeded import Seeded
from samebits.harness.problem import Problem
from samebits.inference.scaled import Scaled

Tensor = torch.Tensor
Matrices = Tensor | Scaled
_PERIOD = 16381  # a prime, so that no wrong stride lands on the same values


def elements(matrices: Matrices, problem: Problem, expert: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Returns the weights at these indices, which broadcast, in float64."""
    if isinstance(matrices, Tensor):
        return matrices[expert, row, column].double()
    scales = matrices.scales[expert, row // matrices.block[0], column // matrices.block[1]]
    codes = matrices.values.view(torch.uint8)[expert, row, column].view(matrices.values.dtype)
    return FORMATS[problem.format].numbers(codes) * scales * matrices.global_scale[expert]


def repeating(draw: Callable[[tuple[int]], Tensor], shape: Sequence[int]) -> Tensor:
    """Returns a tensor that `draw` fills. A large one repeats its values, which is far quicker than drawing."""
    count = torch.Size(shape).numel()
    return draw((min(count, _PERIOD),)).repeat(-(-count // _PERIOD))[:count].view(tuple(shape))


def activation_unit(problem: Problem) -> float:
    """Returns the size, up to a power of two, that a quantizer keeps when it is the largest in its block.

    NVFP4 divides that by 6, and rounds the scale to four bits.
    """
    return 0.75 if problem.format == "nvfp4" else 1.0


def any_routing(problem: Problem, rows: int, bits: Seeded, pattern: str | None = None) -> Tensor:
    pattern = pattern or ("spread", "spread", "skewed", "same")[int(bits.integers(0, 3, ()))]
    return routed(pattern, rows, problem.E, problem.top_k, bits)
