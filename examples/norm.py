"""Any function can be a subject: say how to build it, and how to make inputs for it.

samebits check examples/norm.py
"""

import torch

from samebits import Subject

norm = Subject(
    build=lambda device: torch.nn.RMSNorm(512, dtype=torch.bfloat16).to(device),
    inputs=lambda rows, generator: (torch.randn(rows, 512, generator=generator).bfloat16(),),
    claims={"batch-invariant"},
)
