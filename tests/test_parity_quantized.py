"""The reference of a quantized checkpoint, and the room that its quantized activations get."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import quantizers
from other_side import SCRIPT, failing_layers, held_against
from samebits import assert_same_bits
from samebits.core.bits.seeded import Seeded
from samebits.inference.checkpoints.formats import read_checkpoint
from samebits.inference.checkpoints.grids import FP4, FP8
from samebits.inference.checkpoints.names import aliases
from samebits.models.parity.activations import AskedActivations, NoReference, rounded_to
from samebits.models.parity.judging import first_parting
from samebits.models.parity.quantizing import CACHE_GRIDS
from samebits.models.parity.reference import load_reference, run_reference
from samebits.models.saving import save_seeded_decoder
from samebits.models.seeded_checkpoints import FAMILIES, save_seeded_checkpoint

STORED = Path(__file__).parent / "stored/checkpoints"
E4M3 = torch.float8_e4m3fn


def asked_of(folder, module):
    checkpoint = read_checkpoint(folder)
    return AskedActivations(checkpoint).of(module, checkpoint.format.scheme_for(aliases(module), None))


def test_rounding_to_a_grid_is_that_of_its_own_type():
    import ml_dtypes

    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).float()
    values = values[values.isfinite()]
    assert torch.equal(rounded_to(FP8, values), values.clamp(-448, 448).to(E4M3).float())
    in_fp4 = values.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).astype("float32")
    assert torch.equal(rounded_to(FP4, values), torch.from_numpy(in_fp4))


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4", "MXFP4", "MXFP8", "W4A16"])
def test_activations_are_rounded_as_compressed_tensors_rounds_them(preset, tmp_path):
    from compressed_tensors.quantization import QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    model = quantizers.compressed(quantizers.Model({"up_proj.weight": torch.ones(128, 256)}, {}), preset)
    layer = torch.nn.Linear(256, 128)
    layer.quantization_status = QuantizationStatus.FROZEN
    layer.input_scale, layer.input_global_scale = torch.tensor([0.0123]), None
    if preset == "NVFP4":
        layer.input_global_scale = model.tensors["up_proj.input_global_scale"] = torch.tensor([321.0])
    elif preset == "FP8":
        model.tensors["up_proj.input_scale"] = layer.input_scale
    asked = asked_of(model.write(tmp_path), "up_proj")
    if (arguments := quantizers.compressor_of(preset)[0].input_activations) is None:
        assert asked is None
        return
    values = Seeded("activations").floats((1, 9, 256), torch.float32, (-4, 2))
    theirs = forward_quantize(layer, values, "input", arguments)
    ways = [asked.round(values, other_way) for other_way in (False, True)]
    if preset == "W8A8":  # it divides by 127.5, and vLLM by 127
        assert (ways[0] - values).std() == pytest.approx(float((theirs - values).std()), rel=0.05)
    elif preset.startswith("MX"):  # it rounds some exponents up, and some down
        assert ((ways[0] == theirs) | (ways[1] == theirs)).all()
    else:
        assert torch.allclose(ways[0], theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", sorted(folder.name for folder in STORED.glob("*-*")))
def test_the_reference_of_a_real_writers_checkpoint_is_near_its_source(name):
    tokens = torch.arange(3, 12)[None]
    source, decoded = (
        load_reference(STORED / one, "cpu", torch.float32)(tokens).logits for one in (name.partition("-")[0], name)
    )
    assert 0 < (decoded - source).norm() < 0.4 * source.norm()


@pytest.mark.parametrize("name", ["autoround-nvfp4", "llmcompressor-mixed", "modelopt-mixed", "modelopt-nvfp4"])
def test_a_real_writers_static_scale_is_read_as_the_range_that_it_calibrated(name):
    """Each writer saw about the largest output of the first norm, whether it stores a divisor or a factor."""
    model = load_reference(STORED / "llama", "cpu", torch.float32).model
    largest = float(model.layers[0].input_layernorm(model.embed_tokens.weight).abs().max())
    asked = asked_of(STORED / f"llama-{name}", "model.layers.0.self_attn.q_proj")
    assert asked.static_range == pytest.approx((-largest, largest), rel=0.05)


@pytest.mark.parametrize("name", ["llama-autoround-mixed", "llama-gptqmodel", "starcoder2-autoawq"])
def test_a_format_for_weights_alone_asks_nothing_of_activations(name):
    assert asked_of(STORED / name, "model.layers.0.self_attn.q_proj") is None


@pytest.mark.parametrize(("part", "factor"), [("act.scales", 4.0), ("c_proj.pre_quant_scale", 0.25)])
def test_factors_on_channels_are_applied(part, factor, tmp_path):
    model, name = quantizers.Model.read(STORED / "starcoder2-autoawq").copy(), "model.layers.0.mlp."
    ones = torch.ones_like(model.tensors.pop(name + "act.scales"))
    plain = load_reference(model.write(tmp_path / "plain"), "cpu", torch.float32)
    model.tensors |= {name + part: ones * factor, name + "c_proj.scales": model.tensors[name + "c_proj.scales"] * 4}
    scaled, tokens = load_reference(model.write(tmp_path / "scaled"), "cpu", torch.float32), torch.arange(3, 12)[None]
    assert_same_bits(scaled(tokens).logits, plain(tokens).logits)


def test_stacked_experts_are_decoded_into_their_places(tmp_path):
    """gpt-oss keeps them transposed, with gate and up alternating. These values are on the grid, so none changes."""
    save_seeded_decoder("gpt_oss", tmp_path / "dense", **FAMILIES["gpt_oss"], num_hidden_layers=1)
    model, expected = quantizers.Model.read(tmp_path / "dense").copy(), {}
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name in [name for name in model.tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        codes = Seeded(name).integers(0, 15, model.tensors.pop(name).mT.shape)
        expected[name] = (levels[codes] / 8).mT.bfloat16()
        model.tensors[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).byte().unflatten(2, (-1, 16))
        model.tensors[f"{name}_scales"] = torch.full((*codes.shape[:2], codes.shape[2] // 32), 124).byte()
    model.config["quantization_config"] = {"quant_method": "mxfp4"}
    state = load_reference(model.write(tmp_path / "mxfp4"), "cpu", torch.bfloat16).state_dict()
    for name, tensor in state.items():
        assert_same_bits(tensor, (model.tensors | expected)[name])


def test_a_rotation_at_run_time_has_no_reference(tmp_path):
    folder = save_seeded_checkpoint("w4a16", tmp_path, num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text())
    rotation = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}
    config["quantization_config"]["transform_config"] = rotation
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(NoReference, match="rotates its activations"):
        load_reference(folder, "cpu", torch.bfloat16)


@pytest.fixture(scope="module")
def by_tensor(tmp_path_factory):
    folder = save_seeded_checkpoint("fp8-tensor", tmp_path_factory.mktemp("model"), num_hidden_layers=2)
    return folder, run_reference(folder, SCRIPT, "cpu", torch.bfloat16)


def by_token(values, dtype=E4M3):
    scales = values.float().abs().amax(dim=-1, keepdim=True) / torch.finfo(dtype).max
    return ((values / scales).to(dtype).float() * scales).to(values.dtype)


def engine_of(folder, round_input=by_token):
    model = load_reference(folder, "cpu", torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, given: round_input(given[0]))
    return model


@pytest.mark.parametrize("round_input", [by_token, lambda values: values], ids=["other scales", "not quantized"])
def test_a_kernel_may_quantize_in_its_own_way(by_tensor, round_input):
    assert not failing_layers(held_against(by_tensor[1], engine_of(by_tensor[0], round_input)))


@pytest.mark.parametrize("requantizes", [True, False])
def test_fused_projections_may_share_a_scale_only_if_they_are_requantized(by_tensor, requantizes):
    model, stored = engine_of(by_tensor[0]), safetensors.torch.load_file(by_tensor[0] / "model.safetensors")
    names = [f"model.layers.1.self_attn.{letter}_proj" for letter in "qkv"]
    largest = max(stored[f"{name}.weight_scale"] for name in names)
    for name in names:
        codes = stored[f"{name}.weight"]
        if requantizes:
            codes = ((codes.half() * stored[f"{name}.weight_scale"]).float() / largest).clamp(-448, 448).to(E4M3)
        model.get_submodule(name).weight.copy_(codes.float() * largest)
    assert failing_layers(held_against(by_tensor[1], model)) == ["layers.1"] * (not requantizes)


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (lambda layer: layer.weight.mul_(1.015), "it is 1.01"),
        (lambda layer: layer.weight[7].mul_(1.06), "in channel 7 it is 1.0"),
        (
            lambda layer: layer.register_forward_pre_hook(lambda _, given: by_token(given[0], torch.float8_e5m2)),
            "error",
        ),
    ],
    ids=["a scale", "one row's scale", "a coarser type"],
)
def test_a_fault_that_is_about_as_small_as_quantizing_is_still_traced(by_tensor, plant, words):
    model = engine_of(by_tensor[0])
    plant(model.model.layers[1].mlp.down_proj)
    outcomes = held_against(by_tensor[1], model)
    assert (failing_layers(outcomes), first_parting(outcomes)) == (["layers.1"], "layers.1.mlp.down_proj")
    assert words in outcomes[1].message


@pytest.mark.parametrize(("factor", "site"), [(1, None), (1.015, "layers.0.mlp.down_proj")])
def test_a_bfloat16_kernel_may_round_float16_scales(factor, site, tmp_path):
    source = quantizers.Model.read(save_seeded_checkpoint("dense", tmp_path / "dense", num_hidden_layers=1))
    weights = {name: quantizers.rounded(one, 128) for name, one in quantizers.projections(source.tensors).items()}
    folder = quantizers.write_checkpoint(tmp_path / "awq", "awq", 128, weights, source.tensors, source.config)
    model = load_reference(folder, "cpu", torch.bfloat16)
    for name, weight in weights.items():
        scales = (weight.scales * (factor if "down" in name else 1)).bfloat16()[:, weight.groups]
        model.get_submodule(name).weight.copy_((weight.nibbles - weight.zeros[:, weight.groups]) * scales)
    outcomes = held_against(run_reference(folder, SCRIPT, "cpu", torch.bfloat16), model)
    assert first_parting(outcomes) == site
    assert site or max(outcomes[0].facts["sites"].values()) < 2


def test_activations_get_no_room_that_the_checkpoint_does_not_ask_for(tmp_path):
    folder = save_seeded_checkpoint("w4a16", tmp_path, num_hidden_layers=1)
    outcomes = held_against(run_reference(folder, SCRIPT, "cpu", torch.bfloat16), engine_of(folder))
    assert first_parting(outcomes) == "layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("kind", "fp8_cache", "sites"),
    [
        ("moe-fp8-block", None, "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj mlp.experts"),
        ("dense", CACHE_GRIDS["fp8"], "self_attn.attention"),
    ],
)
def test_only_the_quantized_sites_get_room(kind, fp8_cache, sites, tmp_path):
    folder = save_seeded_checkpoint(kind, tmp_path, num_hidden_layers=1)
    (quantized,) = run_reference(folder, SCRIPT, "cpu", torch.bfloat16, fp8_cache=fp8_cache).quantized
    assert list(quantized) == [f"layers.0.{site}" for site in sites.split()]
