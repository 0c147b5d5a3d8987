import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits import assert_same_bits, find_difference
from samebits.core.bits.digest import tensor_digest
from samebits.core.bits.seeded import Seeded

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
EVERY_DTYPE = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED, key=str)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_every_dtype_in_any_layout(dtype):
    raw = Seeded("dtype").words((6, 10 * dtype.itemsize), torch.uint8)
    changed = raw.clone()
    changed[4, 7 * dtype.itemsize - 1] ^= 0x40
    expected, actual = raw.view(dtype), changed.view(dtype)
    assert_same_bits(raw.clone().view(dtype).t(), expected.t())
    assert_same_bits(actual[:, 1::2], expected[:, 1::2])
    assert_same_bits(actual[:0], expected[:0])
    assert_same_bits(actual[0, 0], expected[0, 0])
    assert "1 of 60 elements differ" in str(find_difference(actual, expected))
    assert find_difference(actual.t()[::2], expected.t()[::2]).samples[0].index == (3, 4)
    assert find_difference(actual[4, 6], expected[4, 6]).samples[0].index == ()


def test_the_message_gives_index_bits_value_and_distance():
    actual = torch.tensor([[1.0, 1.015625], [-0.0, 3.0]], dtype=torch.bfloat16)
    expected = torch.tensor([[1.0, 1.0], [0.0, 3.0]], dtype=torch.bfloat16)
    with pytest.raises(AssertionError) as caught:
        assert_same_bits(actual, expected, what="logits")
    assert str(caught.value).splitlines() == [
        "logits: 2 of 4 elements differ in bfloat16 [2, 2]",
        "  [0, 1]: actual 0x3f82 (1.015625), expected 0x3f80 (1.0), 2 ULP apart",
        "  [1, 0]: actual 0x8000 (-0.0), expected 0x0000 (0.0), 0 ULP apart",
    ]


def test_distance_crosses_zero_and_is_absent_for_nan():
    smallest = torch.tensor([1], dtype=torch.uint8).view(torch.float8_e4m3fn)
    negative = torch.tensor([0x82], dtype=torch.uint8).view(torch.float8_e4m3fn)
    assert "3 ULP" in str(find_difference(smallest, negative))
    assert "ULP" not in str(find_difference(torch.tensor(torch.nan), torch.tensor(1.0)))


@pytest.mark.parametrize(
    ("where", "pattern"),
    [
        (np.s_[-1], "only the last row"),
        (np.s_[:, 0], "only the first column"),
        (np.s_[:, 1::2], "only every second column, from 1 to 39"),
        (np.s_[::16], "only every 16th row, from 0 to 32"),
        (np.s_[:, 32:], "only within the last 8 columns"),
        (np.s_[4:8], "only within rows 4 to 7"),
        (np.s_[[3, 9]], "only rows 3 and 9"),
    ],
)
def test_patterns_of_place(where, pattern):
    expected = torch.zeros(33, 40, dtype=torch.int32)
    actual = expected.clone()
    actual[where] = 5
    assert find_difference(actual, expected).patterns == (pattern,)


@pytest.mark.parametrize(
    ("actual", "expected", "pattern"),
    [
        ([0x8000, 0], [0, 0x8000], "only signs of zero"),
        ([0x7FC1, 0xFFC0], [0x7FC0, 0x7FC0], "only NaN payloads"),
        ([0x7FC0, 0x7FC0], [0x3F80, 0], "actual is NaN wherever they differ"),
        ([0, 0], [0x3F80, 0x4000], "actual is zero wherever they differ"),
        ([0xBF80, 0x4000], [0x3F80, 0xC000], "only signs"),
        ([0x3F81, 0xBFFF], [0x3F80, 0xC000], "never more than 1 ULP"),
        ([0x3F81, 0x3F82], [0x3F80, 0x3F80], None),
    ],
)
def test_patterns_of_value(actual, expected, pattern):
    pair = [torch.tensor(bits, dtype=torch.uint16).view(torch.bfloat16) for bits in (actual, expected)]
    assert find_difference(*pair).patterns == ((pattern,) if pattern else ())


@given(st.lists(st.integers(1, 6), max_size=4), st.randoms(use_true_random=False))
def test_agrees_with_numpy_on_any_permuted_slice(shape, random):
    bits = Seeded(random.random())
    expected = bits.integers(0, 1, [2 * size for size in shape])
    order = random.sample(range(len(shape)), len(shape))
    expected = expected[(slice(None, None, 2),) * len(shape)].permute(order)
    actual = bits.integers(0, 1, expected.shape)
    places = np.argwhere(actual.numpy() != expected.numpy())
    difference = find_difference(actual, expected)
    assert (difference.count if difference else 0) == len(places)
    assert (tensor_digest(actual) == tensor_digest(expected)) == (not len(places))
    if difference:
        assert [list(sample.index) for sample in difference.samples] == places[:5].tolist()


def test_a_pattern_holds_across_pieces():
    expected = torch.zeros(3000, 3000, dtype=torch.int16)
    actual = expected.clone().t()
    actual[2::3, 7] = 1
    difference = find_difference(actual, expected)
    assert difference.count == 1000
    assert difference.patterns == ("only every third row, from 2 to 2999", "only column 7")


def test_more_than_two_to_the_31_elements():
    count = (1 << 31) + 5
    actual, expected = (torch.from_numpy(np.zeros(count, np.uint8)) for _ in range(2))  # untouched pages cost nothing
    actual[-2] = 9
    assert [sample.index for sample in find_difference(actual, expected).samples] == [(count - 2,)]


def test_lazy_conjugation_and_broadcasting_are_seen():
    values = torch.tensor([1 + 2j, 3 - 1j])
    assert find_difference(values.conj(), values).count == 2
    assert_same_bits(values.conj().imag, torch.tensor([-2.0, 1.0]))
    assert_same_bits(torch.ones(1).expand(3, 4), torch.nn.Parameter(torch.ones(3, 4)))


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors_include_their_scale():
    def quantized(value, scale):
        return torch.quantize_per_tensor(torch.tensor([value]), scale, 0, torch.qint8)

    assert_same_bits(quantized(1.0, 0.5), quantized(1.0, 0.5))
    assert find_difference(quantized(1.5, 0.5), quantized(1.0, 0.5)).count == 1
    assert "scale" in str(find_difference(quantized(2.0, 1.0), quantized(1.0, 0.5)))


def test_dtype_and_shape_count_even_when_empty():
    assert str(find_difference(torch.zeros(0), torch.zeros(0).int())) == "dtype differs: actual float32, expected int32"
    assert str(find_difference(torch.zeros(0, 2), torch.zeros(0, 3))) == "shape differs: actual [0, 2], expected [0, 3]"


@pytest.mark.parametrize("other", [[0.0], torch.zeros(1, device="meta"), torch.zeros(1).to_sparse()])
def test_what_holds_no_plain_bytes_is_refused(other):
    with pytest.raises(TypeError, match="actual"):
        assert_same_bits(other, torch.zeros(1))
