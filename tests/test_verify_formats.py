"""FP8, INT8 and FP4 are read as their publishers read them, sound samples pass, and planted faults fail by name."""

import json
import shutil
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import quantizers
from quantizers import Model, compressed, compressed_parts, compressor_of, tiny_model
from samebits import InputError, Verdict, assert_same_bits, read_checkpoint
from samebits.core.bits.seeded import Seeded
from samebits.inference.checkpoints.grids import FP4, FP8
from samebits.inference.scaled import Scaled
from verifying import STORED, assert_fails, causes, llama, verified

PRESETS = [
    "W4A16",
    "W4A16_ASYM",
    "W4AFP8",
    "W8A16",
    "W8A8",
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "NVFP4",
    "MXFP4",
    "MXFP8",
]
SAMPLES = sorted(path.name for path in STORED.glob("*-*"))
Q, UP, DOWN = (f"model.layers.0.{name}_proj" for name in ("self_attn.q", "mlp.up", "mlp.down"))


@pytest.mark.parametrize(("grid", "oracle"), [(FP8, ml_dtypes.float8_e4m3fn), (FP4, ml_dtypes.float4_e2m1fn)])
def test_every_float_code_is_what_ml_dtypes_says(grid, oracle):
    codes = np.array([[code for code in range(2**grid.bits) if code & 0x7F != 0x7F]], np.uint8)
    expected, codes = torch.from_numpy(codes.view(oracle).astype(np.float32)), torch.from_numpy(codes)
    assert_same_bits(grid.levels(codes), expected)
    values = codes.view(torch.float8_e4m3fn) if grid is FP8 else codes
    assert_same_bits(Scaled(values, torch.ones(1, 1), (1, 256)).dequantize(), expected)


def test_both_scales_of_a_scaled_multiply_and_its_last_blocks_may_be_short():
    values, scales = (
        torch.tensor([[1, 2, 3], [4, 5, 6], [7, 8, -9]], dtype=torch.int8),
        torch.tensor([[1.0, 2], [4, 8]]),
    )
    assert Scaled(values, scales, (2, 2), 0.5).dequantize().tolist() == [[0.5, 1, 3], [2, 2.5, 6], [14, 16, -36]]
    for wrong in ((values.float(), scales, (2, 2)), (values, scales.half(), (2, 2)), (values, scales, (1, 2))):
        with pytest.raises(InputError, match="must be"):
            Scaled(*wrong)


