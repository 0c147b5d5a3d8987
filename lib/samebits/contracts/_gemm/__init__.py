"""What the contracts of quantized linear layers share: their sizes, their recipes and their measurements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from samebits.contracts._gemm import arithmetic, recipes
from samebits.contracts._gemm.operands import Gemm
from samebits.contracts._gemm.weights import Kind, draw_weight
from samebits.contracts._options import one_of
from samebits.contracts._quantized_formats import FORMATS, Format
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Argument, Function, NamedCases

_LARGE_N = (1025, 2049, 4096, 4097, 8193, 28672, 32769, 65537)
_LARGE_K = (1023, 2048, 2049, 4095, 4096, 4097, 5632, 8192, 8193, 11008, 14336, 16385, 28672)
_USUAL_TILE = 128
_MOST_ACTIVATIONS = 1 << 23
_LEAST_MEASURED = 64  # N and K; smaller problems have too few outputs to tell roundings apart
# Projections of Ouro-1.4B and of an 8B Llama.
_REAL_SHAPES = [
    {"N": n, "K": k, "gpu_only": (n, k) not in ((2048, 2048), (2048, 5632))}
    for n, k in ((4096, 4096), (2048, 5632), (2048, 2048), (11264, 2048), (6144, 2048), (4096, 14336), (28672, 4096))
]
# Many tiles both ways. Kernels visit them in groups of rows, of which the last is short here.
_MANY_TILES = {"N": 777, "K": 48, "rows": (1153, 2181)}
# Several sizes large or ragged at once. The first is a projection of DeepSeek-V3; the last has whole blocks.
_MIXED_SHAPES = [
    {"N": 576, "K": 7168, "rows": (1, 5, 33, 129)},
    {"N": 1153, "K": 1185, "rows": (3, 64, 257, 514)},
    {"N": 264, "K": 4256, "rows": (2, 32, 130, 515)},
    {"N": 136, "K": 272, "rows": (2049, 4098, 8193)},
    {"N": 256, "K": 384, "rows": (1, 2, 4, 16, 17, 64, 65, 128, 256, 257, 1025)},
]


def quantized_to(name: str | None) -> Format | None:
    """Returns the format of the option `quantizes_to`. NVFP4's global scale would leave no input exact."""
    if name is not None:
        one_of("quantizes_to", name, *(known for known, form in FORMATS.items() if not form.scales_are_fp8))
    return FORMATS.get(name or "")


def rounds_partial_sums(accumulate: str) -> bool:
    one_of("accumulate", accumulate, "fp32", "bf16")
    return accumulate == "bf16"


def linear_contract(name: str, gemms: Sequence[Gemm], build: Callable[..., Function]) -> Contract:
    """Returns the contract of these variants, which differ only in their dtype and their group size."""
    gemm, variants = gemms[0], [{"dtype": one.dtype, "group": _group(one), "gemm": one} for one in gemms]
    # Integers have too little range for three terms of such different sizes. Their long sums show the accumulator.
    has_range = gemm.activations is None or gemm.activations.dtype is not torch.int8
    # Plain INT4 has one kind of scale, and sums so dense that they show a narrow accumulator at every size.
    is_plain_int4 = gemm.is_int4_linear and not gemm.zero_points and not gemm.quantizes
    ties = Recipe(Kind.TIES, arithmetic.ties, at_every_size=not is_plain_int4, max_rows=17 if is_plain_int4 else None)

    def timed(device: torch.device) -> Mapping[str, Any]:
        on_a_cpu = variants[min(1, len(variants) - 1)] | {"N": 40, "K": 8192, "rows": 129}
        return {"N": 4096, "K": 4096, "rows": 513} if device.type == "cuda" else on_a_cpu

    return Contract(
        name,
        [Argument("x", constrained=gemm.takes_scaled)],
        [
            Recipe(Kind.SUMS, recipes.sums),
            Recipe(Kind.ONE_HOT, recipes.one_hot),
            Recipe(Kind.MANTISSA, recipes.mantissas, at_every_size=not is_plain_int4),
            *[ties] * has_range,
            Recipe(Kind.CANCELLING, recipes.cancelling, shows_order=True),
        ],
        axes={
            "N": Axis(max(64, gemm.weights.block[0] + 16), _LARGE_N[-1], large=_LARGE_N),
            "K": Axis(256, _LARGE_K[-1], tile="group", large=_LARGE_K),
        },
        variants=variants,
        points=[*_REAL_SHAPES, _MANY_TILES, *([] if is_plain_int4 else _MIXED_SHAPES)],
        weights=draw_weight,
        build=build,
        special_cases=_special_cases,
        most_work=(1 << 29, 1 << 38),
        timed=timed,
        weight_bytes=lambda problem: problem.N * problem.K // (2 if len(gemm.weights.grid) <= 16 else 1),
    )


def _group(gemm: Gemm) -> int:
    """Returns the fewest columns that share a scale, or a kernel's usual tile if whole rows do."""
    forms = (gemm.weights, None if gemm.is_int4_linear else gemm.activations)
    return min((form.block[1] for form in forms if form and form.block[1]), default=_USUAL_TILE)


def _special_cases(problem: Problem) -> NamedCases:
    gemm, kind, is_small = problem.gemm, problem.recipe.name, problem.N * problem.K <= recipes.WEIGHTS_AT_ONCE
    # These two batches are large enough to touch every column, unless K is huge.
    if kind == Kind.SUMS and is_small:
        rows = problem.nearest_rows(min(-(-problem.K // recipes.SPARSE_ENTRIES), _MOST_ACTIVATIONS // problem.K))
        yield f"rows={rows}-sparse", partial(recipes.sums, problem, rows, problem.bits(rows, "sparse"), sparse=True)
    rows = problem.nearest_rows(problem.K)
    if kind in (Kind.ONE_HOT, Kind.MANTISSA) and problem.K <= 513 and rows not in problem.rows and problem.N <= 1025:
        yield f"rows={rows}", partial(problem.recipe.draw, problem, rows, problem.bits(rows, ""))
    if kind == Kind.TIES and problem.K >= _LEAST_MEASURED:
        yield from arithmetic.ladder(problem)
    if min(problem.N, problem.K) < _LEAST_MEASURED:
        return
    for rows in sorted({*map(problem.nearest_rows, (4, 129) if is_small else (4,))}) if kind == Kind.ONE_HOT else ():
        yield f"rows={rows}-full", partial(arithmetic.full_products, problem, rows, problem.bits(rows, "full"))
    if kind == Kind.TIES and torch.float16 not in (gemm.dtype, gemm.scale_dtype) and not gemm.quantizes:
        for what in ("results", "activations"):
            yield f"subnormal-{what}", partial(arithmetic.subnormals, problem, what, problem.bits(what))
