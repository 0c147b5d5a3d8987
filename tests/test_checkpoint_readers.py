"""Foreign layouts are read without loss, and what cannot be read is named."""

import hashlib
import json

import pytest
import safetensors.torch
import torch

import quantizers
from commands import samebits
from quantizers import Quantized, parts_of, settings_of, write_checkpoint, write_model
from samebits import InputError, assert_same_bits, read_checkpoint
from samebits.core.bits.seeded import Seeded
from verifying import not_run, verified

LAYOUTS = ["gptq", "gptq_v2", "awq", "compressed-tensors"]
NAME = "model.layers.0.mlp.fc"


def any_weight(shuffled=False, rows=24, columns=160, group_size=64):
    """Every nibble and every zero point, scales of both signs, and a short last group."""
    bits, groups = Seeded("any weight"), torch.arange(columns) // group_size
    shape = (rows, int(groups.max()) + 1)
    zeros = (torch.arange(shape[0] * shape[1]) * 7 % 16).view(shape)
    groups = groups[bits.permutation(columns)] if shuffled else groups
    return Quantized(bits.integers(0, 15, (rows, columns)), bits.floats(shape, torch.float16, (-9, 2)), zeros, groups)


def is_sound(folder):
    """These few tensors are no model, so all checks must pass but that of the architecture."""
    result = verified(folder)
    return not result.failures and not_run(result) == ["the tensors fit the architecture"]


@pytest.mark.parametrize(("layout", "shuffled"), [(layout, layout != "awq") for layout in LAYOUTS] + [("gptq", False)])
def test_every_code_and_zero_point_is_read(tmp_path, layout, shuffled):
    weight = any_weight(shuffled)
    write_checkpoint(tmp_path, layout, 64, {NAME: weight}, {}, {})
    read = read_checkpoint(tmp_path)[NAME]
    assert_same_bits(read.dequantize(), weight.dense())
    assert_same_bits(read.packed.zeros, weight.zeros.to(torch.uint8))
    assert (read.order is not None) == shuffled
    assert is_sound(tmp_path)


def test_awq_packs_codes_0_to_7_as_0x75316420(tmp_path):
    parts = {
        "qweight": torch.tensor([[0x75316420]]).int(),
        "qzeros": torch.zeros(1, 1).int(),
        "scales": torch.ones(1, 8),
    }
    write_model(tmp_path, {f"a.{k}": v for k, v in parts.items()}, {"quantization_config": settings_of("awq", 1)})
    assert read_checkpoint(tmp_path)["a"].dequantize().flatten().tolist() == list(range(8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("strategy", "symmetric"),
    [("group", True), ("group", False), ("channel", True), ("channel", False), ("tensor", True)],
)
def test_agrees_with_compressed_tensors_on_its_own_files(tmp_path, strategy, symmetric, dtype):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    columns = 96 if strategy == "group" else 43  # the last word is not full, along N too
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(columns, 21, bias=False, dtype=dtype)}).requires_grad_(False)
    scheme = {
        "num_bits": 4,
        "strategy": strategy,
        "symmetric": symmetric,
        "group_size": 32 if strategy == "group" else None,
    }
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"g": {"targets": ["Linear"], "weights": scheme}})
    )
    bits, layer = Seeded("compressed"), model["fc"]
    layer.weight.copy_(bits.uniform(layer.weight.shape, dtype, bound=17))
    layer.weight_scale.copy_(bits.floats(layer.weight_scale.shape, dtype, (0, 0)).abs())
    layer.weight_zero_point.copy_(bits.integers(-8, 7, layer.weight_zero_point.shape) * (not symmetric))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    write_model(tmp_path, model.state_dict(), {})
    compressor.update_config(tmp_path)

    compressor.decompress_model(model)
    assert len(model["fc"].weight.unique()) > 14
    assert_same_bits(read_checkpoint(tmp_path)["fc"].dequantize(), model["fc"].weight.data)
    assert is_sound(tmp_path)


