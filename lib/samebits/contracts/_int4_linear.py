"""The contract of a linear layer with INT4 weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

import torch

from samebits.contracts._exact_gemm import Gemm, Kind
from samebits.contracts._int4_data import SHORT_NAME, dense_weight
from samebits.contracts._subjects import Claims, KnownFailures, one_of, positive_ints, subject_of, weight_dtypes
from samebits.core.bits.seeded import Seeded
from samebits.core.errors import InputError
from samebits.harness.scenario import THRESHOLD_ROWS, Case, Contract, Function, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import Snapshot, one_zero

Prepare = Callable[[torch.Tensor, torch.Tensor, int], Function]

_PRODUCTS_PER_ANSWER = 1 << 28  # beyond this, a batch repeats some of its rows to spare the oracle
_WEIGHTS_AT_ONCE = 1 << 20
_EXACT_KINDS = (Kind.ONE_HOT, Kind.SUMS, Kind.MANTISSA)
_DEPTHS = (1023, 2048, 2049, 4095, 4096, 4097, 5632, 8192, 8193, 11008, 14336, 16385, 28672)
_WIDTHS = (511, 512, 513, 1025, 2049, 4096, 4097, 8193, 28672, 32769, 65537)
# Projections of Ouro-1.4B and of an 8B Llama.
_REAL_SHAPES = ((2048, 2048), (2048, 5632), (11264, 2048), (6144, 2048), (4096, 14336), (28672, 4096))
_REAL_SHAPES_ON_A_CPU = 3


def int4_linear(
    prepare: Prepare,
    group_sizes: Sequence[int] = (32, 128),
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,),
    multiple_of: tuple[int, int] = (1, 1),
    accumulate: str = "fp32",
    *,
    max_rows: int | None = None,
    claims: Claims = (),
    known_failures: KnownFailures = None,
) -> Subject:
    """`prepare(codes, scales, group_size)` returns `layer`, and `layer(x[M, K])` gives `y[M, N]`.

    `codes` is int8 [N, K] in -8..7, and `scales` is [N, ceil(K / group_size)] in x's dtype, of either sign.
    `multiple_of` states the N and K that the kernel supports, and `max_rows` the largest M.
    `accumulate="bf16"` admits a kernel that rounds its partial sums.
    """
    one_of("accumulate", accumulate, "fp32", "bf16")
    if len(multiples := positive_ints("multiple_of", multiple_of)) != 2:
        raise InputError(f"multiple_of must be a pair, for N and K, not {multiple_of!r}")
    formats = list(product(weight_dtypes(dtypes), positive_ints("group_sizes", group_sizes)))

    def domain(purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
        rows_of: dict[Gemm, set[int]] = {}
        for number, (dtype, group_size) in enumerate(formats):
            for outputs, columns, kinds, rows in _plan(purpose, group_size, device, number, len(formats)):
                n, k = (-(-size // unit) * unit for size, unit in zip((outputs, columns), multiples, strict=True))
                for kind in kinds:
                    rows_of.setdefault(Gemm(kind, dtype, group_size, n, k), set()).update(rows)
        for gemm in sorted(rows_of, key=lambda gemm: gemm.outputs * gemm.columns):
            yield _Layer(prepare, gemm, sorted(rows_of[gemm]), accumulate == "fp32", seed, purpose is Purpose.ANSWERS)

    return subject_of(Contract("int4_linear", prepare, domain), claims, known_failures, max_rows)


def _plan(
    purpose: Purpose, group: int, device: torch.device, number: int, formats: int
) -> Iterator[tuple[int, int, Sequence[Kind], Sequence[int]]]:
    """N, K, kinds and numbers of rows, for format `number`. The formats share out the costly shapes."""
    on_gpu, ragged = device.type == "cuda", (33, 5 * group + 17)

    def share(shapes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        return list(shapes[number % len(shapes) :: formats])

    if purpose is Purpose.BEHAVIOUR:
        yield *ragged, [Kind.SUMS], [1025]
        for shape in share([(256, 1024), (40, 8192)]) + share([(4096, 4096), (2048, 5632)]) * on_gpu:
            yield *shape, [Kind.SUMS], [513 if on_gpu else 129]
    elif purpose is Purpose.ORDER:
        yield 65, max(8 * group, 512) + 17, [Kind.CANCELLING], [2049]
        for shape in share([(256, 4096), (64, 14336)]) + share([(4096, 4096), (2048, 5632)]) * on_gpu:
            yield *shape, [Kind.CANCELLING], [2049 if on_gpu else 129]
    else:
        tiny = [(1, 1), (1, 16), (2, 48), (3, group + 1), (8, group), (16, 2 * group), (17, 3 * group - 1)]
        for outputs, columns in [*tiny, (63, 255), (65, 257), (127, 511), (129, 513)]:
            yield outputs, columns, _EXACT_KINDS, [1, 2, 7, 16, 17, columns]
        yield *ragged, [Kind.SUMS], THRESHOLD_ROWS
        yield 64, 256, _EXACT_KINDS, [rows for rows in THRESHOLD_ROWS if rows <= 1025 or on_gpu]
        yield 64, 256, [Kind.SUMS], range(1, 67)
        yield 256, 1024, _EXACT_KINDS, [1, 4, 16, 17, 33, 65, 129] + [513, 1025] * on_gpu
        thin = [(24, columns) for columns in _DEPTHS] + [(outputs, 2 * group) for outputs in _WIDTHS]
        for shape in thin if on_gpu else share(thin):
            yield *shape, [Kind.SUMS], [1, 4, 17] + [65] * (on_gpu or shape[0] == 24) + [257] * on_gpu
            yield *shape, [Kind.ONE_HOT], [1, 16]
        for shape in share(_REAL_SHAPES if on_gpu else _REAL_SHAPES[:_REAL_SHAPES_ON_A_CPU]):
            yield (
                *shape,
                [Kind.SUMS],
                [1, 2, 8, 16, 17, 32, 33, 64, 65, 128, 129, 257, 513, 2049] if on_gpu else [1, 17],
            )
            if on_gpu or shape[0] * shape[1] < 1 << 24:
                yield *shape, [Kind.ONE_HOT], [1, 16, 129] if on_gpu else [4]


@dataclass
class _Layer(Scenario):
    prepare: Prepare
    gemm: Gemm
    rows: list[int]
    sums_in_fp32: bool
    seed: int
    for_answers: bool
    seeds_ahead: tuple[int, int] = (0, 0)  # of the codes and of the scales

    def __post_init__(self) -> None:
        gemm = self.gemm
        self.name = f"{SHORT_NAME[gemm.dtype]}-group{gemm.group_size}-N{gemm.outputs}-K{gemm.columns}-{gemm.kind}"
        self.max_rows, self.order_shows = self.rows[-1], gemm.kind is Kind.CANCELLING
        self.weight_bytes = gemm.outputs * gemm.columns // 2
        # With no dense rows to touch every column, one sparse batch must be large enough to do so.
        self._covers_columns = gemm.kind is Kind.SUMS and gemm.outputs * gemm.columns <= 1 << 20
        if self._covers_columns and not self.sums_in_fp32 and self.for_answers:
            self.max_rows = max(self.max_rows, -(-gemm.columns // 8))

    @cached_property
    def _weight(self) -> tuple[torch.Tensor, torch.Tensor]:
        drawn = {ahead: self.gemm.weight(Seeded(self.seed + ahead, self.name)) for ahead in set(self.seeds_ahead)}
        return drawn[self.seeds_ahead[0]][0], drawn[self.seeds_ahead[1]][1]

    @cached_property
    def _dense(self) -> torch.Tensor:
        return dense_weight(*self._weight, self.gemm.group_size, 0)

    def build(self, device: torch.device, place: Callable[[torch.Tensor], torch.Tensor]) -> Function:
        codes, scales = self._weight
        return self.prepare(place(codes), place(scales), self.gemm.group_size)

    def draw(self, rows: int, label: str = "", sparse: bool = False) -> Case:
        gemm, bits = self.gemm, Seeded(self.seed, self.name, rows, label)
        if gemm.kind is Kind.CANCELLING:
            return Case((gemm.activations(bits, rows, None),))
        distinct = min(rows, max(17, _PRODUCTS_PER_ANSWER // (gemm.outputs * gemm.columns)))
        x = gemm.activations(bits, distinct, self._dense if self.sums_in_fp32 and not sparse else None)
        # Exact in any order. In float64 on the host, so that neither torch's settings nor the card has a say.
        wide, bands = x.double(), self._dense.split(max(1, _WEIGHTS_AT_ONCE // gemm.columns))
        y = torch.cat([(wide @ band.double().T).to(gemm.dtype) for band in bands], dim=1)
        if distinct < rows:
            repeated = torch.cat([torch.arange(distinct), bits.integers(0, distinct - 1, (rows - distinct,))])
            x, y = x[repeated], y[repeated]
        return Case((x,), y)

    def cases(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        for rows in self.within(self.rows):
            yield f"rows={rows}", partial(self.draw, rows)
        if self._covers_columns:
            rows = min(-(-self.gemm.columns // 8), self.max_rows)
            yield f"rows={rows}-sparse", partial(self.draw, rows, "sparse", True)

    def siblings(self) -> list[Scenario]:
        small = self.gemm.outputs * self.gemm.columns <= _WEIGHTS_AT_ONCE
        return [replace(self, seeds_ahead=ahead) for ahead in [(0, 1), *[(1, 0), (1, 1)] * small]]

    def name_of_input(self, number: int) -> str:
        return "x"

    def settle(self, output: torch.Tensor) -> torch.Tensor:
        return one_zero(output)

    def hint(self, case: Case, actual: Snapshot) -> str:
        y, expected = next(iter(actual.values())).cpu().float(), case.expected.float()
        dense_rows = self.gemm.kind is Kind.SUMS and (case.inputs[0] != 0).sum(dim=1).max() > 8
        if dense_rows and y.shape == expected.shape and 0 < (y - expected).abs().max() <= expected.abs().max() / 16:
            advice = 'the errors are small: if the kernel rounds its partial sums on purpose, state accumulate="bf16"'
            setting = f"allow_{SHORT_NAME[self.gemm.dtype]}_reduced_precision_reduction"
            if next(iter(actual.values())).is_cuda and getattr(torch.backends.cuda.matmul, setting, False):
                advice += f". cuBLAS does so at some sizes, unless you set torch.backends.cuda.matmul.{setting} = False"
            return advice
        return ""
