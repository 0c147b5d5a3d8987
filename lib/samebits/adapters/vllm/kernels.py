"""vLLM's INT4 kernels and its rejection sampler, in the form that the contracts take."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from samebits.adapters.gpus import why_not_hopper
from samebits.core.workers import Worker
from samebits.engine.launch import import_vllm
from samebits.inference.packed.reference import join_nibbles

Layer = Callable[[torch.Tensor], torch.Tensor]
_SECONDS_TO_LOAD = 600
_CANNOT_LOAD = ("unsupported toolchain", "UnsupportedPtxVersion", "no kernel image", "NoKernelImageForDevice")


def words_of(nibbles: torch.Tensor) -> torch.Tensor:
    """Returns int32 with eight nibbles of a row in each, the first one lowest."""
    return join_nibbles(nibbles.to(torch.uint8)).contiguous().flatten().view(torch.int32).view(len(nibbles), -1)


def marlin(codes: torch.Tensor, scales: torch.Tensor, group_size: int) -> Layer:
    import_vllm("cuda")
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    n, k = codes.shape
    weight = ops.gptq_marlin_repack(words_of(codes + 8).t().contiguous(), k, n, 4)
    tiled = marlin_utils.marlin_permute_scales(scales.t().contiguous(), k, n, group_size)
    workspace = marlin_utils.marlin_make_workspace_new(codes.device)
    return lambda x: ops.marlin_gemm(
        x, None, weight, None, tiled, None, None, workspace, scalar_types.uint4b8, len(x), n, k, use_fp32_reduce=True
    )


def machete(codes: torch.Tensor, scales: torch.Tensor, group_size: int, zeros: torch.Tensor | None = None) -> Layer:
    import_vllm("cuda")
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    kind = scalar_types.uint4b8 if zeros is None else scalar_types.uint4
    weight, by_group = (
        ops.machete_prepack_B(words_of(codes + 8).t(), scales.dtype, kind, scales.dtype),
        scales.t().contiguous(),
    )
    offsets = None if zeros is None else (-scales * (zeros + 8)).t().contiguous()
    return lambda x: ops.machete_mm(
        x, weight, kind, b_group_scales=by_group, b_group_zeros=offsets, b_group_size=group_size
    )


@cache
def why_unloadable(kernel: str) -> str | None:
    """Returns why this GPU or driver cannot load the kernel. Any other failure gives None, and is left to the checks.

    It is tried in a child, since a kernel that fails to load spoils the next CUDA call of its process.
    """
    if kernel == "machete" and (reason := why_not_hopper("cuda")):
        return reason
    with Worker(
        lambda _: ["-c", f"from {__name__} import try_loading; try_loading({kernel!r})"], _SECONDS_TO_LOAD
    ) as child:
        lines = child.output().splitlines() if child.wait() else []
    causes = [words for words in _CANNOT_LOAD if any(words in line for line in lines)]
    return f"this driver cannot load it: {causes[0]}" if causes else None


def verify_drafts(drafts: torch.Tensor, q: torch.Tensor, p: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    import_vllm(drafts.device.type)
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils as sampler

    if drafts.is_cpu:  # Triton's interpreter has no libdevice
        sampler.tldevice = SimpleNamespace(log1p=lambda x: sampler.tl.log(1 + x))

    (requests, depth), device = drafts.shape, drafts.device
    numbers, steps = (torch.arange(count, device=device, dtype=torch.int32) for count in (requests, depth + 1))
    emitted, counts = sampler.rejection_sample(
        target_logits=p.log().flatten(0, 1).contiguous(),
        draft_logits_cache=SimpleNamespace(values=q.log().contiguous(), row_mapping=None),
        draft_sampled=F.pad(drafts, (1, 0)).flatten(),  # each request starts with the token before its drafts
        cu_num_logits=F.pad(numbers + 1, (1, 0)) * (depth + 1),
        pos=steps.repeat(requests).long(),
        idx_mapping=numbers,
        expanded_idx_mapping=numbers.repeat_interleave(depth + 1),
        expanded_local_pos=steps.repeat(requests),
        temperature=torch.ones(requests, device=device),
        seed=torch.randint(1 << 62, (requests,), generator=generator, device=device),
        num_speculative_steps=depth,
    )
    return emitted.masked_fill(steps >= counts[:, None], -1)


def try_loading(kernel: str) -> None:
    ones = torch.ones(128, 128, dtype=torch.bfloat16, device="cuda")
    {"marlin": marlin, "machete": machete}[kernel](ones.to(torch.int8), ones[:, :1], 128)(ones).sum().item()
