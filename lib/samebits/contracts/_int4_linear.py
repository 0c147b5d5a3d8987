"""The contract of a linear layer with INT4 weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from samebits.contracts._exact_gemm import Gemm, Kind
from samebits.contracts._int4_data import dense_weight
from samebits.contracts._options import multiples_of_n_and_k, one_of, weight_dtypes
from samebits.core.bits.difference import Difference
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Exact, Unchecked
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe, positive_ints
from samebits.harness.scenario import Case, Function, NamedCases
from samebits.harness.subject import Subject

Prepare = Callable[[torch.Tensor, torch.Tensor, int], Function]

_PRODUCTS_PER_ANSWER = 1 << 28  # beyond this, a batch repeats some of its rows to spare the oracle
_WEIGHTS_AT_ONCE = 1 << 20
_AXES = {
    "N": Axis(64, 65537, large=(1025, 2049, 4096, 4097, 8193, 28672, 32769, 65537)),
    "K": Axis(
        256,
        28672,
        tile="group",
        large=(1023, 2048, 2049, 4095, 4096, 4097, 5632, 8192, 8193, 11008, 14336, 16385, 28672),
    ),
}
# Projections of Ouro-1.4B and of an 8B Llama.
_REAL_SHAPES = [
    {"N": n, "K": k, "gpu_only": (n, k) not in ((2048, 2048), (2048, 5632), (11264, 2048))}
    for n, k in ((4096, 4096), (2048, 5632), (2048, 2048), (11264, 2048), (6144, 2048), (4096, 14336), (28672, 4096))
]


def int4_linear(
    prepare: Prepare,
    group_sizes: Sequence[int] = (32, 128),
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    multiple_of: tuple[int, int] | Mapping[str, int] = (1, 1),
    accumulate: str = "fp32",
    **options: Any,
) -> Subject:
    """`prepare(codes, scales, group_size)` returns `layer`, and `layer(x[M, K])` gives `y[M, N]`.

    `codes` is int8 [N, K] in -8..7, and `scales` is [N, ceil(K / group_size)] in x's dtype, of either sign.
    `multiple_of` states the N and K that the kernel supports. `accumulate="bf16"` admits a kernel that rounds its
    partial sums. The other options are those of every contract.
    """
    one_of("accumulate", accumulate, "fp32", "bf16")
    formats = product(weight_dtypes(dtypes), positive_ints("group_sizes", group_sizes))
    variants, draw = (
        [{"dtype": dtype, "group": group} for dtype, group in formats],
        partial(_draw, accumulate == "fp32"),
    )

    def timed(device: torch.device) -> dict[str, Any]:
        on_a_cpu = variants[min(1, len(variants) - 1)] | {"N": 40, "K": 8192, "rows": 129}
        return {"N": 4096, "K": 4096, "rows": 513} if device.type == "cuda" else on_a_cpu

    contract = Contract(
        "int4_linear",
        ["x"],
        [
            Recipe(Kind.SUMS, draw),
            Recipe(Kind.ONE_HOT, draw),
            Recipe(Kind.MANTISSA, draw, at_every_size=False),
            Recipe(Kind.CANCELLING, draw, shows_order=True),
        ],
        axes=_AXES,
        variants=variants,
        points=_REAL_SHAPES,
        weights=lambda problem, bits: _gemm(problem).weight(bits),
        build=lambda prepare, problem, codes, scales: prepare(codes, scales, problem.group),
        special_cases=partial(_every_column, draw),
        most_work=(1 << 29, 1 << 38),
        timed=timed,
        weight_bytes=lambda problem: problem.N * problem.K // 2,
    )
    return contract(prepare, multiple_of=multiples_of_n_and_k(multiple_of), **options)


def _gemm(problem: Problem) -> Gemm:
    return Gemm(Kind(problem.recipe.name), problem.dtype, problem.group, problem.N, problem.K)


def _dense(problem: Problem) -> torch.Tensor:
    codes, scales = problem.weights
    return dense_weight(codes, scales, problem.group, 0)


def _draw(sums_in_fp32: bool, problem: Problem, rows: int, bits: Seeded) -> Case:
    gemm = _gemm(problem)
    if gemm.kind is Kind.CANCELLING:
        return Case((gemm.activations(bits, rows, None),), Unchecked(any_zero_sign=True))
    distinct, dense = min(rows, max(17, _PRODUCTS_PER_ANSWER // (problem.N * problem.K))), problem.derived(_dense)
    x = gemm.activations(bits, distinct, dense if sums_in_fp32 else None)
    # Exact in any order. In float64 on the host, so that neither torch's settings nor the GPU has a say.
    wide, bands = x.double(), dense.split(max(1, _WEIGHTS_AT_ONCE // problem.K))
    y = torch.cat([(wide @ band.double().T).to(gemm.dtype) for band in bands], dim=1)
    if distinct < rows:
        repeated = torch.cat([torch.arange(distinct), bits.integers(0, distinct - 1, (rows - distinct,))])
        x, y = x[repeated], y[repeated]
    explain = partial(_rounded_sums, y) if gemm.kind is not Kind.ONE_HOT and sums_in_fp32 else None
    return Case((x,), Exact(y, explain=explain, any_zero_sign=True))


def _every_column(draw: Callable[[Problem, int, Seeded], Case], problem: Problem) -> NamedCases:
    """Yields a sparse batch that is large enough to touch every column of a small weight."""
    if problem.recipe.name == Kind.SUMS and problem.N * problem.K <= _WEIGHTS_AT_ONCE:
        rows = problem.nearest_rows(-(-problem.K // 8))
        yield f"rows={rows}-sparse", partial(_draw, False, problem, rows, problem.bits(rows, "sparse"))
    elif (
        problem.recipe.name != Kind.SUMS
        and problem.K <= 513
        and (rows := problem.nearest_rows(problem.K)) not in problem.rows
    ):
        yield f"rows={rows}", partial(draw, problem, rows, problem.bits(rows, ""))


def _rounded_sums(expected: torch.Tensor, difference: Difference, actual: torch.Tensor) -> str | None:
    """Returns advice if the errors are as small as those of rounded partial sums."""
    if not (actual.cpu().float() - expected.float()).abs().max() <= expected.float().abs().max() / 16:
        return None
    advice = 'the errors are small: if the kernel rounds its partial sums on purpose, state accumulate="bf16"'
    setting = f"allow_{'fp16' if expected.dtype is torch.float16 else 'bf16'}_reduced_precision_reduction"
    if actual.is_cuda and expected.element_size() == 2 and getattr(torch.backends.cuda.matmul, setting):
        advice += f". cuBLAS does so at some sizes, unless you set torch.backends.cuda.matmul.{setting} = False"
    return advice
