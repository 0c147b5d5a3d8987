"""The gated delta rule of flash-linear-attention (FLA), chunked and recurrent, with its autotuning off."""

from __future__ import annotations

import sys
from functools import cache, partial
from types import ModuleType

import torch

from samebits import contracts
from samebits.harness.adapter import Adapter

Tensor = torch.Tensor


@cache
def _kernels() -> ModuleType:
    """Returns FLA's module with each kernel held to its first configuration. Tuning compiles dozens for each shape."""
    from fla.ops import gated_delta_rule
    from triton.runtime import Autotuner, KernelInterface

    for module in [module for name, module in sys.modules.items() if name.startswith("fla.ops.")]:
        for kernel in vars(module).values():
            while isinstance(kernel, KernelInterface):
                if isinstance(kernel, Autotuner):
                    kernel.configs = kernel.configs[:1]
                kernel = kernel.fn
    return gated_delta_rule


def step(kernel: str, *inputs: Tensor, **options: bool) -> Tensor:
    """FLA takes and returns one state for each request, so the slots are gathered and scattered here."""
    *tokens, states, slots, starts = inputs
    q, k, v, g, beta = (tensor[None] for tensor in tokens)
    before = states[slots.clamp(min=0)]
    outputs, after = getattr(_kernels(), kernel)(
        q, k, v, g=g, beta=beta, scale=1.0, initial_state=before, output_final_state=True, cu_seqlens=starts.long(),
        **options,
    )  # fmt: skip
    # A graph cannot leave padding out. So padding repeats a live request's write, or rewrites slot 0 as it was.
    source = torch.arange(len(slots), device=slots.device).where(slots >= 0, slots.argmax())
    states[slots[source].clamp(min=0)] = after[source].where(slots[source, None, None, None] >= 0, before[source])
    return outputs[0]


# Triton compiles its kernels for each choice of sizes.
_adapter = partial(
    Adapter,
    contracts.delta_rule,
    requires=["fla-core>=0.6.2"],
    devices=["cuda"],
    supports={"sizes": {"H": 2, "Dk": (32, 128), "Dv": (48, 128)}},
)
chunked = _adapter(partial(step, "chunk_gated_delta_rule"), claims={"batch-invariant"})
chunked_for_graphs = _adapter(partial(step, "chunk_gated_delta_rule", use_graph=True), claims={"graph"})
recurrent = _adapter(
    partial(step, "fused_recurrent_gated_delta_rule"), claims={"batch-invariant", "chunk-invariant", "graph"}
)
