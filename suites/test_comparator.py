"""Every other check rests on the comparator, so it must see one flipped bit anywhere, on this device."""

import pytest
import torch

from samebits import assert_same_bits, find_difference
from samebits.core.bits.seeded import Seeded

DTYPES = [
    torch.bool, torch.uint8, torch.int16, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16,
    torch.float16, torch.float32, torch.float64, torch.complex128,
]  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_flipped_bit_is_found(device, dtype):
    bits = Seeded("flips", dtype)
    for count, offset in [(1, 0), (7, 1), (8192, 0), (70_001, 3), (1 << 18, 0)]:
        raw = bits.words(((count + offset) * dtype.itemsize,), torch.uint8).to(device)
        copy = raw.clone()
        expected, actual = raw.view(dtype)[offset:], copy.view(dtype)[offset:]
        assert find_difference(actual, expected) is None
        for element in {0, count - 1, *bits.integers(0, count - 1, (3,)).tolist()}:
            bit = int(bits.integers(0, 8 * dtype.itemsize - 1, ()))
            byte = (offset + element) * dtype.itemsize + bit // 8
            copy[byte] ^= 1 << bit % 8
            difference = find_difference(actual, expected)
            (sample,) = difference.samples
            assert (difference.count, sample.index) == (1, (element,))
            assert sample.actual.bits ^ sample.expected.bits == 1 << bit
            copy[byte] = raw[byte]


def test_zeros_differ_by_sign_and_a_nan_equals_itself(device):
    values = torch.tensor([0.0, torch.nan], device=device)
    assert_same_bits(values.clone(), values)
    assert find_difference(-values[:1], values[:1]).patterns == ("only signs of zero",)


def test_strides_and_device_do_not_matter(device):
    expected = Seeded("strides").words((2100, 2100), torch.bfloat16)
    actual = expected.to(device).t().contiguous().t()
    assert_same_bits(actual, expected)
    assert_same_bits(expected[::2, 1::3], actual[::2, 1::3])
    actual.view(torch.int16)[-1, ::2] ^= 1
    difference = find_difference(actual, expected)
    assert difference.count == 1050
    assert difference.patterns[:2] == ("only the last row", "only every second column, from 0 to 2098")


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_elements_past_two_to_the_31_are_read(offset):
    count = (1 << 31) + 4096
    actual, expected = (torch.zeros(count + offset, dtype=torch.uint8, device="cuda")[offset:] for _ in range(2))
    assert find_difference(actual, expected) is None
    actual[-1] = 1
    assert [sample.index for sample in find_difference(actual, expected).samples] == [(count - 1,)]
