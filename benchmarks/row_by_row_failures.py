"""Shows each known failure of the row-by-row adapters without samebits.

python benchmarks/row_by_row_failures.py vllm      # it needs a GPU
python benchmarks/row_by_row_failures.py torchao
"""

import sys

import torch


def show(what, actual, expected):
    print(f"{what}: {int((actual != expected).sum()):,} of {expected.numel():,} elements differ from a dense copy's")


def views_of(x):
    """Yields views that equal x, and whose last axis is not dense."""
    yield "every second column", x.repeat_interleave(2, dim=-1)[..., ::2]
    yield "transposed", x.transpose(0, -1).contiguous().transpose(0, -1)


def vllm():
    from vllm import _custom_ops as ops

    def random(*shape):
        return torch.randn(shape, device="cuda").bfloat16()

    def normalized(x):
        ops.fused_add_rms_norm(x, residual.clone(), weight, 1e-6)
        return x

    def rotated(x, positions):
        ops.rotary_embedding(positions, x, None, 64, table, True)
        return x

    x, residual, weight = random(16, 65), random(16, 65), random(65)
    for name, view in views_of(x):
        show(f"fused_add_rms_norm, x {name}", normalized(view), normalized(x.clone()))
    x, table, positions = random(16, 4, 64), random(16, 64), torch.arange(16, device="cuda")
    expected = rotated(x.clone(), positions)
    for name, view in views_of(x):
        show(f"rotary_embedding, x {name}", rotated(view, positions), expected)
    show("rotary_embedding, every second position", rotated(x.clone(), positions.repeat_interleave(2)[::2]), expected)


def torchao():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    x = torch.zeros(16, 64, dtype=torch.bfloat16)
    back = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize(x.dtype)
    print(f"zeros through NVFP4 with a global scale: {int(back.isnan().sum()):,} of {x.numel():,} elements are NaN")


if __name__ == "__main__":
    libraries = {"vllm": vllm, "torchao": torchao}
    if len(sys.argv) != 2 or sys.argv[1] not in libraries:
        sys.exit(__doc__)
    torch.manual_seed(0)
    libraries[sys.argv[1]]()
