"""GemLite's INT4 layer, with its autotuning off. It needs a GPU.

samebits check examples/gemlite_kernel.py
"""

import gemlite
import torch

from samebits import contracts

gemlite.set_autotune(False)


def prepare(codes, scales, group_size):
    n, k = codes.shape
    layer = gemlite.GemLiteLinear(4, group_size, k, n, gemlite.DType.BF16, gemlite.DType.BF16)
    layer.pack((codes + 8).to(torch.uint8), scales, torch.full_like(scales, 8))
    return layer


layer = contracts.int4_linear(prepare, group_sizes=(128,), multiple_of=(128, 256), accumulate="bf16")
