"""An export is a whole checkpoint that stock transformers loads, with the bundle's codes and scales."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.utils import is_match

import oracles
from commands import environment
from quantizers import SMOL
from samebits import InputError, assert_same_bits, dense_twin, load_bundle, write_bundle
from samebits.inference.export import writing
from samebits.inference.export.writing import write_checkpoint
from samebits.jobs.pack import pack_checkpoint
from samebits.models.pretrained import load_causal_model, load_pretrained
from tiny_architectures import assert_same_parameters, edit, edit_config, load, logits, oracle, save
from tiny_bundle import command, verified


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save("llama", tmp_path_factory.mktemp("llama"))
    (folder / "additional_chat_templates").mkdir()
    for name in ("tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja", "secrets.json"):
        (folder / name).write_text(f'"{name}"')
    return folder


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stock(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    ("model_type", "stored", "dtype", "group_size"),
    [
        ("llama", torch.bfloat16, "bfloat16", 64),
        ("phi3", torch.bfloat16, "float16", 32),
        ("qwen3_moe", torch.bfloat16, "bfloat16", 32),
        ("gemma3", torch.float32, "bfloat16", 32),
    ],
)
def test_transformers_and_samebits_load_the_dense_twin(model_type, stored, dtype, group_size, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 20_000)
    source, out = save(model_type, tmp_path / "model", stored), tmp_path / "export"
    write_checkpoint(source, out, group_size=group_size, dtype=dtype)
    assert len(list(out.glob("*.safetensors"))) > 1
    expected = oracle(source, tmp_path / "oracle", group_size, getattr(torch, dtype), towers=False)
    for model in (stock(out), load_causal_model(str(out), "auto")):
        assert_same_bits(logits(model), logits(expected))
        assert_same_parameters(model, expected)  # transformers has decompressed them in its first call
    for against in (None, source):
        result = verified(out, against)
        assert result, result


def test_the_codes_and_scales_are_the_bundles(llama, tmp_path):
    write_checkpoint(llama, tmp_path / "export")
    write_bundle(llama, tmp_path / "bundle")
    exported = safetensors.torch.load_file(tmp_path / "export/model.safetensors")
    bundled = safetensors.torch.load_file(tmp_path / "bundle/weights-00000.safetensors")
    layers = [name.removesuffix(".codes") for name in bundled if name.endswith(".codes")]
    assert len(layers) == 14
    for layer in layers:
        codes = unpack_from_int32(exported[f"{layer}.weight_packed"], 4, torch.Size(exported[f"{layer}.weight_shape"]))
        pairs = bundled[f"{layer}.codes"]
        assert_same_bits(codes, torch.stack([pairs % 16, pairs // 16], dim=2).flatten(1).to(torch.int8) - 8)
        assert_same_bits(exported[f"{layer}.weight_scale"], bundled[f"{layer}.scales"])


def test_smollm2_ships_with_its_tokenizer_and_gives_the_dense_twins_weights(tmp_path):
    run = command(tmp_path, "pack", SMOL, "smol é", "--format", "compressed-tensors")
    assert run.code == 0, run.output
    out, source = tmp_path / "smol é", load_pretrained(SMOL, "cpu")
    write_bundle(SMOL, tmp_path / "bundle")
    twin = dense_twin(source.model, load_bundle(tmp_path / "bundle", source.model).weights)
    assert_same_parameters(load(out, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)), twin)

    chat, tokenizer = [{"role": "user", "content": "Hello"}], transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.apply_chat_template(chat) == source.tokenizer.apply_chat_template(chat)
    assert verified(out, SMOL)


def test_loading_an_export_needs_no_other_package(llama, tmp_path):
    write_checkpoint(llama, tmp_path / "export")
    (tmp_path / "export/generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    code = (
        "import sys; sys.modules['compressed_tensors'] = None\n"
        "from samebits.models.pretrained import load_causal_model\n"
        "model = load_causal_model(sys.argv[1], 'float32')\n"
        "print([model.generation_config.eos_token_id, model.model.layers[1].mlp.up_proj.weight[5].tolist()])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "export"], env=environment())
    dense = safetensors.torch.load_file(llama / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    assert json.loads(printed) == [[2, 7], oracles.pack(dense, 32)[2][5].tolist()]


def test_it_takes_the_templates_along_and_leaves_other_files(llama, tmp_path):
    write_checkpoint(llama, tmp_path)
    source, written = files_of(llama), files_of(tmp_path)
    copied = {name for name in written if written[name] == source.get(name)}
    assert copied == source.keys() - {"config.json", "model.safetensors", "secrets.json"}
    assert written.keys() - copied == {"config.json", "model.safetensors", "SHA256SUMS"}
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=tmp_path, check=True)


def test_a_router_and_a_head_are_ignored_under_the_names_that_vllm_reads(tmp_path):
    write_checkpoint(save("qwen3_moe", tmp_path / "model"), tmp_path / "export")
    ignore = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]["ignore"]
    assert ignore == ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]


def test_a_tower_is_ignored_under_any_name(tmp_path):
    write_checkpoint(save("gemma3", tmp_path / "model"), tmp_path / "export")
    ignore = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]["ignore"]
    layer = torch.nn.Linear(1, 1)
    assert is_match("vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj", layer, ignore)
    assert not is_match("language_model.model.layers.0.self_attn.qkv_proj", layer, ignore)


@pytest.mark.parametrize(
    ("model_type", "settings", "options", "words"),
    [
        ("llama", {}, {"group_size": 16}, "not 16: pass --group-size 32 or 64"),
        ("llama", {}, {"group_size": 128}, "128 does not divide .* pass --group-size 32 or 64"),
        ("llama", {"intermediate_size": 72}, {}, "down_proj's 72: only a bundle"),
        ("llama", {}, {"dtype": "float32"}, "pass --dtype bfloat16"),
        ("mixtral", {}, {}, "its experts .* would stay dense"),
        ("nanochat", {}, {}, "needs this architecture's dense weights"),
    ],
)
def test_what_the_loaders_would_not_load_is_refused(model_type, settings, options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        write_checkpoint(save(model_type, tmp_path / "model", **settings), tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()


def test_an_unknown_architecture_and_a_component_are_refused(llama, tmp_path):
    edit_config(source := shutil.copytree(llama, tmp_path / "model"), model_type="mine", architectures=["Mine"])
    with pytest.raises(InputError, match=r"transformers lacks its architecture.*Mine"):
        write_checkpoint(source, tmp_path / "export")
    with pytest.raises(InputError, match="neither input scalings nor per-loop variants"):
        pack_checkpoint(str(llama), tmp_path / "export", tmp_path / "component", print)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("model.layers.1.mlp.up_proj.weight", torch.nan, "up_proj, counting"), ("model.norm.weight", 1e6, "too large")],
)
def test_a_failure_halfway_leaves_nothing(llama, tmp_path, name, value, words):
    source = shutil.copytree(llama, tmp_path / "model")
    edit(source, lambda stored: stored | {name: torch.full_like(stored[name], value)})
    with pytest.raises(InputError, match=words):
        write_checkpoint(source, tmp_path / "export", dtype="float16")
    assert not (tmp_path / "export").exists()


def test_it_never_overwrites(llama, tmp_path):
    write_checkpoint(llama, tmp_path / "export")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/tokenizer.json").write_text("mine")
    for folder in (llama, tmp_path / "export", tmp_path / "mine"):
        before = files_of(folder)
        with pytest.raises(InputError, match="never overwrites"):
            write_checkpoint(llama, folder)
        assert files_of(folder) == before


def test_what_a_kill_leaves_is_no_checkpoint_and_can_be_written_again(llama, tmp_path):
    """What a kill leaves is what is on disk at that moment."""
    out, moments = tmp_path / "export", []
    write_checkpoint(llama, out, progress=lambda *_: moments.append(shutil.copytree(out, tmp_path / str(len(moments)))))
    assert len(moments) > 14
    assert not any((folder / "config.json").exists() for folder in moments)
    write_checkpoint(llama, moments[7])
    assert files_of(moments[7]) == files_of(out)

    (moments[8] / "notes.txt").write_text("mine")
    before = files_of(moments[8])
    with pytest.raises(InputError, match="never overwrites"):
        write_checkpoint(llama, moments[8])
    assert files_of(moments[8]) == before
