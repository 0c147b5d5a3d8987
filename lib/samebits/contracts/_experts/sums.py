"""Experts whose every sum is exact, also after their activations were quantized.

The columns of each matrix come in pairs whose inputs are equal. A row has one weight that counts, and opposite weights
in some pairs. These cancel unless a column is lost, repeated or wrongly scaled. So all activations of a token are zero
or of one size, which any quantizer keeps, and each gate is 0, or so far from it that SiLU is zero or the identity.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from samebits.contracts._experts.explanations import Explanation
from samebits.contracts._experts.matrices import Matrices, activation_unit, any_routing, elements
from samebits.contracts._quantized_formats import FORMATS
from samebits.core.bits.seeded import Seeded, powers_of_two, significant_bits
from samebits.core.bits.trees import tensors_in
from samebits.harness.answers import CorrectlyRounded, Unchecked
from samebits.harness.problem import Problem
from samebits.harness.scenario import Case
from samebits.inference.scaled import Scaled

Tensor = torch.Tensor
EXACT, LONG, INEXACT = "sums", "long-sums", "inexact-sums"
_PAIRS_IN_A_ROW = 24  # so that partial sums fit bfloat16
_GATE = 32
_HAIR = 2.0**-11  # of a token's smallest term: what float32 leaves of the pairs, after scales such as 1 / 448


@dataclass(frozen=True)
class _Pairs:
    """The columns of a matrix in two halves, whose inputs are equal. An odd column is its own partner."""

    first: Tensor
    second: Tensor

    @classmethod
    def among(cls, columns: int, bits: Seeded) -> _Pairs:
        order, half = bits.permutation(columns), -(-columns // 2)
        return cls(order[:half], order.flip(0)[:half])

    @property
    def of_column(self) -> Tensor:
        number = torch.arange(len(self.first))
        columns = torch.empty(int(self.first.maximum(self.second).max()) + 1, dtype=torch.int64)
        return columns.scatter_(0, self.first, number).scatter_(0, self.second, number)


class _Layout:
    """Where the weights that count are, and how large. Both instances of a problem share it."""

    def __init__(self, problem: Problem) -> None:
        bits, count, inner, width = problem.bits("layout"), problem.E, problem.I, problem.K
        self.of_x, self.of_h = _Pairs.among(width, bits), _Pairs.among(inner, bits)
        self.x_columns, half = self.of_x.of_column, len(self.of_h.first)
        # Paired activations come from equal rows, so only one row of each pair is drawn.
        self.rows = torch.cat([self.of_h.of_column, self.of_h.of_column + half])
        self.into_gate_up = _evenly(width, (count, 2 * half), bits)
        self.into_down = _evenly(inner, (count, width), bits)
        gate, up = (powers_of_two(bits.integers(low, low + 1, (count, 1))) for low in (0, -1))
        self.gate_up_sizes = torch.cat([_GATE * gate.expand(-1, inner), up.expand(-1, inner)], dim=1)
        self.down_sizes = (1 / (_GATE * gate * up)).expand(-1, width)


def _evenly(columns: int, shape: tuple[int, int], bits: Seeded) -> Tensor:
    """Returns columns in any order, with each as often as any other."""
    return bits.permutation(columns)[bits.permutation(shape[0] * shape[1]) % columns].view(shape)


def weights(problem: Problem, bits: Seeded) -> tuple[Matrices, Matrices]:
    layout = problem.derived(_Layout)
    gate_up = _signs(layout.of_x, layout.into_gate_up, problem.K, bits)[:, layout.rows]
    down = _signs(layout.of_h, layout.into_down, problem.I, bits)
    sized: Callable[..., Matrices] = partial(_quantized, bits=bits) if problem.format else _dense
    both = sized(problem, gate_up, layout.gate_up_sizes), sized(problem, down, layout.down_sizes)
    for tensor in tensors_in(both) if problem.recipe.name == INEXACT else ():
        tensor[-1] = tensor[0]  # twins, whose outputs can cancel
    return both


def _signs(pairs: _Pairs, counting: Tensor, columns: int, bits: Seeded) -> Tensor:
    """Returns int8 [E, rows, columns]: 1 or -1 in the column that counts, and 2 and -2 in pairs that cancel."""
    matrices = torch.zeros(*counting.shape, columns, dtype=torch.int8)
    count, per_row = len(pairs.first), max(1, min(_PAIRS_IN_A_ROW, len(pairs.first) // 2))
    chosen = (torch.arange(counting.numel()).view(*counting.shape, 1) * per_row % count) + torch.arange(per_row)
    signs, own = (bits.words(chosen.shape, torch.int8) & 4) - 2, pairs.of_column[counting][..., None]
    first, second = (half.repeat(2)[chosen] for half in (pairs.first, pairs.second))
    matrices.scatter_(2, first, signs).scatter_(2, second, -signs * (first != second))
    matrices.scatter_(2, pairs.first[own], 0).scatter_(2, pairs.second[own], 0)
    return matrices.scatter_(2, counting[..., None], bits.signs(own.shape).to(torch.int8))


def _dense(problem: Problem, signs: Tensor, sizes: Tensor) -> Tensor:
    """Returns each row of `signs` at its size. Except in exact sums, the weights that cancel are far larger."""
    exponent = 0 if problem.recipe.name == EXACT else min(significant_bits(problem.dtype) + 1, 12)
    cancelling = (sizes * 2.0**exponent).clamp(max=2.0**14 if problem.dtype is torch.float16 else torch.inf)
    counts, sizes, cancelling = signs & 1 == 1, *(one.to(problem.dtype)[..., None] for one in (sizes, cancelling))
    return sizes.where(counts, cancelling).mul_(signs.sign())


def _quantized(problem: Problem, signs: Tensor, sizes: Tensor, bits: Seeded) -> Scaled:
    """Returns each row of `signs` at its size, which each block divides otherwise between its numbers and its scale."""
    form = FORMATS[problem.format]
    shape, rows = form.scales_shape(signs.shape), form.block[0] or signs.shape[1]
    # A block that holds rows of the gate and of up takes up's size, and the gate's numbers are larger.
    least = -torch.max_pool1d(-sizes[:, None], min(rows, signs.shape[1]), ceil_mode=True).mT
    numbers = powers_of_two(bits.integers(0, 1 if rows > 1 else 2, shape)).to(torch.int8)
    codes = signs.sign().mul_(form.spread(numbers, signs.shape))
    if rows > 1:
        codes = codes * (sizes / least[:, torch.arange(signs.shape[1]) // rows, 0]).half()[..., None]
    if not form.scales_are_fp8:
        return form.scaled(codes, least / numbers)
    overall = powers_of_two(bits.integers(-5, -3, (problem.E,))) * least.amax(dim=(1, 2))
    return form.scaled(codes, least / numbers / overall[:, None, None], overall)


class _Paths:
    """For each expert and output column, the two columns of x that reach it, and the weights on their way."""

    def __init__(self, problem: Problem) -> None:
        layout, (gate_up, down) = problem.derived(_Layout), problem.weights
        expert, inner = torch.arange(problem.E)[:, None], layout.into_down
        self.gate_column, self.up_column = (
            layout.into_gate_up.gather(1, layout.rows[inner + first]) for first in (0, problem.I)
        )
        self.gate = elements(gate_up, problem, expert, inner, self.gate_column).float()
        self.up = elements(gate_up, problem, expert, inner + problem.I, self.up_column).float()
        self.down = elements(down, problem, expert, torch.arange(problem.K), inner).float()

    def steps(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gate, up and down's weight behind each output [T, K] of one expert for each token."""
        x, of_each_token = x.float(), partial(torch.index_select, dim=0, index=ids)
        gate = x.gather(1, of_each_token(self.gate_column)).mul_(of_each_token(self.gate))
        return gate, x.gather(1, of_each_token(self.up_column)).mul_(of_each_token(self.up)), of_each_token(self.down)


