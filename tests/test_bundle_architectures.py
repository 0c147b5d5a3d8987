"""Whatever packs also installs, in the model as transformers loads it. The rest is refused before it is written."""

import shutil

import pytest
import torch

from samebits import InputError, assert_same_bits, dense_twin, install, load_bundle, write_bundle, write_component
from samebits.core.files.model_files import open_model
from samebits.inference.packed.groups import projection_groups
from tiny_architectures import assert_same_parameters, edit, edit_config, load, logits, oracle, save

EXPERT = "model.layers.1.mlp.experts.10.up_proj.weight"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    write_bundle(save("qwen3_moe", folder / "model"), folder / "bundle")
    return folder


def calibrated(source, path):
    weights = open_model(source).weights
    widths = {group: weights[names[0]].shape[1] for group, names in projection_groups(weights).items()}
    scalings = {group: torch.linspace(0.5, 2, width) for group, width in widths.items()}
    write_component(path, source, scalings, completed=True, full_run=True)
    return path


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma3", "mixtral", "phi3"])
def test_a_bundle_installs_and_gives_the_dense_twins_bytes(model_type, tmp_path):
    source = save(model_type, tmp_path / "model")
    write_bundle(source, tmp_path / "bundle")
    for given in ("the model", "its folder"):
        model = load(source)
        weights = load_bundle(tmp_path / "bundle", model if given == "the model" else source).weights
        twin = dense_twin(model, weights)
        report = install(model, weights)
        assert_same_bits(logits(model), logits(twin))
        assert report.bytes_held * 32 == report.bytes_released * 9  # 4 bits, and 16 for every 32, in place of 16
    assert_same_parameters(twin, oracle(source, tmp_path / "oracle"))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_packed_experts_hold_no_dense_weight_and_follow_the_models_implementation(moe, implementation):
    model = load(moe / "model", experts_implementation=implementation)
    weights = load_bundle(moe / "bundle", model).weights
    twin = dense_twin(model, weights)
    install(model, weights)
    assert_same_bits(logits(model), logits(twin))
    assert not [name for name, _ in model.named_parameters() if "_proj" in name]


def test_packed_experts_trace_into_one_graph(moe):
    model = load(moe / "model", experts_implementation="batched_mm")
    install(model, load_bundle(moe / "bundle", model).weights)
    mlp, x = model.model.layers[0].mlp, model.model.embed_tokens.weight[None, :5]
    assert_same_bits(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x))


def test_another_expert_or_two_swapped_ones_make_a_wrong_model(moe):
    model = load(moe / "model")
    stack = model.model.layers[1].mlp.experts.gate_up_proj
    stack[[2, 10]] = stack[[10, 2]]
    with pytest.raises(InputError, match=r"wrong model.*experts\.2\."):
        load_bundle(moe / "bundle", model)
    stack[[2, 10]] = stack[[10, 2]]
    stack[10, -1, -1] += 1
    with pytest.raises(InputError, match=f"differs in {EXPERT} "):
        load_bundle(moe / "bundle", model)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_model_of_another_depth_is_refused_and_left_as_it_was(moe, tmp_path, layers):
    model = load(save("qwen3_moe", tmp_path, num_hidden_layers=layers))
    before = logits(model)
    with pytest.raises(InputError, match="has other tensors"):
        load_bundle(moe / "bundle", model)
    with pytest.raises(InputError, match=f"model.layers.{min(layers, 2)}"):
        install(model, load_bundle(moe / "bundle", moe / "model").weights)
    assert_same_bits(logits(model), before)


def test_a_tensor_that_loading_rounds_is_held_against_its_file(tmp_path):
    source = save("llama", tmp_path / "model")
    edit(source, lambda stored: stored | {"model.norm.weight": torch.linspace(0.9, 1.1, 64)})
    write_bundle(source, tmp_path / "bundle")
    model = load(source)
    assert model.model.norm.weight.dtype is torch.bfloat16
    load_bundle(tmp_path / "bundle", model)
    model.model.norm.weight[0] = 2
    with pytest.raises(InputError, match=r"differs in model\.norm\.weight"):
        load_bundle(tmp_path / "bundle", model)


def test_a_part_that_transformers_leaves_out_is_passed_over(tmp_path):
    source = save("llama", tmp_path / "model")
    edit(source, lambda stored: stored | {"mtp.o_proj.weight": torch.ones(8, 32, dtype=torch.bfloat16)})
    write_bundle(source, tmp_path / "bundle")
    model = load(source)
    install(model, load_bundle(tmp_path / "bundle", model).weights)
    assert_same_bits(logits(model), logits(oracle(source, tmp_path / "oracle")))


def test_input_scalings_follow_a_renamed_layer(tmp_path):
    source = save("gemma3", tmp_path / "model")
    write_bundle(source, tmp_path / "bundle", component=calibrated(source, tmp_path / "component"))
    model = load(source)
    dense, weights = (
        model.model.language_model.layers[1].mlp.up_proj.weight,
        load_bundle(tmp_path / "bundle", model).weights,
    )
    twin = dense_twin(model, weights)
    install(model, weights)
    assert_same_bits(logits(model), logits(twin))
    # A code is at most half a step from its weight, and a step is at most 0.3 / 0.5 / 7, times a scaling of 2.
    assert (model.model.language_model.layers[1].mlp.up_proj.weight - dense).abs().max() < 0.09


UNFIT = {
    r"its files lack model\.norm\.weight": lambda folder: edit(
        folder, lambda stored: {name: t for name, t in stored.items() if name != "model.norm.weight"}
    ),
    "gives it no place for model.layers.1": lambda folder: edit_config(folder, num_hidden_layers=1),
    r"is \[64, 32\], and its config.json makes it \[64, 16\]": lambda folder: edit_config(
        folder, moe_intermediate_size=16
    ),
    r"do not fill .*experts": lambda folder: edit(
        folder, lambda stored: {name: t for name, t in stored.items() if ".1.mlp.experts.10." not in name}
    ),
    "num_hidden_layers as 1,000,000,000": lambda folder: edit_config(folder, num_hidden_layers=10**9),
    "cannot build": lambda folder: edit_config(folder, hidden_act="none"),
}


@pytest.mark.parametrize("words", UNFIT)
def test_a_model_that_would_not_load_is_refused_before_anything_is_written(moe, tmp_path, words):
    UNFIT[words](source := shutil.copytree(moe / "model", tmp_path / "model"))
    with pytest.raises(InputError, match=words):
        write_bundle(source, tmp_path / "bundle", progress=lambda *_: pytest.fail("it began to work"))
    assert not (tmp_path / "bundle").exists()


def test_a_kernel_that_the_config_names_is_not_looked_for(moe, tmp_path):
    source = shutil.copytree(moe / "model", tmp_path / "model")
    edit_config(source, attn_implementation="flash_attention_2", experts_implementation="none")
    assert (
        write_bundle(source, tmp_path / "bundle").manifest.files == load_bundle(moe / "bundle", source).manifest.files
    )


def test_stacked_experts_take_no_input_scalings(moe, tmp_path):
    with pytest.raises(InputError, match=r"stacks .* without a component"):
        write_bundle(moe / "model", tmp_path / "bundle", component=calibrated(moe / "model", tmp_path / "component"))
    assert not (tmp_path / "bundle").exists()
