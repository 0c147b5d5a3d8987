"""The contract of a layer of experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from samebits.contracts._experts import arithmetic, product_weights, products, sums
from samebits.contracts._options import one_of
from samebits.contracts._quantized_formats import FORMATS
from samebits.contracts._routing import REAL_LAYERS, TOKENS_FOR_ALL_EDGES, with_enough_experts
from samebits.contracts._rows import variants
from samebits.core.bits.seeded import Seeded
from samebits.core.errors import InputError
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Fields, Problem, Recipe
from samebits.harness.scenario import Argument, Function, NamedCases
from samebits.harness.subject import Subject

# In all the experts together: usually, and where a real model or the user gave the number of experts.
_MOST_WEIGHTS = (1 << 22, 1 << 28)
_MOST_WEIGHTS_OF_ALL = 1 << 30  # if the kernel supports nothing smaller
_AXES = {
    "E": Axis(4, 512),
    "top_k": Axis(2, 16),
    "I": Axis(32, 14336, large=(768, 1025, 1408, 2048, 4097, 14336)),
    "K": Axis(64, 8193, large=(1025, 2048, 2880, 4096, 4097, 7168, 8193)),
}
_NARROW = [{"E": count, "top_k": top_k, "I": 16, "K": 32} for count, top_k in REAL_LAYERS]
# Widths of Qwen3-30B, DeepSeek-V3 and gpt-oss, with fewer experts.
_WIDE: list[dict[str, Any]] = [
    {"E": 16, "top_k": 8, "I": 768, "K": 2048, "gpu_only": True, "rows": (1, 2, 16, 33, 65, 129, 513, 2049)},
    {"E": 3, "top_k": 2, "I": 2048, "K": 7168, "gpu_only": True, "rows": (1, 16, 129, 513)},
    {"E": 5, "top_k": 4, "I": 2880, "K": 2880, "gpu_only": True, "rows": (1, 16, 129, 513)},
]
_OUTPUTS_OF_A_PREFILL = (1 << 22, 1 << 25)  # tokens times top_k times the widths, on a CPU and on a GPU


def experts(
    prepare: Function,
    weights: str | None = None,
    weight_only: bool = False,
    accumulate: str = "fp32",
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    **options: Any,
) -> Subject:
    """`prepare(gate_up[E, 2I, K], down[E, K, I])` returns `layer`, and `layer(x, ids, weights)` gives `[T, K]`.

    That is the weighted sum of `down(silu(gate) * up)` over each token's experts, with the gate's rows first.
    With `weights=FORMAT` the two matrices are `Scaled`, and the kernel may quantize its activations too, unless it
    is `weight_only`.
    `accumulate="bf16"` admits a dense kernel that rounds the partial sums of its GEMMs.
    """
    one_of("accumulate", accumulate, "fp32", "bf16")
    if weights is not None:
        one_of("weights", weights, *FORMATS)
    recipes = [
        Recipe(sums.EXACT, sums.draw),
        Recipe(product_weights.DOWN, products.draw),
        Recipe(product_weights.ACTIVATION, products.draw),
        *[Recipe(sums.LONG, sums.draw)] * (weights is None and accumulate == "fp32"),
        Recipe(sums.INEXACT, sums.draw_inexact, shows_order=True),
    ]
    contract = Contract(
        "experts",
        ["x", "ids", Argument("weights", constrained=True)],
        recipes,
        axes=_AXES,
        variants=variants(dtypes, format=weights, quantizing=weights is not None and not weight_only),
        points=[*_NARROW, *_WIDE],
        weights=_weights,
        special_cases=_special_cases,
        fitted=_fitted,
        most_work=(1 << 28, 1 << 37),
        timed=lambda device: (_WIDE[0] if device.type == "cuda" else {"E": 8, "I": 64, "K": 256}) | {"rows": 513},
        weight_bytes=lambda problem: problem.top_k * 3 * problem.I * problem.K // 2,
    )
    return contract(prepare, **options)


def _weights(problem: Problem, bits: Seeded) -> tuple[Any, ...]:
    return (product_weights if problem.recipe.draw is products.draw else sums).weights(problem, bits)


def _fitted(fields: Fields, nearest: Callable[[str, int], int]) -> Fields:
    """Returns the sizes with no more experts than are affordable at these widths, if the kernel supports so few."""
    count, of_one = fields["E"], 3 * fields["I"] * fields["K"]
    is_narrowest = fields["I"] <= nearest("I", 32) and fields["K"] <= nearest("K", 32)
    is_listed = is_narrowest and nearest("E", count + 1) != count + 1
    is_needed = is_listed or "gpu_only" in fields or (is_narrowest and count in dict(REAL_LAYERS))
    affordable = min(count, max(3, _MOST_WEIGHTS[is_needed] // of_one))
    count = next((fewer for fewer in range(affordable, 0, -1) if nearest("E", fewer) == fewer), nearest("E", 1))
    fitted = with_enough_experts({**fields, "E": count}, nearest)
    if fitted["E"] * of_one > _MOST_WEIGHTS_OF_ALL:
        sizes = f"{fitted['E']} experts with I {fields['I']} and K {fields['K']}"
        raise InputError(f"{sizes} have more than 2^30 weights: state smaller sizes, such as fewer experts")
    return fitted


def _special_cases(problem: Problem) -> NamedCases:
    """Yields each way to spread the tokens, long batches, and the case that measures the kernel's arithmetic."""
    if problem.recipe.name == product_weights.ACTIVATION:
        yield from arithmetic.cases(problem)
    is_first, is_narrow, wanted = problem.recipe.name == sums.EXACT, problem.I * problem.K <= 1 << 14, []
    if is_first:
        wanted += [(9, "same"), (33, "skewed")]
    if problem.is_usual:
        wanted += [(2**power + step, "same") for power in range(4, 11) for step in (-1, 0, 1)]
    if is_first and is_narrow and problem.E in dict(REAL_LAYERS):
        wanted += [(TOKENS_FOR_ALL_EDGES, "edges"), (problem.E + 1, "spread")]
    if is_narrow and (problem.E, problem.top_k) in ((8, 2), (128, 8), (257, 9)):
        wanted += [((65536 if is_first else 16384) // problem.top_k + 1, "skewed")]
    if max(problem.I, problem.K) in range(4096, 4096 + 129):  # a long batch of long sums
        wanted += [(257, "spread")]
    outputs = _OUTPUTS_OF_A_PREFILL[problem.device.type == "cuda"] // (1 if is_first else 2)
    most, draw = outputs // (problem.top_k * (problem.I + problem.K)) + 1, cast(Any, problem.recipe.draw)
    for rows, pattern in sorted({(problem.nearest_rows(min(rows, most)), pattern) for rows, pattern in wanted}):
        yield f"rows={rows}-{pattern}", partial(draw, problem, rows, problem.bits(rows, pattern), pattern)
