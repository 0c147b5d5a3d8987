"""Fusing projections by rows changes no byte, at any width and group size."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits import InputError, assert_same_bits, concat_rows, pack
from samebits.inference.packed.samples import awkward_weight
from samebits.inference.packed.weight import WEIGHT_DTYPES


@st.composite
def shards(draw, at_least=1):
    """Dense weights of one width, often odd or with a short last group, and their group size."""
    columns, dtype = draw(st.integers(1, 150)), draw(st.sampled_from(WEIGHT_DTYPES))
    group_size = draw(st.sampled_from([1, 3, 32, 128]))
    heights = draw(st.lists(st.integers(0, 7), min_size=at_least, max_size=4))
    return [awkward_weight(rows, columns, group_size, dtype, draw(st.integers(0, 999))) for rows in heights], group_size


def packed_on(device, drawn):
    weights, group_size = drawn
    return [pack(weight.to(device), group_size) for weight in weights]


def assert_same_weight(actual, expected):
    assert (actual.shape, actual.group_size) == (expected.shape, expected.group_size)
    for actual_tensor, expected_tensor in zip(actual.tensors, expected.tensors, strict=True):
        assert_same_bits(actual_tensor, expected_tensor)


@given(drawn=shards())
def test_commutes_with_packing(device, drawn):
    weights, group_size = drawn
    assert_same_weight(concat_rows(packed_on(device, drawn)), pack(torch.cat(weights).to(device), group_size))


@given(drawn=shards())
def test_commutes_with_dequantizing(device, drawn):
    parts = packed_on(device, drawn)
    assert_same_bits(concat_rows(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


@given(drawn=shards(at_least=3))
def test_is_associative(device, drawn):
    first, second, *rest = packed_on(device, drawn)
    left = concat_rows([concat_rows([first, second]), *rest])
    assert_same_weight(left, concat_rows([first, concat_rows([second, *rest])]))


@given(drawn=shards())
def test_splits_back(device, drawn):
    parts = packed_on(device, drawn)
    for recovered, part in zip(concat_rows(parts).split_rows([part.shape[0] for part in parts]), parts, strict=True):
        assert_same_weight(recovered, part)
        assert_same_bits(recovered.dequantize(), part.dequantize())


@given(drawn=shards(), mixed=st.sampled_from(["widths", "dtypes", "group sizes", "devices"]), place=st.integers(0, 4))
def test_refuses_mixed_weights(device, drawn, mixed, place):
    parts = packed_on(device, drawn)
    columns, dtype, group_size = parts[0].shape[1], parts[0].dtype, parts[0].group_size
    if mixed == "dtypes":
        dtype = torch.float16 if dtype is torch.bfloat16 else torch.bfloat16
    # One more column or one more per group often leaves codes and scales with the shapes they had.
    weight = torch.ones(2, columns + (mixed == "widths"), dtype=dtype, device=device)
    odd_one = pack(weight, group_size + (mixed == "group sizes"))
    parts.insert(place, odd_one.to("cpu" if device == "cuda" else "meta") if mixed == "devices" else odd_one)
    with pytest.raises(InputError, match=f"mixed {mixed}"):
        concat_rows(parts)


@pytest.mark.cpu
def test_refuses_an_empty_list():
    with pytest.raises(InputError, match="at least one"):
        concat_rows([])
