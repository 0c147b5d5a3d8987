import subprocess
import sys

import numpy as np
import pytest
import torch

import oracles
from commands import ROOT, environment
from samebits import InputError, PackedLinear, PackedWeight, assert_same_bits, concat_rows, pack
from samebits.inference.packed.samples import awkward_weight, every_scale_and_code
from samebits.inference.packed.weight import WEIGHT_DTYPES
from samebits.jobs.suites.frozen import read_frozen, require_frozen


def test_a_row_worked_out_on_paper():
    packed = pack(torch.tensor([[7.0, -7.0, 0.5, 1.5, 0.0, 0.0, 0.0, 0.0, -3.5]]), group_size=4)
    assert packed.scales.tolist() == [[1.0, 0.0, 0.5]]
    assert packed.codes.tolist() == [[0x1F, 0xA8, 0x88, 0x88, 0x01]]
    assert packed.dequantize().tolist() == [[7, -7, 0, 2, 0, 0, 0, 0, -3.5]]
    assert (packed.shape, packed.group_size, packed.zeros) == ((1, 9), 4, None)


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
def test_the_frozen_digests_are_those_of_an_independent_implementation(dtype):
    frozen = read_frozen()
    for columns, group_size in [(512, 32), (512, 128), (301, 32), (50, 7)]:
        expected = oracles.pack(awkward_weight(96, columns, group_size, dtype), group_size)
        assert frozen[f"pack {dtype} [96, {columns}] group {group_size}"] == oracles.digest(*expected)
    scales = oracles.to_numpy(every_scale_and_code(dtype).scales)
    dense = (np.tile(np.arange(-8, 8, dtype=np.float32), 2) * scales.astype(np.float32)).astype(scales.dtype)
    assert frozen[f"dequantize {dtype}"] == oracles.digest(oracles.to_torch(dense, dtype))


def test_a_missing_frozen_digest_fails():
    with pytest.raises(AssertionError, match="missing"):
        require_frozen("new result", "0" * 64, read_frozen())


def test_a_transposed_weight_of_several_bands():
    weight = awkward_weight(131, 9000, 32, torch.bfloat16).t()
    packed = pack(weight)
    for actual, expected in zip(
        (packed.codes, packed.scales, packed.dequantize()), oracles.pack(weight, 32), strict=True
    ):
        assert_same_bits(actual, expected)


def test_zero_points_replace_the_8_and_survive_concatenation():
    codes, scales = torch.tensor([[0xF0]], dtype=torch.uint8), torch.tensor([[2.0]])
    shifted = PackedWeight(codes, scales, (1, 2), 32, torch.tensor([[3]], dtype=torch.uint8))
    assert concat_rows([shifted, PackedWeight(codes, scales, (1, 2), 32)]).dequantize().tolist() == [
        [-6, 24],
        [-16, 14],
    ]


@pytest.mark.parametrize(
    ("weight", "group_size", "cause"),
    [
        (torch.ones(4), 32, r"\[N, K\]"),
        (torch.ones(4, 0), 32, "one column"),
        (torch.ones(4, 4).double(), 32, "float64"),
        (torch.ones(4, 4), 0, "group_size"),
        (torch.ones(4, 4), 2.0, "group_size"),
    ],
)
def test_bad_arguments_are_refused(weight, group_size, cause):
    with pytest.raises(InputError, match=cause):
        pack(weight, group_size)


def test_parts_that_do_not_fit_are_refused():
    packed = pack(torch.ones(2, 64))
    with pytest.raises(InputError, match="scales"):
        PackedWeight(packed.codes, packed.scales[:, :1], (2, 64), 32)
    with pytest.raises(InputError, match="cannot split"):
        packed.split_rows([1])


INTERPRETED = """
import torch, oracles
from samebits import assert_same_bits
from samebits.core.bits.scan_kernel import differing_blocks
from samebits.inference.packed import kernels
from samebits.inference.packed.samples import awkward_weight

for dtype in (torch.float16, torch.float32):  # the interpreter does not round to bfloat16 as the GPU does
    for columns, group_size in [(1, 32), (47, 32), (256, 32), (50, 7), (1100, 200)]:
        weight = awkward_weight(10, columns, group_size, dtype)
        codes, scales = kernels.pack(weight, group_size)
        dense = kernels.dequantize(codes, scales, None, columns, group_size)
        for actual, expected in zip((codes, scales, dense), oracles.pack(weight, group_size)):
            assert_same_bits(actual, expected)

left = torch.zeros(40_001, dtype=torch.int8)
right = left.clone()
right[[5, 40_000]] = 1
assert differing_blocks(left, right).tolist() == [0, 2]
assert differing_blocks(left[8:-1], right[8:-1]).tolist() == []
"""


def test_the_triton_kernels_in_the_interpreter():
    here = __file__.rpartition("/")[0]
    subprocess.run([sys.executable, "-c", INTERPRETED], env=environment(TRITON_INTERPRET="1"), cwd=here, check=True)


def test_the_fused_kernel_in_the_interpreter():
    script = ROOT / "tests/interpreted_fused_kernel.py"
    subprocess.run([sys.executable, script], env=environment(TRITON_INTERPRET="1"), check=True)


def test_the_fused_mode_needs_a_gpu():
    with pytest.raises(InputError, match="NVIDIA GPU"):
        PackedLinear(pack(torch.ones(4, 32).half()), mode="fused")
    with pytest.raises(InputError, match="dequantize or fused"):
        PackedLinear(pack(torch.ones(4, 32).half()), mode="fast")