@pytest.mark.vllm
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "awq"])
def test_agrees_with_the_packing_code_of_vllm(tmp_path, layout):
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import scalar_types

    source = Seeded("vllm").uniform((256, 48), torch.float16) + 0.3 * Seeded("lean").uniform((1, 48), torch.float16)
    dense, nibbles, scales, zeros = quant_utils.quantize_weights(source, scalar_types.uint4, 64, zero_points=True)
    if layout == "awq":
        parts = {"qweight": quant_utils.awq_pack(nibbles, 4, 256, 48), "qzeros": quant_utils.awq_pack(zeros, 4, 4, 48)}
    else:
        order = Seeded("order").permutation(256)
        dense, stored_zeros = dense[order], zeros - int(layout == "gptq")
        parts = {"qweight": quant_utils.gptq_pack(nibbles[order], 4, 256, 48), "g_idx": (order // 64).int()}
        parts["qzeros"] = quant_utils.pack_cols(stored_zeros, 4, 4, 48)
    tensors = {f"fc.{name}": part for name, part in (parts | {"scales": scales}).items()}
    write_model(tmp_path, tensors, {"quantization_config": settings_of(layout, 64)})
    assert len(zeros.unique()) > 3
    assert_same_bits(read_checkpoint(tmp_path)["fc"].dequantize(), dense.T)


def with_element(tensor, value):
    changed = tensor.clone().contiguous()
    changed.view(-1)[1] = value
    return changed


DAMAGE = {
    "scales is missing": lambda parts: parts.pop("scales"),
    "qweight is missing": lambda parts: parts.pop("qweight"),
    "qzeros is torch.int32 [2, 3]": lambda parts: parts.update(qzeros=parts["qzeros"][:2]),
    "qweight is torch.int64": lambda parts: parts.update(qweight=parts["qweight"].long()),
    "do not fit 128 columns": lambda parts: parts.update(qweight=parts["qweight"][:16]),
    "not finite": lambda parts: parts.update(scales=with_element(parts["scales"], torch.nan)),
    "would not dequantize": lambda parts: parts.update(scales=with_element(parts["scales"], 60000)),
    "g_idx does not give": lambda parts: parts.update(g_idx=with_element(parts["g_idx"], 3)),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_broken_structure_fails(tmp_path, words):
    parts = parts_of("gptq", any_weight())
    DAMAGE[words](parts)
    write_model(tmp_path, {f"fc.{k}": v for k, v in parts.items()}, {"quantization_config": settings_of("gptq", 64)})
    (failure,) = verified(tmp_path).failures
    assert (failure.name, words in failure.message) == ("fc", True)


def test_a_mislabelled_gptq_version_shows_without_a_source(tmp_path):
    weight = quantizers.rounded(Seeded("w").uniform((8, 64), torch.float16), 64, symmetric=True)
    tensors = {f"fc.{name}": part for name, part in parts_of("gptq_v2", weight).items()}
    write_model(tmp_path, tensors, {"quantization_config": settings_of("gptq", 64) | {"sym": True}})
    assert "zero point off by one" in verified(tmp_path).failures[0].message


def test_truncated_missing_and_swapped_shards_fail(tmp_path):
    write_checkpoint(tmp_path, "gptq", 64, {NAME: any_weight()}, {}, {"num_hidden_layers": 2})
    assert "lack layer 1" in verified(tmp_path).failures[0].message
    first, second = (tmp_path / f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    (tmp_path / "model.safetensors").rename(first)
    assert "only 1 of 2 shards" in verified(tmp_path).failures[0].message
    parts = {f"model.layers.1.mlp.fc.{k}": v.contiguous() for k, v in parts_of("gptq", any_weight()).items()}
    safetensors.torch.save_file(parts, second)
    assert is_sound(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {f"{NAME}.scales": second.name, "model.layers.1.mlp.fc.scales": first.name}})
    )
    assert "swapped shards" in verified(tmp_path).failures[0].message
    second.write_bytes(second.read_bytes()[:-1])
    assert "truncated" in verified(tmp_path).failures[0].message


@pytest.mark.parametrize("kept_in", ["SHA256SUMS", "the name of a blob"])
def test_hashes_are_checked_where_there_are_any(tmp_path, kept_in):
    file = write_checkpoint(tmp_path, "awq", 64, {NAME: any_weight()}, {}, {}) / "model.safetensors"
    assert "it has no hashes" in verified(tmp_path).scope
    content = bytearray(file.read_bytes())
    digest = hashlib.sha256(content).hexdigest()
    if kept_in == "SHA256SUMS":
        (tmp_path / kept_in).write_text(f"\ufeff{digest.upper()} *model.safetensors\r\n")
    else:
        file.symlink_to(file.rename(tmp_path / digest))
    assert verified(tmp_path).facts["checkpoint"]["files_hashed"] == 1
    assert is_sound(tmp_path)
    content[-2] ^= 1
    file.write_bytes(content)
    assert [failure.group for failure in verified(tmp_path).failures] == ["hashes"]


UNSUPPORTED = {
    "bitsandbytes": {"quant_method": "bitsandbytes"},
    "fp8 in e5m2": {"quant_method": "fp8", "fmt": "e5m2"},
    "ModelOpt W4A8_AWQ": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
    "AutoRound mx_fp with 6 bits": {"quant_method": "auto-round", "bits": 6, "data_type": "mx_fp", "group_size": 32},
    "GPTQ with 3 bits": settings_of("gptq", 64) | {"bits": 3},
    "GPTQ with 2 bits": settings_of("gptq", 64) | {"dynamic": {"+:.*down_proj": {"bits": 2}}},
    "marlin": settings_of("marlin", 64),
    "gemv": settings_of("awq", 64) | {"version": "GEMV"},
    "nvfp4-pack-quantized": settings_of("compressed-tensors", 16) | {"format": "nvfp4-pack-quantized"},
    "cannot be understood": settings_of("gptq", "many"),
    "no quantization_config": None,
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_format_is_named(tmp_path, name):
    write_model(tmp_path, {"a.weight": torch.ones(2)}, {"quantization_config": UNSUPPORTED[name]})
    with pytest.raises(InputError, match=name):
        verified(tmp_path)


def test_the_command_refuses_it_with_exit_2(tmp_path):
    write_model(tmp_path / "model", {"a.weight": torch.ones(2)}, {"quantization_config": {"quant_method": "hqq"}})
    samebits(tmp_path, "verify", "model").assert_refused("unsupported format: hqq")


def test_settings_in_the_quantizers_own_file_are_found(tmp_path):
    weight = any_weight()
    write_model(tmp_path, {f"fc.{name}": part for name, part in parts_of("gptq", weight).items()}, {})
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 64, "desc_act": false}')
    assert_same_bits(read_checkpoint(tmp_path)["fc"].dequantize(), weight.dense())
