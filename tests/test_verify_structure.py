"""A checkpoint's tensors must fit its config, its architecture and its hashes."""

import hashlib
import os

import pytest
import safetensors.torch
import torch

from quantizers import SIZES, compressed, tiny_model
from samebits import InputError, Verdict
from verifying import assert_fails, causes, llama, not_run, verified

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
MOE = {"moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 2}
EDITS = {
    "a dense head is not ignored": (lambda c: c["quantization_config"].update(ignore=[]), "lm_head"),
    "a packed layer is ignored": (lambda c: c["quantization_config"]["ignore"].append("re:.*down_proj"), "ignores it"),
    "a packed layer is not targeted": (
        lambda c: c["quantization_config"]["config_groups"]["group_0"].update(targets=["re:.*self_attn"]), "target",
    ),
    "one layer of two": (lambda c: c.update(num_hidden_layers=1), "no place for model.layers.1"),
    "three layers of two": (lambda c: c.update(num_hidden_layers=3), "lack model.layers.2"),
    "a billion layers": (lambda c: c.update(num_hidden_layers=10**9), "lack layer 2"),
    "tied embeddings that are not": (lambda c: c.update(tie_word_embeddings=True), "ties lm_head.weight"),
    "another vocabulary": (lambda c: c.update(vocab_size=33), "asks for [33, 128]"),
    "another MLP": (lambda c: c.update(intermediate_size=384), "asks for"),
    "biases": (lambda c: c.update(attention_bias=True), "lack model.layers.0.self_attn.q_proj.bias"),
}  # fmt: skip


@pytest.mark.parametrize("edit", EDITS)
def test_the_config_and_the_tensors_disagree(edit):
    change, words = EDITS[edit]
    change((model := llama("W4A16").copy()).config)
    assert_fails(verified(model), words)
    assert_fails(verified(model, llama()))


@pytest.mark.parametrize("lost", ["lm_head", r"model\.norm", "embed_tokens", r"1\.mlp", r"0\.input_layernorm"])
def test_a_lost_tensor_shows_with_and_without_the_source(lost):
    assert_fails(verified(llama("W4A16").without(lost)), "the files lack")
    assert_fails(verified(llama("W4A16").without(lost), llama()), "lacks it")


@pytest.mark.parametrize("change", [lambda weight: weight / 0, lambda weight: weight.int()])
def test_dense_weights_must_be_finite_floats(change):
    model = llama("W4A16").copy()
    model.tensors["lm_head.weight"] = change(model.tensors["lm_head.weight"])
    assert_fails(verified(model), "not finite floats: lm_head.weight")


def test_a_dense_layer_must_be_ignored():
    model = compressed(llama(), dense="lm_head|embed|down_proj")
    assert verified(model)
    model.config["quantization_config"]["ignore"] = ["lm_head"]
    assert_fails(verified(model), "stored dense", "down_proj")


def test_lost_and_surplus_experts():
    model = compressed(tiny_model("Qwen3MoeForCausalLM", **MOE))
    assert verified(model)
    assert_fails(verified(model.without(r"layers\.1\.mlp\.experts\.[12]\.")), "lack model.layers.1.mlp.experts.1")
    model.config |= {name: 2 for name in ("num_experts", "num_local_experts") if name in model.config}
    assert_fails(verified(model), "no place for model.layers.0.mlp.experts.2")
    model.config |= {name: 10**9 for name in ("num_experts", "num_local_experts") if name in model.config}
    assert_fails(verified(model), "more than there are tensors")


def test_a_tied_head_may_be_stored_or_not_but_an_untied_one_must_be():
    source = tiny_model("LlamaForCausalLM", tie_word_embeddings=True)
    model = compressed(source)
    assert verified(model)
    model.config["tie_word_embeddings"] = False
    assert_fails(verified(model), "lack lm_head")
    assert_fails(verified(model, source), "tie_word_embeddings")
    model.tensors["lm_head.weight"] = source.tensors["model.embed_tokens.weight"]
    assert verified(model, source)
    model.config["tie_word_embeddings"] = True
    assert verified(model, source)
    tied_by_mistake = llama("W4A16").without("lm_head")
    tied_by_mistake.config["tie_word_embeddings"] = True
    assert list(causes(verified(tied_by_mistake, llama()))) == ["lm_head.weight"]


def test_flan_t5_keeps_a_head_of_its_own():
    model = compressed(tiny_model("T5ForConditionalGeneration", d_ff=128), dense="shared|embed|lm_head|relative")
    model.tensors["lm_head.weight"] = model.tensors["shared.weight"].flip(0)
    model.config["tie_word_embeddings"] = False
    assert verified(model)
    assert_fails(verified(model.without("lm_head")), "lack lm_head")


def test_tensors_that_no_model_loads():
    model, layer = llama("W4A16").copy(), "model.layers.0.self_attn"
    model.tensors |= {f"{layer}.rotary_emb.inv_freq": torch.ones(32), f"{layer}.q_proj.bias": torch.zeros(128)}
    model.tensors |= {"mtp.fc.weight": torch.ones(4, 4), "model.layers.2.mlp.up_proj.weight": torch.ones(4, 4)}
    model.tensors["value_head.weight"] = torch.ones(1, 128)
    model.tensors[f"{layer}.q_proj.input_max"] = torch.tensor(torch.inf)
    model.config["num_nextn_predict_layers"] = 1
    assert verified(model)
    model.tensors[f"{layer}.q_norm.weight"] = torch.ones(64)
    assert verified(model).verdict is Verdict.INCOMPLETE
    model.tensors[f"{layer}.q_proj.bias"] = torch.ones(128)
    assert_fails(verified(model), "no place for", "q_proj.bias")


def test_a_multimodal_model_under_the_names_of_either_release_of_transformers():
    source = tiny_model(
        "Gemma3ForConditionalGeneration", text_config=SIZES, vision_config=VISION, mm_tokens_per_image=4
    )
    model, settings = (model := compressed(source)), model.config["quantization_config"]
    assert verified(model)
    settings["ignore"] = [name.replace("vision_tower", "model.vision_tower") for name in settings["ignore"]]
    model.tensors = {
        name.replace("language_model.model.", "model.language_model."): t for name, t in model.tensors.items()
    }
    assert verified(model, source)
    assert_fails(verified(model.without("patch_embedding")), "patch_embedding")
    model.config["text_config"]["rope_parameters"]["sliding_attention"]["rope_theta"] = 5.0
    assert_fails(verified(model, source), "text_config.rope_parameters.sliding_attention.rope_theta is 5.0")


def test_an_unknown_architecture_needs_its_source_and_its_code_is_never_run(tmp_path):
    unknown = {"model_type": "novel", "architectures": ["NovelForCausalLM"], "auto_map": {"AutoConfig": "novel.Config"}}
    model, source = llama("W4A16").copy(), llama().copy()
    model.config |= unknown
    source.config |= unknown
    (model.write(tmp_path) / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not_run(verified(tmp_path)) == ["the tensors fit the architecture"]
    assert not (tmp_path / "ran").exists()
    assert verified(model, source)
    assert_fails(verified(model.without(r"model\.norm"), source), "lacks it")
    assert_fails(verified(model.without(r"layers\.1\.")), "lack layer 1")
    model.config["tie_word_embeddings"] = True
    assert_fails(verified(model, source), "ties lm_head.weight")


def test_a_config_cannot_make_transformers_fetch_a_kernel():
    model = llama("W4A16").copy()
    model.config |= {"attn_implementation": "nobody/kernel", "_attn_implementation": "nobody/kernel"}
    assert verified(model, llama())


@pytest.fixture
def sharded(tmp_path):
    """A checkpoint in two shards, and each of its files' SHA-256."""
    folder, tensors = llama("W4A16").write(tmp_path / "model"), llama("W4A16").tensors
    (folder / "model.safetensors").unlink()
    for number, is_first in ((1, True), (2, False)):
        shard = {name: tensor.contiguous() for name, tensor in tensors.items() if (".0." in name) == is_first}
        safetensors.torch.save_file(shard, folder / f"model-{number}-of-2.safetensors")
    return folder, {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(folder.iterdir())}


def flip_a_code(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


LINES = {
    "plain": "{digest}  {name}\n",
    "from the parent folder": "{digest}  model/{name}\n{wrong}  other/{name}\n",
    "from a folder that was renamed since": "{digest}  ./builds/export/{name}\n",
    "absolute": "{digest}  /data/some one/export/{name}\n",
    "CR": "{digest}  {name}\r",
    "Windows": "{digest} *C:\\models\\export\\{name}\r\n",
    "BSD": "SHA256 ({name}) = {digest}\n",
    "beside a subfolder": "{digest}  {name}\n{wrong}  original/{name}\n",
}


@pytest.mark.parametrize("style", LINES)
def test_a_sha256sums_counts_however_it_was_written(sharded, style):
    folder, digests = sharded
    lines = [LINES[style].format(name=name, digest=digest, wrong="0" * 64) for name, digest in digests.items()]
    (folder / "SHA256SUMS").write_bytes("".join(lines).encode())
    result = verified(folder)
    assert result
    assert result.facts["checkpoint"]["files_hashed"] == 3
    flip_a_code(folder / "model-2-of-2.safetensors")
    (folder / "config.json").write_text((folder / "config.json").read_text() + " ")
    assert list(causes(verified(folder))) == ["config.json", "model-2-of-2.safetensors"]


def test_a_sha256sums_that_leaves_a_shard_out_is_no_pass(sharded):
    folder, digests = sharded
    (folder / "SHA256SUMS").write_text(f"{digests['model-1-of-2.safetensors']}  model-1-of-2.safetensors\n")
    assert not_run(result := verified(folder)) == ["model-2-of-2.safetensors"]
    assert "hashes of 1 of 2 shards" in result.scope
    (folder / "SHA256SUMS").write_text(f"{'0' * 64}  README.md\n")
    assert len(not_run(verified(folder))) == 2
    (folder / "SHA256SUMS").write_text(f"{'0' * 64}  extra.safetensors\n")
    assert_fails(verified(folder), "the folder lacks it")
    (folder / "SHA256SUMS").write_text("".join(f"{'0' * 64}  {place}/model-1-of-2.safetensors\n" for place in "ab"))
    with pytest.raises(InputError, match="lists weights in a, b"):
        verified(folder)


def test_a_xet_hash_in_the_cache_is_not_taken_for_a_sha256(sharded, tmp_path):
    """The cache links a snapshot's file to blobs/SHA256, and that to a store which all repositories share."""
    folder, digests = sharded
    for name in ("model-1-of-2.safetensors", "model-2-of-2.safetensors"):
        xet_hash = hashlib.sha256(name.encode()).hexdigest()
        shared, blob = tmp_path / "blobs" / xet_hash[:2] / xet_hash, tmp_path / "repository/blobs" / digests[name]
        for link, target in ((folder / name, blob), (blob, shared)):
            target.parent.mkdir(parents=True, exist_ok=True)
            link.rename(target)
            link.symlink_to(os.path.relpath(target, link.parent))
    result = verified(folder)
    assert result
    assert result.facts["checkpoint"]["files_hashed"] == 2
    flip_a_code(shared)
    assert list(causes(verified(folder))) == [name]
