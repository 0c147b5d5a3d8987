"""Small quantizers and checkpoint writers that share no code with samebits."""

import copy
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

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


SIZES = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": False}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass
class Model:
    """A checkpoint's tensors and config, to edit and to write."""

    tensors: dict
    config: dict

    @classmethod
    def read(cls, folder):
        return cls(
            safetensors.torch.load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        )

    def copy(self):
        return Model(dict(self.tensors), copy.deepcopy(self.config))

    def without(self, pattern):
        kept = {name: tensor for name, tensor in self.tensors.items() if not re.search(pattern, name)}
        assert len(kept) < len(self.tensors)
        return Model(kept, copy.deepcopy(self.config))

    def write(self, folder):
        return write_model(folder, self.tensors, self.config)


def tiny_model(architecture, *, stacked=False, **settings):
    """A seeded model as transformers saves it. Its rows, and its norms' elements, differ in size as trained ones do."""
    import transformers

    kind, generator = getattr(transformers, architecture), torch.Generator().manual_seed(0)
    model = kind(kind.config_class(**(settings if "text_config" in settings else SIZES | settings)))
    for name, weight in model.named_parameters():
        sizes = torch.randn(*weight.shape[: max(1, weight.ndim - 1)], generator=generator).mul(0.4).exp()
        is_norm = weight.ndim == 1 and "bias" not in name
        weight.data = (
            sizes
            if is_norm
            else 0.02
            * torch.randn(weight.shape, generator=generator)
            * sizes.view(*sizes.shape, *[1] * (weight.ndim > 1))
        )
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(folder, save_original_format=not stacked)
        return Model.read(Path(folder)).copy()


def compressor_of(preset):
    """Returns one of compressed-tensors' preset schemes, the name of its format, and the library's compressor."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    name = infer_module_format(torch.nn.Linear, scheme).value
    return scheme, name, BaseCompressor.get_value_from_registry(name)


def compressed_parts(weight, preset):
    """Rounds and packs a matrix with compressed-tensors' own code."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    (scheme, _, compressor), parts = compressor_of(preset), {}
    arguments, (height, width) = scheme.weights, weight.shape
    usual = (height if arguments.strategy == "tensor" else 1, arguments.group_size or width)
    rows, columns = arguments.block_structure or usual
    blocks = torch.nn.functional.pad(weight, (0, -width % columns, 0, -height % rows))
    blocks = blocks.unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
    if arguments.strategy == "tensor_group":
        parts["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    ends = (
        end.flatten() if arguments.strategy == "tensor" else end for end in (blocks.amin((1, 3)), blocks.amax((1, 3)))
    )
    parts["weight_scale"], parts["weight_zero_point"] = calculate_qparams(
        *ends, arguments, parts.get("weight_global_scale")
    )
    if scheme.input_activations and scheme.input_activations.dynamic is not True:
        parts["input_global_scale" if "weight_global_scale" in parts else "input_scale"] = torch.ones(1)
    return compressor.compress(parts | {"weight": weight}, scheme)


def compressed(model, preset="W4A16", dense="lm_head|embed|wte|wpe|vision|projector|router|gate$"):
    """Returns the model with every matrix quantized, except those whose name fits `dense`."""
    result, ignored = model.copy(), ["lm_head"]
    for name, weight in model.tensors.items():
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and name != module and re.search(dense, module):
            ignored.append(module)
        elif weight.ndim == 2 and name != module:
            del result.tensors[name]
            result.tensors |= {f"{module}.{part}": tensor for part, tensor in compressed_parts(weight, preset).items()}
    scheme, stored_as, _ = compressor_of(preset)
    result.config["quantization_config"] = {
        "quant_method": "compressed-tensors", "format": stored_as, "ignore": sorted(set(ignored)),
        "config_groups": {"group_0": scheme.model_dump(mode="json")}, "quantization_status": "compressed",
    }  # fmt: skip
    return result
