"""vLLM's writers of the key-value cache."""

from __future__ import annotations

from functools import partial

import torch

from samebits import contracts
from samebits.engine.launch import import_vllm
from samebits.harness.adapter import Adapter
from samebits.harness.scenario import Function

Tensor = torch.Tensor


def _require_engine_layout(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Refuses the views that vLLM never makes. Its kernels do not take those strides, and could write out of bounds."""
    tokens_are_dense = k[:1].is_contiguous() and v[:1].is_contiguous() and slots.is_contiguous()
    if not (tokens_are_dense and k_cache.stride() == v_cache.stride() and k_cache.stride(3) == 1):
        raise ValueError("vLLM's cache writers take dense tokens and slots, and two caches of one layout")


def _format(cache: Tensor, *scales: Tensor | None) -> tuple[str | Tensor, ...]:
    """Returns vLLM's name for the cache's type, and then the scales, which it takes even where it ignores them."""
    given = (cache.new_ones(1, dtype=torch.float32) if scale is None else scale for scale in scales)
    return "fp8" if cache.element_size() == 1 else "auto", *given


def write_with_cuda(*tensors: Tensor, k_scale: Tensor | None = None, v_scale: Tensor | None = None) -> None:
    import_vllm("cuda")
    from vllm import _custom_ops as ops

    _require_engine_layout(*tensors)
    ops.reshape_and_cache_flash(*tensors, *_format(tensors[2], k_scale, v_scale))


def write_with_triton(*tensors: Tensor, k_scale: Tensor | None = None, v_scale: Tensor | None = None) -> None:
    import_vllm("cuda")
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    _require_engine_layout(*tensors)
    triton_reshape_and_cache_flash(*tensors, *_format(tensors[2], k_scale, v_scale))


def write_latents(*tensors: Tensor, k_scale: Tensor | None = None, v_scale: Tensor | None = None) -> None:
    """MLA has one cache, so the keys and the values each get a call, in which their last ninth is the rotary part."""
    import_vllm("cuda")
    from vllm import _custom_ops as ops

    _require_engine_layout(*tensors)
    k, v, k_cache, v_cache, slots = tensors
    for tokens, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        latent, rotary = tokens[:, 0].tensor_split([tokens.shape[2] * 8 // 9], dim=1)
        ops.concat_and_cache_mla(latent, rotary, cache[:, :, 0], slots, *_format(cache, scale))


def _writer(write: Function, **supports: object) -> Adapter:
    return Adapter(
        contracts.cache_write,
        write,
        requires=["vllm"],
        devices=["cuda"],
        supports={"dtypes": (torch.bfloat16, torch.float16), **supports},
        claims={"batch-invariant", "graph"},
    )


_cuda = partial(_writer, write_with_cuda, multiple_of={"D": 8})
# Triton compiles a kernel for each pair of sizes.
_triton = partial(_writer, write_with_triton, sizes={"H": (1, 2, 8, 40), "D": (32, 80, 128, 256)})
_latent = partial(_writer, write_latents, page_sizes=(64,), sizes={"H": 1, "D": (72, 576)})

cache_writer, fp8_cache_writer = _cuda(), _cuda(features=["fp8-cache"])
triton_cache_writer, triton_fp8_cache_writer = _triton(), _triton(features=["fp8-cache"])
latent_cache_writer, latent_fp8_cache_writer = _latent(), _latent(features=["fp8-cache"])
