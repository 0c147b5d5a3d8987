"""Bundles hold the right bytes."""

import json

import safetensors.torch
import torch

import oracles
import samebits as library
import tiny_bundle
from commands import ROOT, samebits
from quantizers import SMOL
from samebits import assert_same_bits, load_bundle, write_bundle
from samebits.core.bits.seeded import Seeded
from samebits.core.files.model_files import open_model
from samebits.inference.packed.groups import linear_groups
from samebits.models.looped import seeded_model
from samebits.models.pretrained import load_pretrained
from tiny_bundle import DOWN, TINY, assert_same_weights, command

tiny = tiny_bundle.tiny


def test_each_weight_is_its_source_over_its_scaling(tiny):
    scalings = safetensors.torch.load_file(tiny.component)
    for group, members in linear_groups(tiny.model).items():
        dense, entry = torch.cat([linear.weight for linear in members.values()]), tiny.weights[group]
        assert len(entry.loops) == (2 if ".1." in group else 0)
        keys = [group, *(f"{group}.loop_{loop}" for loop in range(len(entry.loops)))]
        for key, weight, scaling in zip(
            keys, (entry.shared, *entry.loops), (entry.input_scaling, *entry.loop_scalings), strict=True
        ):
            assert_same_bits(scaling, scalings[key].bfloat16())
            codes, scales, _ = oracles.pack((dense.float() / scaling.float()).bfloat16(), 8)
            assert_same_bits(weight.codes, codes)
            assert_same_bits(weight.scales, scales)


def test_dispatch_multiplies_the_activation_by_the_loops_scaling(tiny):
    model, x = seeded_model(TINY, "cpu"), Seeded("x").uniform((3, 43), torch.bfloat16)
    library.install(model, tiny.weights, loops=2)
    scaling = safetensors.torch.load_file(tiny.component)[f"{DOWN}.loop_1"].bfloat16()
    dense = oracles.pack((tiny.model.get_submodule(f"{DOWN}_proj").weight.float() / scaling.float()).bfloat16(), 8)[2]
    with library.in_loop(1):
        actual = model.get_submodule(f"{DOWN}_proj")(x)
    assert_same_bits(actual, torch.nn.functional.linear((x.float() * scaling.float()).bfloat16(), dense))


def test_smollm2_goes_through_pack_verify_load_and_dispatch(tmp_path):
    model = load_pretrained(SMOL, "cpu").model
    widths = {group: next(iter(layers.values())).in_features for group, layers in linear_groups(model).items()}
    scalings = {group: 1 + Seeded(group).uniform((width,), torch.float32, bound=0.2) for group, width in widths.items()}
    metadata = {"schema": "samebits.component/1", "model": SMOL, "revision": open_model(SMOL).revision}
    safetensors.torch.save_file(scalings, tmp_path / "mine", metadata | {"completed": "True", "full_run": "true"})
    packed = command(tmp_path, "pack", SMOL, "my bundlé", "--component", "mine")
    assert packed.code == 0, packed.output
    run = samebits(tmp_path, "verify", "my bundlé", "--against", SMOL)
    run.assert_verdict("pass")
    assert sum("rms_steps" in check.get("facts", {}) for check in run.receipt["checks"]) == 210

    bundle = load_bundle(tmp_path / "my bundlé", model, component=tmp_path / "mine", sha256=packed.output.split()[-1])
    tokens = torch.arange(100, 116)[None]
    original, expected = model(tokens).logits, library.dense_twin(model, bundle.weights)(tokens).logits
    library.install(model, bundle.weights)
    assert_same_bits(model(tokens).logits, expected)
    assert 0.9 < torch.cosine_similarity(expected.float(), original.float(), dim=2).mean() < 1


def test_how_the_model_is_cut_into_files_does_not_matter(tiny, tmp_path):
    state, where = tiny.model.state_dict(), {}
    for number in range(3):
        name, part = f"model-0000{number + 1}-of-00003.safetensors", dict(list(state.items())[number::3])
        safetensors.torch.save_file(part, tmp_path / name)
        where |= dict.fromkeys(part, name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    safetensors.torch.save_file({"other.weight": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    write_bundle(tmp_path, tmp_path / "bundle", component=tiny.component, group_size=8)
    assert_same_weights(load_bundle(tmp_path / "bundle", tiny.source).weights, tiny.weights)


def test_a_bundle_of_the_first_format_still_opens():
    stored = ROOT / "tests/stored/bundle-1"
    bundle = load_bundle(stored / "bundle", stored / "model")
    dense = safetensors.torch.load_file(stored / "model/model.safetensors")["mlp.down_proj.weight"]
    weight, scaling = bundle.weights["mlp.down"].in_loop(1)
    assert scaling.tolist() == [4.0] * 12
    assert_same_bits(weight.dequantize(), oracles.pack(dense / 4, 8)[2])
