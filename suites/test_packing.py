"""Packing and dequantizing give the frozen bytes, and on a GPU the Triton kernels give the plain reference's."""

import pytest
import torch

import samebits
from samebits import PackedWeight, assert_same_bits
from samebits.core.bits.seeded import Seeded
from samebits.inference.packed import reference
from samebits.inference.packed.samples import awkward_weight, every_scale_and_code
from samebits.inference.packed.weight import WEIGHT_DTYPES

each_dtype = pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


@each_dtype
@pytest.mark.parametrize(("columns", "group_size"), [(512, 32), (512, 128), (301, 32), (50, 7)])
def test_frozen_packing(device, dtype, columns, group_size, frozen):
    packed = samebits.pack(awkward_weight(96, columns, group_size, dtype).to(device), group_size)
    frozen(f"pack {dtype} [96, {columns}] group {group_size}", packed.codes, packed.scales, packed.dequantize())


@each_dtype
def test_frozen_dequantizing_of_every_code_and_scale(device, dtype, frozen):
    frozen(f"dequantize {dtype}", every_scale_and_code(dtype).to(device).dequantize())


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize(
    ("rows", "columns", "group_size"),
    [(1, 1, 32), (3, 47, 32), (70_000, 8, 32), (5, 4099, 128), (33, 1000, 4096), (2048, 5632, 32), (4096, 4096, 128)],
)
def test_kernels_equal_the_reference(dtype, rows, columns, group_size):
    weight = awkward_weight(min(rows, 257), columns, group_size, dtype).cuda().repeat(-(-rows // 257), 1)[:rows]
    packed = samebits.pack(weight, group_size)
    codes, scales = reference.pack(weight, group_size)
    assert_same_bits(packed.codes, codes, what="codes")
    assert_same_bits(packed.scales, scales, what="scales")
    for zeros in (None, (Seeded("zeros").words(scales.shape, torch.uint8) & 15).cuda()):
        dense = PackedWeight(codes, scales, (rows, columns), group_size, zeros).dequantize()
        assert_same_bits(dense, reference.dequantize(codes, scales, zeros, columns, group_size), what="dense")


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [32768, 32769])
def test_kernels_reach_past_two_to_the_31_elements(columns):
    band = Seeded("large").uniform((16, columns), torch.bfloat16, device="cuda")
    weight = band.new_zeros(65536 + 16, columns)
    weight[-16:] = band
    packed = samebits.pack(weight)
    del weight
    expected = reference.dequantize(*reference.pack(band, 32), None, columns, 32)
    assert_same_bits(packed.dequantize()[-16:], expected)


@each_dtype
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(device, dtype, value):
    weight = torch.ones(4, 70, dtype=dtype, device=device)
    weight[2, 69] = value
    with pytest.raises(samebits.InputError, match="row 2, group 2"):
        samebits.pack(weight)


def test_a_weight_that_would_overflow_is_refused(device):
    # 65504 / 7 rounds up to 9360 in float16, and 7 * 9360 rounds to infinity.
    with pytest.raises(samebits.InputError, match="would not dequantize to a finite"):
        samebits.pack(torch.full((1, 32), 65504, dtype=torch.float16, device=device))
