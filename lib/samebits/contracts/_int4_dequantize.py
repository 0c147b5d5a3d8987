"""The contract of an INT4 decoder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from samebits.contracts._int4_data import SHORT_NAME, dense_weight, exact_bits, paired, random_nibbles
from samebits.contracts._subjects import Claims, KnownFailures, positive_ints, subject_of, weight_dtypes
from samebits.core.bits.seeded import Seeded
from samebits.harness.scenario import Case, Contract, Function, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import one_zero
from samebits.inference.packed.samples import exponent_range
from samebits.inference.packed.weight import WEIGHT_DTYPES, PackedWeight

_TALL = (1, 2, 3, 16, 17, 64, 65, 257, 1025, 4097)
_LARGE = ((4097, (1, 5)), (14336, (1, 33)), (65537, (2,)), (64, (65537,)), (5632, (2048,)), (2048, (11264,)))


def int4_dequantize(
    decode: Callable[[PackedWeight], torch.Tensor],
    zero_points: bool = False,
    *,
    group_sizes: Sequence[int] = (32, 128, 16, 64),
    dtypes: Sequence[torch.dtype] = WEIGHT_DTYPES,
    claims: Claims = (),
    known_failures: KnownFailures = None,
) -> Subject:
    """`decode(weight)` gives the dense matrix. With `zero_points`, weights carry `zeros`."""
    formats = list(product(weight_dtypes(dtypes), positive_ints("group_sizes", group_sizes)))

    def domain(purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
        make = partial(_Decoder, decode, seed, zero_points)
        if purpose is not Purpose.ANSWERS:
            (dtype, group), (last_dtype, last_group) = formats[0], formats[-1]
            yield make(dtype, group, 3 * group + 17, (1025,))
            yield make(last_dtype, last_group, 8 * last_group, (513,))
            return
        # At these widths, weights of two group sizes may have tensors of the very same shapes.
        past_a_group = [group + 1 for _, group in formats]
        plans = [
            (dtype, group, columns, _TALL[:6] if columns != 4 * group else _TALL)
            for dtype, group in formats
            for columns in {1, 2, 16, 48, group - 1 or 1, group, 4 * group, 5 * group + 17, 1023, 1025, *past_a_group}
        ]
        yield from (make(*plan) for plan in sorted(plans, key=lambda plan: plan[2]))
        large = (*_LARGE, *[(4096, (28672,))] * (device.type == "cuda"))
        for number, (columns, rows) in enumerate(large):
            for dtype, group in formats if columns * rows[-1] < 1 << 20 else [formats[number * 5 % len(formats)]]:
                yield make(dtype, group, columns, rows)

    return subject_of(Contract("int4_dequantize", decode, domain), claims, known_failures, max_rows=1 << 17)


def random_weight(
    bits: Seeded, rows: int, columns: int, group_size: int, dtype: torch.dtype, zero_points: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Nibbles, scales and zeros. Scales have either sign and any exponent, and a few are zero."""
    shape, lot = (rows, -(-columns // group_size)), partial(bits.integers, 0, 31)
    usual = bits.floats(shape, dtype, (-10, -3), bits=exact_bits(dtype))
    extreme = bits.floats(shape, dtype, exponent_range(dtype), bits=exact_bits(dtype))
    scales = torch.where(lot(shape) < 8, extreme, usual)
    scales[lot(shape) == 0] *= 0  # keeps the sign
    zeros = bits.words(shape, torch.uint8) & 15
    # Some weights begin or end with uniform rows, which tempt a shortcut that looks at a sample.
    plain = [slice(0), slice(-(-rows // 2)), slice(rows // 2, None)][int(bits.integers(0, 2, ()))]
    if rows > 1:
        zeros[plain], scales[plain][:1] = 8, 1
    return random_nibbles(bits, rows, columns), scales, zeros if zero_points else None


@dataclass
class _Decoder(Scenario):
    decode: Callable[[PackedWeight], torch.Tensor]
    seed: int
    zero_points: bool
    dtype: torch.dtype
    group_size: int
    columns: int
    rows: Sequence[int]

    one_right_answer = True

    def __post_init__(self) -> None:
        self.name, self.max_rows = f"{SHORT_NAME[self.dtype]}-group{self.group_size}-K{self.columns}", self.rows[-1]

    def build(self, device: torch.device, place: Callable[[torch.Tensor], torch.Tensor]) -> Function:
        decode, columns, group_size = self.decode, self.columns, self.group_size
        return lambda codes, scales, zeros: decode(
            PackedWeight(codes, scales, (len(codes), columns), group_size, zeros)
        )

    def draw(self, rows: int, label: str = "", symmetric: bool = False) -> Case:
        bits, with_zeros = Seeded(self.seed, self.name, rows, label), self.zero_points and not symmetric
        nibbles, scales, zeros = random_weight(bits, rows, self.columns, self.group_size, self.dtype, with_zeros)
        expected = dense_weight(nibbles, scales, self.group_size, 8 if zeros is None else zeros)
        return Case((paired(nibbles), scales, zeros), expected, may_refuse=symmetric)

    def cases(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        for rows in self.rows:
            yield f"rows={rows}", partial(self.draw, rows)
        if self.zero_points:
            yield "no-zeros", partial(self.draw, min(17, self.max_rows), "", True)

    def name_of_input(self, number: int) -> str:
        return ("codes", "scales", "zeros")[number]

    def settle(self, output: torch.Tensor) -> torch.Tensor:
        return one_zero(output)
