"""A packed layer gives the bytes of the dense layer that holds its dequantized weight, however it is called."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from samebits import PackedLinear, PackedWeight, assert_same_bits, in_loop, pack
from samebits.core.bits.seeded import Seeded
from samebits.inference.packed import reference
from samebits.inference.packed.weight import WEIGHT_DTYPES

LOOPS = 3


def packed_and_dense(device, shape, dtype=torch.bfloat16, label=""):
    packed = pack(Seeded("dispatch", label).uniform(shape, dtype, bound=0.1, device=device))
    return packed, reference.dequantize(packed.codes, packed.scales, None, shape[1], packed.group_size)


@pytest.fixture
def looped(device):
    """A layer with a weight for each loop, and those weights in dense form."""
    packed, dense = zip(*(packed_and_dense(device, (192, 256), label=loop) for loop in range(LOOPS)), strict=True)
    return PackedLinear(packed), dense


def activations(device, rows, label=""):
    return Seeded("activations", label).uniform((rows, 256), torch.bfloat16, device=device)


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(7, 45), (576, 1536)], ids=["odd", "even"])
def test_equals_the_dense_layer(device, dtype, shape):
    packed, dense = packed_and_dense(device, shape, dtype)
    bits = Seeded("inputs")
    for bias in (None, bits.uniform(shape[:1], dtype, device=device)):
        for leading in [(), (0,), (1,), (16,), (3, 43)]:
            x = bits.uniform((*leading, shape[1]), dtype, device=device)
            assert_same_bits(PackedLinear(packed, bias)(x), F.linear(x, dense, bias), what=f"input {list(x.shape)}")


def test_threads_in_different_loops_keep_their_own_weights(device, looped):
    layer, dense = looped
    x, all_inside = activations(device, 4), threading.Barrier(LOOPS)

    def work(loop):
        with in_loop(loop):
            all_inside.wait(timeout=60)
            return [layer(x) for _ in range(50)]

    with ThreadPoolExecutor(LOOPS) as pool:
        for loop, outputs in enumerate(pool.map(work, range(LOOPS))):
            for output in outputs:
                assert_same_bits(output, F.linear(x, dense[loop]), what=f"loop {loop}")


def through_every_loop(layer, x):
    outputs = []
    for loop in range(LOOPS):
        with in_loop(loop):
            outputs.append(layer(x))
    return outputs


def test_compiles_as_one_graph(device, looped):
    layer, dense = looped
    compiled = torch.compile(through_every_loop, fullgraph=True)
    for rows in (1, 5, 16):
        x = activations(device, rows)
        for loop, output in enumerate(compiled(layer, x)):
            assert_same_bits(output, F.linear(x, dense[loop]), what=f"{rows} rows, loop {loop}")


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_graph_replay_follows_its_input(device, looped):
    layer, dense = looped
    x, graph = activations(device, 16), torch.cuda.CUDAGraph()
    through_every_loop(layer, x)
    with torch.cuda.graph(graph):
        outputs = through_every_loop(layer, x)
    for label in ("first", "second", "first"):
        x.copy_(activations(device, 16, label))
        graph.replay()
        for loop, output in enumerate(outputs):
            assert_same_bits(output, F.linear(x, dense[loop]), what=f"{label} input, loop {loop}")


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_fused_mode_with_bias_scaling_and_loops(compiled, record):
    """Exact inputs, so that float64 gives the right bytes."""
    bits, shape = Seeded("fused"), (70, 328)

    def variant():
        scales = bits.floats((shape[0], 6), torch.bfloat16, (-3, -2), bits=1)
        return PackedWeight(bits.words((shape[0], shape[1] // 2), torch.uint8), scales, shape, 64).to("cuda")

    weights, bias = [variant(), variant()], bits.integers(-9, 9, shape[:1]).cuda().bfloat16()
    scalings = [bits.floats(shape[1:], torch.bfloat16, (-1, 1), bits=1).abs().cuda() for _ in weights]
    layer, x = (
        PackedLinear(weights, bias, scalings, mode="fused"),
        bits.integers(-4, 4, (2, 5, shape[1])).cuda().bfloat16(),
    )
    function = torch.compile(layer, fullgraph=True) if compiled else layer
    for loop in (1, 0):
        exact = (x * scalings[loop]).double() @ weights[loop].dequantize().double().T + bias
        with in_loop(loop):
            assert_same_bits(function(x), exact.bfloat16())
    record(mode=layer.mode)