def draw(problem: Problem, rows: int, bits: Seeded, pattern: str | None = None) -> Case:
    columns, paths = problem.derived(_Layout).x_columns, problem.derived(_Paths)
    size = activation_unit(problem) * powers_of_two(bits.integers(0, 1, (rows, 1))).float()
    lot = bits.words((rows, -(-problem.K // 2)), torch.uint8)
    is_live = (lot >= 16) & ((bits.integers(0, 15, (rows, 1)) > 0) | (rows < 3))
    x = (((lot & 1) * 2.0 - 1) * is_live * size + 0.0).to(problem.dtype)[:, columns]
    ids = any_routing(problem, rows, bits, pattern)
    shares = powers_of_two(bits.integers(-3, -1, ids.shape)).float()
    y, extent = torch.zeros(rows, problem.K), torch.zeros(rows, problem.K)
    for slot in range(problem.top_k):
        gate, up, down = paths.steps(x, ids[:, slot])
        term = gate.relu_().mul_(up).mul_(down).mul_(shares[:, slot, None])
        y += term
        extent += term.abs_()
    # NVFP4's terms have four bits, so a sum of many may outgrow the dtype.
    smallest, precision = size.square() / 8, significant_bits(problem.dtype)
    is_long = extent / smallest * (9 if problem.format == "nvfp4" else 1) > 2**precision
    slack = (smallest * _HAIR).where(~is_long, extent * problem.top_k * 2.0**-precision)
    explain = Explanation(problem, x, ids, shares, paths.steps, partial(_advice, problem))
    answer = CorrectlyRounded(y.double(), problem.dtype, 1, magnitude=slack, explain=explain, any_zero_sign=True)
    return Case((x, ids, shares), answer)


def _advice(problem: Problem, token: int, column: int) -> str | None:
    if problem.recipe.name != LONG:
        return None
    advice = 'large terms cancel here: if the kernel rounds its partial sums on purpose, state accumulate="bf16"'
    setting = "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction and its fp16 twin"
    return advice + f". cuBLAS does so at some sizes, unless {setting} are False" * (problem.device.type == "cuda")


def draw_inexact(problem: Problem, rows: int, bits: Seeded) -> Case:
    """Returns activations of many sizes. The large ones swallow the small and then cancel, which shows the order."""
    exponents = (-9, 1) if problem.dtype is torch.float16 else (-12, 8)
    x = bits.floats((rows, -(-problem.K // 2)), problem.dtype, exponents)[:, problem.derived(_Layout).x_columns]
    ids = any_routing(problem, rows, bits, "spread")
    shares = bits.floats(ids.shape, torch.float32, (-4, -1)).abs()
    # Huge and opposite weights on the twins show the order of the slots.
    twins = (ids == 0).int() - (ids == problem.E - 1).int()
    huge = 2.0**4 if problem.dtype is torch.float16 else 2.0**16
    shares = (twins * huge).where((twins != 0) & (twins.sum(dim=1, keepdim=True) == 0) & (problem.top_k > 2), shares)
    return Case((x, ids, shares), Unchecked(any_zero_sign=True, any_nan_payload=True))
