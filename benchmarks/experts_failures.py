"""Shows, without samebits, the known failures of the adapters for routers and experts. It needs a GPU and vLLM."""

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.config import int4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts


def topk_sigmoid_under_low_biases() -> None:
    for experts in (60, 512, 513, 1000, 1024):
        for bias in (0.0, -1.25, -3.0):
            logits, weights = torch.linspace(-1, 1, experts)[None], torch.empty(1, 4)
            ids, sources = torch.empty(2, 1, 4, dtype=torch.int32)
            ops.topk_sigmoid(weights, ids, sources, logits, True, torch.full((experts,), bias))
            print(f"topk_sigmoid, the last 4 of {experts} are best, every bias is {bias}: ids {ids[0].tolist()}")


def grouped_topk_of_low_logits() -> None:
    for experts in (16, 256):
        for shift in (0, -12, -16, -20, -40):
            logits = torch.linspace(shift - 1, shift, experts)[None]
            weights, ids = ops.grouped_topk(logits, 8, 4, 2, True, 1.0, torch.zeros(experts), 1)
            scores = logits.double().sigmoid().gather(1, ids.long())
            right = (scores / scores.sum())[0].tolist()
            print(f"grouped_topk, {experts} logits up to {shift}: weights {weights[0].tolist()}, and should be {right}")


def grouped_topk_in_bfloat16() -> None:
    for experts, top_k in ((48, 16), (64, 16), (256, 8)):
        logits = torch.randn(64, experts).bfloat16()
        for given in (logits, logits.float()):
            weights, ids = ops.grouped_topk(given, 8, 4, top_k, True, 1.0, torch.zeros(experts), 1)
            scores = logits.double().sigmoid().gather(1, ids.long())
            error = (weights * scores.sum(dim=1, keepdim=True) / scores - 1).abs().max()
            print(f"grouped_topk, {top_k} of {experts}, the same logits as {given.dtype}: weights off by {error:.1e}")


def w4a16_twice() -> None:
    count, width, inner = 8, 2048, 512
    gate_up = torch.randint(256, (count, 2 * inner, width // 2), dtype=torch.uint8)
    down = torch.randint(256, (count, width, inner // 2), dtype=torch.uint8)
    scales = [torch.rand(*one.shape[:2], one.shape[2] // 64).bfloat16() / 64 for one in (gate_up, down)]
    quantization = int4_w4a16_moe_quant_config(*scales, block_shape=[0, 128])
    for tokens in (4, 64):
        x, (weights, ids) = torch.randn(tokens, width).bfloat16(), torch.rand(tokens, count).topk(2)
        first, *later = (
            fused_experts(x, gate_up, down, weights, ids.int(), quant_config=quantization) for _ in range(9)
        )
        differing = max(int((one != first).sum()) for one in later)
        print(
            f"W4A16 experts, {tokens} tokens: up to {differing} of {first.numel()} outputs differ between equal calls"
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    topk_sigmoid_under_low_biases()
    grouped_topk_of_low_logits()
    grouped_topk_in_bfloat16()
    w4a16_twice()
