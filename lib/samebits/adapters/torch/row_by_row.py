"""torch's RMS norm and its activations."""

from __future__ import annotations

import torch.nn.functional as F

from samebits import contracts
from samebits.harness.adapter import Adapter

rms_norm = Adapter(contracts.rms_norm, lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps))
silu = Adapter(contracts.gated_activation, lambda gate, up: F.silu(gate) * up)
