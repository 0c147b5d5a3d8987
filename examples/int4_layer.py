"""A contract supplies the inputs and the right answers; the file only adapts the kernel to it.

samebits check examples/int4_layer.py
"""

import torch.nn.functional as F

from samebits import contracts


def prepare(codes, scales, group_size):
    weight = codes * scales.repeat_interleave(group_size, dim=1)[:, : codes.shape[1]]
    return lambda x: F.linear(x.float(), weight.float()).to(x.dtype)


layer = contracts.int4_linear(prepare)