@pytest.mark.parametrize("preset", PRESETS)
def test_weights_are_those_that_compressed_tensors_decompresses(tmp_path, preset):
    dense = Seeded(preset).uniform((200, 256), torch.float32) * Seeded("rows").floats((200, 1), torch.float32, (-4, 0))
    scheme, _, compressor = compressor_of(preset)
    expected = compressor.decompress(compressed_parts(dense, preset), scheme)["weight"]
    weight = read_checkpoint(compressed(Model({"fc.weight": dense}, {}), preset).write(tmp_path))["fc"]
    assert torch.equal(weight.scaled.dequantize(), weight.dequantize())
    if preset == "NVFP4":  # the library divides in bfloat16
        torch.testing.assert_close(weight.dequantize(), expected.float(), rtol=2**-7, atol=0)
    else:
        assert torch.equal(weight.dequantize().to(expected.dtype), expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_scheme_passes_as_plain_rounding(preset):
    result = verified(llama(preset), llama())
    assert result
    assert [outcome.facts["rounded"] for outcome in result.outcomes if "rounded" in outcome.facts] == [True] * 14


def block_fp8(model, scale_fmt="float"):
    """DeepSeek's and Qwen's format, written by transformers' own quantizer, which also gives its way back."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings, result = FineGrainedFP8Config(weight_block_size=(64, 64), scale_fmt=scale_fmt), model.copy()
    writer = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    result.tensors |= writer.convert({name: [t] for name, t in model.tensors.items() if "_proj" in name})
    result.config["quantization_config"] = json.loads(settings.to_json_string(use_diff=False))
    return result


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_weight_scale_inv_multiplies(tmp_path, scale_fmt):
    model = block_fp8(llama(), scale_fmt)
    values, scales = (model.tensors[f"{DOWN}.{part}"].float() for part in ("weight", "weight_scale_inv"))
    assert torch.equal(
        read_checkpoint(model.write(tmp_path))[DOWN].dequantize(), values * scales.kron(torch.ones(64, 64))
    )
    assert verified(tmp_path, llama())


def gpt_oss():
    """Returns the dense model, and one whose stacked experts are in MXFP4, as gpt-oss is published."""
    dense = tiny_model("GptOssForCausalLM", intermediate_size=128, num_local_experts=3, num_experts_per_tok=2)
    model = dense.without(r"experts\.\w+_proj$")
    for name in dense.tensors.keys() - model.tensors.keys():
        parts = [compressed_parts(expert.T.contiguous(), "MXFP4A16") for expert in dense.tensors[name]]
        model.tensors[f"{name}_blocks"] = torch.stack([part["weight_packed"] for part in parts]).unflatten(2, (-1, 16))
        model.tensors[f"{name}_scales"] = torch.stack([part["weight_scale"] for part in parts])
    excluded = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    model.config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": excluded}
    return dense, model


def test_the_stacked_experts_of_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (dense, model), experts = gpt_oss(), "model.layers.1.mlp.experts"
    blocks, scales = f"{experts}.gate_up_proj_blocks", f"{experts}.gate_up_proj_scales"
    gate_up = convert_moe_packed_tensors(model.tensors[blocks], model.tensors[scales], dtype=torch.float32)[2]
    read = read_checkpoint(model.write(tmp_path))
    assert torch.equal(read[f"{experts}.2.gate_proj"].dequantize(), gate_up[:, 0::2].T)
    assert torch.equal(read[f"{experts}.2.up_proj"].dequantize(), gate_up[:, 1::2].T)
    assert verified(model)
    assert verified(model, dense)

    def with_expert_1(name, change):
        edited = model.copy()
        edited.tensors[name] = torch.stack([change(t) if n == 1 else t for n, t in enumerate(model.tensors[name])])
        return causes(verified(edited, dense))

    both = [f"{experts}.1.gate_proj", f"{experts}.1.up_proj"]
    assert with_expert_1(blocks, swapped_nibbles) == dict.fromkeys(both, "nibble order")
    assert with_expert_1(scales, lambda t: t + 1) == dict.fromkeys(both, "wrong exponent bias")
    assert list(with_expert_1(f"{experts}.down_proj_bias", lambda t: 2 * t)) == [f"{experts}.1.down_proj.bias"]
    assert_fails(verified(model.without(scales)), "scales is missing")
    model.tensors |= {name: model.tensors[name][:2] for name in (blocks, scales)}
    assert_fails(verified(model), f"lack {experts}.2.gate_proj")


def swapped_nibbles(packed):
    stored = packed.view(torch.uint8)
    return (stored << 4 | stored >> 4).view(packed.dtype)


def as_bytes(change):
    return lambda tensor: change(tensor.view(torch.uint8)).view(tensor.dtype)


def through_float(change):
    return lambda tensor: change(tensor.float()).to(tensor.dtype)


def put(place, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor[place] = value(tensor[place])
        return tensor

    return change


def garbage(codes):
    return Seeded("garbage").integers(0, 0x7E, codes.shape).to(torch.uint8)


# The scheme, the part, its change, and the likely cause.
FAULTS = [
    *(
        (preset, "weight_scale", torch.reciprocal, "inverted scale")
        for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8")
    ),
    ("NVFP4", "weight_global_scale", torch.reciprocal, "inverted scale"),
    ("NVFP4", "weight_global_scale", torch.ones_like, "lost global scale"),
    ("NVFP4", "weight_global_scale", lambda scale: 1.6 * scale, "collapsed global scale"),
    ("NVFP4", "weight_global_scale", lambda scale: 1.08 * scale, "collapsed global scale"),
    ("FP8", "weight_scale", lambda scale: 1.5 * scale, "collapsed global scale"),
    *((preset, "weight_packed", swapped_nibbles, "nibble order") for preset in ("NVFP4", "MXFP4")),
    *((preset, "weight_scale", lambda scales: scales - 1, "wrong exponent bias") for preset in ("MXFP4", "MXFP8")),
    ("FP8_DYNAMIC", "weight", through_float(lambda values: values / 2), "wrong exponent bias"),
    *((preset, "weight_scale", as_bytes(lambda s: s.roll(1, 1)), "shifted scales") for preset in ("NVFP4", "MXFP4")),
    *((preset, "weight_scale", lambda s: s.roll(1, 0), "shifted scales") for preset in ("FP8_DYNAMIC", "W8A8")),
    ("W8A16", "weight_packed", as_bytes(lambda codes: codes ^ 0x80), "signed bytes"),
]


@pytest.mark.parametrize("module", [Q, UP, DOWN])
@pytest.mark.parametrize(("preset", "part", "change", "cause"), FAULTS, ids=[f"{f[0]}-{f[1]}-{f[3]}" for f in FAULTS])
def test_a_planted_fault_is_named_and_nothing_else_is_accused(preset, part, change, cause, module):
    model = llama(preset).copy()
    model.tensors[f"{module}.{part}"] = change(model.tensors[f"{module}.{part}"])
    assert causes(verified(model, llama())) == {module: cause}


DAMAGE = {
    "one flipped exponent bit": ("FP8_BLOCK", "weight", as_bytes(put((5, slice(3)), lambda code: code ^ 0x20))),
    "one flipped bit in INT8": ("W8A8", "weight", as_bytes(put((5, 7), lambda code: code ^ 4))),
    "flipped signs in FP4": ("NVFP4", "weight_packed", put((5, slice(2)), lambda code: code ^ 0x88)),
    "one doubled E8M0 scale": ("MXFP4", "weight_scale", put((5, 1), lambda scale: scale + 1)),
    "a global scale 4% off": ("NVFP4", "weight_global_scale", lambda scale: 1.04 * scale),
    "FP8 that is truncated": ("FP8_DYNAMIC", "weight", as_bytes(lambda codes: codes & 0xFE)),
    "a zeroed block": ("FP8_BLOCK", "weight_scale", put((0, 1), lambda scale: 0)),
    "zeroed rows": ("FP8", "weight", as_bytes(put(slice(8, 12), lambda codes: 0))),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_without_a_name_fails_too(name):
    (preset, part, change), model = DAMAGE[name], llama(DAMAGE[name][0]).copy()
    model.tensors[f"{DOWN}.{part}"] = change(model.tensors[f"{DOWN}.{part}"])
    assert list(causes(verified(model, llama()))) == [DOWN], preset


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W8A8"])
def test_scales_so_small_that_eight_bits_saturate(preset):
    clipped, weight = llama().copy(), llama().tensors[f"{DOWN}.weight"]
    limit = weight.abs().amax(dim=1, keepdim=True) / 2.5
    clipped.tensors[f"{DOWN}.weight"] = weight.clamp(-limit, limit)
    assert list(causes(verified(compressed(clipped, preset), llama()))) == [DOWN]


@pytest.mark.parametrize("preset", PRESETS)
def test_dead_rows_and_outliers_are_sound(preset):
    source = llama().copy()
    for module in (Q, UP, DOWN):
        weight = source.tensors[f"{module}.weight"].clone()
        for number, factor in enumerate([0, 1e-20, 1e-7, 1e-4, 1e-2]):
            weight[8 * number : 8 * number + 8] *= factor
        weight[70, 3] = 1.5
        source.tensors[f"{module}.weight"] = weight
    assert verified(compressed(source, preset), source)


SEEN_WITHOUT_A_SOURCE = [
    *((preset, "weight_scale", as_bytes(torch.zeros_like), "scales are zero") for preset in PRESETS if preset != "FP8"),
    ("W4A16", "weight_scale", put(slice(100), lambda scales: 0), "most of its scales are zero"),
    ("FP8_DYNAMIC", "weight", as_bytes(put((3, 3), lambda code: 0x7F)), "NaN"),
    ("FP8_BLOCK", "weight", as_bytes(put((3, 3), lambda code: 0xFF)), "NaN"),
    ("MXFP4", "weight_scale", put((3, 3), lambda scale: 255), "not finite"),
    ("NVFP4", "weight_scale", as_bytes(put((3, 3), lambda scale: 0x7F)), "not finite"),
    ("NVFP4", "weight_scale", as_bytes(put((3, 3), lambda scale: scale | 0x80)), "negative"),
    ("NVFP4", "weight_global_scale", torch.zeros_like, "finite and positive"),
    ("NVFP4", "weight_global_scale", torch.ones_like, "lost global scale"),
    ("NVFP4", "weight_global_scale", None, "lost global scale"),
    ("NVFP4", "input_global_scale", None, "input_global_scale is missing"),
    ("FP8_BLOCK", "weight_scale", torch.reciprocal, "inverted scale"),
    ("FP8_BLOCK", "weight_scale", torch.t, "weight_scale is torch.bfloat16 [2, 1]"),
    ("FP8_DYNAMIC", "weight_scale", None, "weight_scale is missing"),
    ("FP8_DYNAMIC", "weight", lambda values: values.bfloat16(), "must be torch.float8_e4m3fn"),
    ("W4AFP8", "weight", put((3, 3), lambda value: 8), "do not fit 4 bits"),
    ("FP8", "input_scale", None, "input_scale is missing"),
    *(
        ("FP8", "input_scale", lambda scale, bad=bad: bad * scale, "finite and positive")
        for bad in (0, -1, torch.nan, torch.inf)
    ),
]


@pytest.mark.parametrize(("preset", "part", "change", "words"), SEEN_WITHOUT_A_SOURCE)
def test_what_shows_without_a_source(preset, part, change, words):
    model = llama(preset).copy()
    stored = model.tensors.pop(f"{DOWN}.{part}")
    if change:
        model.tensors[f"{DOWN}.{part}"] = change(stored)
    assert_fails(verified(model), words, DOWN)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SAMPLES)
def test_what_the_real_quantizers_wrote_passes_and_fails_once_it_is_damaged(name, device):
    source = STORED / name.partition("-")[0]
    assert verified(STORED / name)
    assert verified(STORED / name, source, device=device)
    model, damaged = Model.read(STORED / name), set()
    for module in read_checkpoint(STORED / name):
        key = next(
            key for part in ("qweight", "weight_packed", "weight") if (key := f"{module}.{part}") in model.tensors
        )
        if module.endswith(("k_proj", "gate_proj", "down_proj", "c_fc")):
            model.tensors[key] = as_bytes(lambda codes: codes.roll(3, 0))(model.tensors[key])
            damaged.add(module)
    assert set(causes(verified(model, source, device=device))) == damaged


def test_the_stored_samples_cover_these_schemes():
    assert {name: verified(STORED / name).facts["checkpoint"]["schemes"] for name in SAMPLES} == {
        "llama-autoround-mixed": {"INT4 in groups of 32": 5, "INT8 in groups of 32": 1},
        "llama-autoround-nvfp4": {"NVFP4": 7},
        "llama-gptqmodel": {"INT4 in groups of 32": 7},
        "llama-llmcompressor-mixed": {"FP8 by tensor": 4, "NVFP4": 3},
        "llama-llmcompressor-smoothquant": {"INT8 by row": 7},
        "llama-modelopt-mixed": {"FP8 by tensor": 4, "NVFP4": 3},
        "llama-modelopt-nvfp4": {"NVFP4": 7},
        "starcoder2-autoawq": {"INT4 in groups of 32": 6},
    }


@pytest.mark.parametrize(
    ("change", "cause"), [(torch.reciprocal, "inverted scale"), (torch.ones_like, "lost global scale")]
)
def test_modelopt_multiplies_by_its_global_scale(change, cause):
    model = Model.read(STORED / "llama-modelopt-nvfp4")
    model.tensors[f"{Q}.weight_scale_2"] = change(model.tensors[f"{Q}.weight_scale_2"])
    assert causes(verified(model, STORED / "llama")) == {Q: cause}


def test_older_modelopt_exports_have_their_own_config_file_alone(tmp_path):
    model = Model.read(STORED / "llama-modelopt-nvfp4")
    del model.config["quantization_config"]
    shutil.copy(STORED / "llama-modelopt-nvfp4/hf_quant_config.json", model.write(tmp_path))
    assert verified(tmp_path, STORED / "llama")


@pytest.mark.parametrize("name", ["llama-modelopt-nvfp4", "llama-llmcompressor-mixed"])
def test_the_scales_of_a_quantized_cache_must_be_there_and_positive(name):
    model = Model.read(STORED / name)
    assert_fails(verified(model.without("v_scale")), "self_attn.v_scale")
    without_any = verified(model.without("[kv]_scale")).verdict
    assert without_any is (Verdict.INCOMPLETE if "modelopt" in name else Verdict.FAIL)
    (key,) = (key for key in model.tensors if key.endswith("k_scale"))
    model.tensors[key] = torch.zeros_like(model.tensors[key])
    assert_fails(verified(model), "finite and positive", key)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama-autoround-mixed", lambda settings: settings.pop("extra_config")),
        ("llama-autoround-mixed", lambda settings: settings.update(packing_format="auto_round")),
        ("llama-modelopt-mixed", lambda settings: settings["quantized_layers"][Q].update(quant_algo="NVFP4")),
        ("llama-modelopt-nvfp4", lambda settings: settings["ignore"].append("model.layers.0.mlp*")),
        ("llama-gptqmodel", lambda settings: settings.update(dynamic={"-:.*down_proj": {}})),
        ("starcoder2-autoawq", lambda settings: settings.update(modules_to_not_convert=["c_fc"])),
    ],
)
def test_each_tools_config_is_held_against_its_tensors(name, change):
    change((model := Model.read(STORED / name)).config["quantization_config"])
    assert_fails(verified(model), "the config")


@pytest.mark.parametrize(
    ("writer", "word"), [("gptqmodel:7.7.0", 0x7777_7097 - 0x1111_1111), ("optimum:1.24", 0x6666_6F86)]
)
def test_only_gptqmodel_borrows_from_the_next_zero_point(tmp_path, writer, word):
    parts = {"qweight": torch.zeros(1, 8).int(), "qzeros": torch.tensor([[word]]).int(), "scales": torch.ones(1, 8)}
    config = {"quantization_config": quantizers.settings_of("gptq", 8) | {"meta": {"quantizer": [writer]}}}
    Model({f"fc.{name}": part for name, part in parts.items()}, config).write(tmp_path)
    assert read_checkpoint(tmp_path)["fc"].packed.zeros.flatten().tolist() == [7, 9, 0, 7, 7, 7, 7, 7]


def test_gptqmodels_own_sample_has_such_a_borrow(tmp_path):
    model = Model.read(STORED / "llama-gptqmodel")
    del model.config["quantization_config"]["meta"]
    right, wrong = (
        read_checkpoint(folder)[Q].packed.zeros for folder in (STORED / "llama-gptqmodel", model.write(tmp_path))
    )
    assert (right[2::8] == 0).all()  # the source has no negative weight in these rows
    assert torch.equal(wrong[3::8], right[3::8] - 1)
