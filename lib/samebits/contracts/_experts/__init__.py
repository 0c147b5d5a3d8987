"""The contract of a layer of experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from samebits.contracts._experts import arithmetic, products, sums
from samebits.contracts._options import one_of
from samebits.contracts._quantized_formats import FORMATS
from samebits.contracts._routing import REAL_ROUTERS, TOKENS_FOR_ALL_EDGES, with_enough_experts
from samebits.contracts._rows import variants
from samebits.core.bits.seeded import Seeded
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Fields, Problem, Recipe
from samebits.harness.scenario import Argument, Function, NamedCases
from samebits.harness.subject import Subject

_MOST_WEIGHTS = 1 << 28  # in all the experts together, unless the kernel supports nothing smaller
_AXES = {
    "E": Axis(4, 512),
    "top_k": Axis(2, 16),
    "I": Axis(48, 14336, large=(768, 1025, 1408, 2048, 4097, 14336)),
    "K": Axis(128, 8193, large=(1025, 2048, 2880, 4096, 4097, 7168, 8193)),
}
_NARROW = [sizes | {"I": 16, "K": 32} for sizes in REAL_ROUTERS]
# Widths of Qwen3-30B, DeepSeek-V3 and gpt-oss, with fewer experts.
_WIDE = [
    {"E": 16, "top_k": 8, "I": 768, "K": 2048, "gpu_only": True},
    {"E": 3, "top_k": 2, "I": 2048, "K": 7168, "gpu_only": True, "rows": (1, 16, 129, 513)},
    {"E": 5, "top_k": 4, "I": 2880, "K": 2880, "gpu_only": True, "rows": (1, 16, 129, 513)},
]
_OUTPUTS_OF_A_PREFILL = (1 << 22, 1 << 25)  # tokens times top_k times the widths, on a CPU and on a GPU


def experts(
    prepare: Function,
    weights: str | None = None,
    accumulate: str = "fp32",
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    **options: Any,
) -> Subject:
    """`prepare(gate_up[E, 2I, K], down[E, K, I])` returns `layer`, and `layer(x, ids, weights)` gives `[T, K]`.

    That is the weighted sum of `down(silu(gate) * up)` over each token's experts, with the gate's rows first.
    With `weights=FORMAT` the two matrices are `Scaled`, and the kernel may quantize its activations too.
    `accumulate="bf16"` admits a dense kernel that rounds the partial sums of its GEMMs.
    """
    one_of("accumulate", accumulate, "fp32", "bf16")
    if weights is not None:
        one_of("weights", weights, *FORMATS)
    recipes = [
        Recipe(sums.EXACT, sums.draw),
        Recipe(products.DOWN, products.draw, max_rows=513),
        Recipe(products.ACTIVATION, products.draw, max_rows=513),
        *[Recipe(sums.LONG, sums.draw, max_rows=513)] * (weights is None and accumulate == "fp32"),
        Recipe(sums.INEXACT, sums.draw_inexact, shows_order=True),
    ]
    contract = Contract(
        "experts",
        ["x", "ids", Argument("weights", constrained=True)],
        recipes,
        axes=_AXES,
        variants=variants(dtypes, format=weights),
        points=[_NARROW[0], *_WIDE, *_NARROW[1:]],
        weights=_weights,
        special_cases=_special_cases,
        fitted=_fitted,
        most_work=(1 << 29, 1 << 37),
        timed=lambda device: (_WIDE[0] if device.type == "cuda" else {"E": 8, "I": 64, "K": 256}) | {"rows": 513},
        weight_bytes=lambda problem: problem.top_k * 3 * problem.I * problem.K // 2,
    )
    return contract(prepare, **options)


def _weights(problem: Problem, bits: Seeded) -> tuple[Any, ...]:
    return (products if problem.recipe.draw is products.draw else sums).weights(problem, bits)


def _fitted(fields: Fields, nearest: Callable[[str, int], int]) -> Fields:
    affordable = max(1, _MOST_WEIGHTS // (3 * fields["I"] * fields["K"]))
    return with_enough_experts({**fields, "E": min(fields["E"], affordable)}, nearest)


def _special_cases(problem: Problem) -> NamedCases:
    """Yields each way to spread the tokens, long batches, and the case that measures the kernel's arithmetic."""
    if problem.recipe.name == products.ACTIVATION:
        yield from arithmetic.cases(problem)
    if problem.recipe.name != sums.EXACT:
        return
    most = _OUTPUTS_OF_A_PREFILL[problem.device.type == "cuda"] // (problem.top_k * (problem.I + problem.K)) + 1
    wanted = [(9, "same"), (33, "skewed")]
    if problem.is_usual:
        wanted += [(2**power + step, "same") for power in range(4, 11) for step in (-1, 0, 1)]
    if {"E": problem.E, "top_k": problem.top_k} in REAL_ROUTERS:
        wanted += [(TOKENS_FOR_ALL_EDGES, "edges"), (65536 // problem.top_k + 1, "skewed"), (problem.E + 1, "spread")]
    if (problem.E, problem.top_k) == (16, 1):
        wanted += [(4097, "spread")]
    for rows, pattern in sorted({(problem.nearest_rows(min(rows, most)), pattern) for rows, pattern in wanted}):
        yield f"rows={rows}-{pattern}", partial(sums.draw, problem, rows, problem.bits(rows, pattern), pattern)
