"""Small quantizers and checkpoint writers that share no code with samebits."""

import json
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Quantized:
    nibbles: torch.Tensor  # int64 [N, K], 0..15
    scales: torch.Tensor  # float16 [N, groups]
    zeros: torch.Tensor  # int64 [N, groups]
    groups: torch.Tensor  # int64 [K]

    def dense(self):
        """numpy rounds a float64 to float16 in one step."""
        exact = (self.nibbles - self.zeros[:, self.groups]).double() * self.scales[:, self.groups].double()
        return torch.from_numpy(exact.numpy().astype(np.float16))


def grid(block, symmetric, clip=1.0):
    low, high = clip * block.amin(dim=-1).clamp(max=0), clip * block.amax(dim=-1).clamp(min=0)
    scale = (2 * torch.maximum(-low, high) if symmetric else high - low).div(15).clamp(min=1e-7).half().float()
    return scale, torch.full_like(scale, 8) if symmetric else (-low / scale).round().clamp(0, 15)


def rounded(weight, group_size, symmetric=False, clip=1.0):
    blocks = weight.float().unflatten(1, (-1, group_size))
    scale, zero = grid(blocks, symmetric, clip)
    nibbles = (blocks / scale[..., None] + zero[..., None]).round().clamp(0, 15).flatten(1)
    return Quantized(nibbles.long(), scale.half(), zero.long(), torch.arange(weight.shape[1]) // group_size)


def gptq(weight, inputs, group_size):
    """Error compensation with activation order. Each group's grid is taken from the weights as they stand by then."""
    hessian = inputs.T @ inputs
    order = hessian.diag().argsort(descending=True)
    hessian = hessian[order][:, order] + 0.01 * hessian.diag().mean() * torch.eye(len(order))
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    left, nibbles, grids = weight.float().T[order].contiguous(), [], []
    for start in range(0, len(order), group_size):
        end = start + group_size
        grids.append(grid(left[start:end].T, symmetric=False))
        (scale, zero), block, errors = [part.numpy() for part in grids[-1]], left[start:end].numpy(), []
        for index, row in enumerate(spread[start:end, start:end].numpy()):
            nibbles.append(np.clip(np.rint(block[index] / scale + zero), 0, 15))
            errors.append((block[index] - (nibbles[-1] - zero) * scale) / row[index])
            block[index + 1 :] -= row[index + 1 :, None] * errors[-1]
        left[end:] -= spread[start:end, end:].T @ torch.from_numpy(np.stack(errors))
    scales, zeros = (torch.stack(part, dim=1) for part in zip(*grids, strict=True))
    places = order.argsort()
    return Quantized(
        torch.from_numpy(np.stack(nibbles)).T[:, places].long(), scales.half(), zeros.long(), places // group_size
    )


def awq_rescaled(state, magnitude, heads, shared_heads):
    """The same function, with each layer's columns multiplied by the root of `magnitude(module)`."""
    state = {name: tensor.float() for name, tensor in state.items()}
    feeders = {
        "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
        "self_attn.v_proj": ["self_attn.o_proj"],
        "mlp.up_proj": ["mlp.down_proj"],
    }
    for layer in [name.removesuffix("input_layernorm.weight") for name in state if "input_layernorm" in name]:
        for feeder, fed in feeders.items():
            by_row = by_column = (root := magnitude(layer + fed[0]).clamp(min=1e-4).sqrt()) / (
                root.max() * root.min()
            ).sqrt()
            if feeder.endswith("v_proj"):
                by_head = by_column.view(shared_heads, heads // shared_heads, -1).mean(dim=1, keepdim=True)
                by_row, by_column = by_head.flatten(), by_head.expand(-1, heads // shared_heads, -1).flatten()
            for name in (f"{layer}{feeder}.weight", f"{layer}{feeder}.bias"):
                if name in state:
                    state[name] = state[name] / (by_row if state[name].ndim == 1 else by_row[:, None])
            for name in fed:
                state[f"{layer}{name}.weight"] = state[f"{layer}{name}.weight"] * by_column
    return state


def words(nibbles, order=range(8)):
    """[A, 8 B] -> int32 [A, B]; nibble i of a word holds column order[i] of its eight."""
    eights = nibbles.numpy().astype(np.uint32).reshape(len(nibbles), -1, 8)
    packed = sum(eights[..., column] << np.uint32(4 * place) for place, column in enumerate(order))
    return torch.from_numpy(packed.view(np.int32))


def parts_of(layout, weight):
    if layout == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {
            "qweight": words(weight.nibbles.T, order),
            "qzeros": words(weight.zeros.T, order),
            "scales": weight.scales.T,
        }
    if layout == "compressed-tensors":
        return {
            "weight_packed": words(weight.nibbles), "weight_scale": weight.scales, "weight_g_idx": weight.groups.int(),
            "weight_zero_point": words(weight.zeros.T).T, "weight_shape": torch.tensor(weight.nibbles.shape),
        }  # fmt: skip
    zeros = (weight.zeros - int(layout == "gptq")) % 16
    return {
        "qweight": words(weight.nibbles).T, "qzeros": words(zeros.T), "scales": weight.scales.T,
        "g_idx": weight.groups.int(),
    }  # fmt: skip


def settings_of(layout, group_size):
    if layout == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    if layout == "compressed-tensors":
        strategy = "channel" if group_size == -1 else "group"
        scheme = {"num_bits": 4, "type": "int", "strategy": strategy, "group_size": group_size, "symmetric": False}
        return {"quant_method": layout, "format": "pack-quantized", "config_groups": {"all": {"weights": scheme}}}
    return {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": False, "checkpoint_format": layout}


def write_model(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    owned = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(owned, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_checkpoint(folder, layout, group_size, quantized, state, config):
    """`state` supplies whatever is not quantized."""
    tensors = {name: tensor.half() for name, tensor in state.items() if name.removesuffix(".weight") not in quantized}
    for module, weight in quantized.items():
        tensors |= {f"{module}.{name}": part for name, part in parts_of(layout, weight).items()}
    return write_model(folder, tensors, config | {"quantization_config": settings_of(layout, group_size)})


def projections(state):
    return {name.removesuffix(".weight"): tensor for name, tensor in state.items() if name.endswith("_proj.weight")}
