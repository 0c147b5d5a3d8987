"""torch's RMS norm and its activations."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F

from samebits import contracts
from samebits.harness.adapter import Adapter

_EVERY_DTYPE = {"dtypes": (torch.bfloat16, torch.float16, torch.float32)}
# The CPU's GELU is judged as transformers' own, which keeps `samebits card` short there.
_on_gpu = partial(Adapter, contracts.gated_activation, devices=["cuda"])

rms_norm = Adapter(
    contracts.rms_norm,
    lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    supports_on={"cuda": _EVERY_DTYPE},
)
silu = Adapter(contracts.gated_activation, lambda gate, up: F.silu(gate) * up)
gelu = _on_gpu(lambda gate, up: F.gelu(gate) * up, supports={"kind": "gelu"})
gelu_tanh = _on_gpu(lambda gate, up: F.gelu(gate, approximate="tanh") * up, supports={"kind": "gelu-tanh"})
