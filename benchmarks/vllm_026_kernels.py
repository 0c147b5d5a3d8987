"""Marlin and Machete from vLLM 0.26.0, as peers for timing. Older drivers can load that release's kernels.

$VLLM_KERNELS names its library, vllm/_C_stable_libtorch.abi3.so.
"""

import os

import torch

torch.ops.load_library(os.environ["VLLM_KERNELS"])

# vLLM's id for unsigned 4-bit values with a bias of 8: the fields are its bit count, its bias and its kind of NaN.
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50


def words_along_k(codes):
    """int32 [N, K / 8], low nibble first."""
    nibbles = (codes + 8).to(torch.uint8)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)


def prepare_marlin(codes, scales, group_size):
    n, k = codes.shape
    no_order = codes.new_empty(0, dtype=torch.int32)
    weight = torch.ops._C.gptq_marlin_repack(words_along_k(codes).t().contiguous(), no_order, k, n, 4, False)
    # Marlin reads scales in tiles, and a weight with one group per row uses other tiles.
    tile = (8, 8, 1) if group_size < k else (4, 4, 2)
    tiled = scales.t().reshape(-1, *tile).transpose(1, 2).reshape(-1, n)
    workspace = codes.new_zeros(torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)
    unused, is_k_full, atomic_add, fp32_reduce, float_zeros = [None] * 5, True, False, True, False
    return lambda x: torch.ops._C.marlin_gemm(
        x, None, weight, None, tiled, *unused, workspace, UINT4B8, len(x), n, k,
        is_k_full, atomic_add, fp32_reduce, float_zeros,
    )  # fmt: skip


def prepare_machete(codes, scales, group_size):
    weight = torch.ops._C.machete_prepack_B(words_along_k(codes).t(), scales.dtype, UINT4B8, scales.dtype)
    by_group = scales.t().contiguous()
    return lambda x: torch.ops._C.machete_mm(x, weight, UINT4B8, None, by_group, None, group_size, None, None, None)
