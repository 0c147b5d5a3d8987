"""Packed dispatch beside dequantizing in plain torch, and beside the dense layer, in bfloat16 with groups of 32."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from samebits import PackedLinear, PackedWeight, assert_same_bits, concat_rows, pack
from samebits.core.bits.seeded import Seeded
from samebits.core.timing import GraphTimer, copies_to_outgrow_the_cache
from samebits.inference.packed import reference

# Ouro-1.4B's four projection groups, then gate_up and down of an 8B Llama.
SHAPES = [(2048, 2048), (6144, 2048), (11264, 2048), (2048, 5632), (28672, 4096), (4096, 14336)]


def plain_dequantize(weight):
    return reference.dequantize(weight.codes, weight.scales, None, weight.shape[1], weight.group_size)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 2048])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"{shape[0]}x{shape[1]}")
def test_dispatch(shape, rows, race):
    x = Seeded("activations").uniform((rows, shape[1]), torch.bfloat16, device="cuda")
    weight = pack(Seeded("weight").uniform((512, shape[1]), torch.bfloat16, bound=0.05, device="cuda"))
    weight = concat_rows([weight] * (shape[0] // 512))
    copies = [concat_rows([weight]) for _ in range(copies_to_outgrow_the_cache(weight.nbytes))]

    ours = GraphTimer([partial(PackedLinear(copy), x) for copy in copies])
    peers = {"dense linear": GraphTimer([partial(F.linear, x, plain_dequantize(copy)) for copy in copies])}
    if rows <= 16:
        plain = [lambda copy=copy: F.linear(x, plain_dequantize(copy)) for copy in copies]
        peers["plain torch dequantize + linear"] = GraphTimer(plain)
    race(f"dispatch at {'1 and 16' if rows <= 16 else '2,048'} rows", ours, peers)
    assert_same_bits(ours.last_output, peers["dense linear"].last_output)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 2048])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"{shape[0]}x{shape[1]}")
def test_fused_mode(shape, rows, race, record):
    """Exact inputs, on which it must equal the dense layer."""
    bits = Seeded("fused")
    x = bits.integers(-4, 4, (rows, shape[1])).cuda().bfloat16()
    codes = bits.words((512, shape[1] // 2), torch.uint8)
    scales = bits.floats((512, shape[1] // 32), torch.bfloat16, (-6, -5), bits=1)
    weight = concat_rows([PackedWeight(codes, scales, (512, shape[1]), 32).to("cuda")] * (shape[0] // 512))
    copies, dense = range(copies_to_outgrow_the_cache(weight.nbytes)), plain_dequantize(weight)

    ours = GraphTimer([partial(PackedLinear(weight, mode="fused"), x) for _ in copies])
    peer = GraphTimer([partial(F.linear, x, dense.clone()) for _ in copies])
    race(f"fused mode at {'1 and 16' if rows <= 16 else '2,048'} rows", ours, {"dense linear": peer})
    assert_same_bits(ours.last_output, F.linear(x.float(), dense.float()).bfloat16())
    record(mode="fused")
