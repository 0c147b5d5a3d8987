"""Any function can be a subject: say how to build it, how to make inputs for it, and what it computes.

samebits check examples/norm.py
"""

import torch

from samebits import Subject

norm = Subject(
    build=lambda device: torch.nn.RMSNorm(512, eps=1e-6, dtype=torch.bfloat16).to(device),
    inputs=lambda rows, generator: (torch.randn(rows, 512, generator=generator).bfloat16(),),
    formula=lambda x: x * (x.square().mean(dim=1, keepdim=True) + 1e-6).rsqrt(),
    claims={"batch-invariant"},
)
