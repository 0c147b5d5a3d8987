"""Scaled matrices, and how the contracts build them."""

import pytest
import torch

from samebits import InputError, Scaled
from samebits.contracts._quantized_formats import FORMATS
from samebits.core.bits.seeded import Seeded, powers_of_two


def test_fp4_codes_have_the_values_of_e2m1():
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    numbers = torch.tensor([magnitudes + [-0.0] + [-one for one in magnitudes[1:]]])
    codes = FORMATS["mxfp4"].stored(numbers)
    assert codes.tolist() == [list(range(16))]
    assert Scaled(codes, torch.ones(1, 1), (1, 16)).dequantize().view(torch.int32).equal(numbers.view(torch.int32))


@pytest.mark.parametrize("name", FORMATS)
def test_a_stack_is_built_from_small_integers_in_every_format(name):
    form, bits, shape = FORMATS[name], Seeded(name), (3, 130, 161)
    numbers, scales = bits.integers(-4, 4, shape), powers_of_two(bits.integers(-6, 8, form.scales_shape(shape)))
    stack = form.scaled(numbers, scales, torch.tensor([1.0, 2.0, 0.5]))
    assert form.can_store(scales).all()
    dense, (height, width) = stack.dequantize(), stack.block
    for e, n, k in [(0, 0, 0), (1, 129, 160), (2, 127, 128), (2, 128, 31), (1, 64, 16)]:
        expected = numbers[e, n, k] * scales[e, n // height, k // width] * [1, 2, 0.5][e]
        assert dense[e, n, k] == stack[e].dequantize()[n, k] == expected


def test_a_stack_takes_one_global_scale_or_one_for_each_matrix():
    values, scales = torch.ones(3, 2, 2, dtype=torch.int8), torch.ones(3, 1, 1)
    assert Scaled(values, scales, (2, 2), 0.5).global_scale.tolist() == [0.5] * 3
    with pytest.raises(InputError, match="one number for each matrix"):
        Scaled(values, scales, (2, 2), torch.ones(2))
    with pytest.raises(InputError, match="only a stack"):
        Scaled(values, scales, (2, 2))[0][0]
