"""A sound checkpoint may stack, pad, name or rescale its tensors unlike its source. It may not change a setting."""

import re
from functools import cache

import pytest
import torch

import quantizers
from quantizers import Model, compressed, tiny_model
from samebits import Verdict
from samebits.core.bits.seeded import Seeded
from verifying import STORED, assert_fails, causes, llama, not_run, verified

MOE = {"moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 2}
DEEPSEEK = {"kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 64}
DEEPSEEK |= {"moe_intermediate_size": 128, "n_routed_experts": 2, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_group": 1, "topk_group": 1}


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC"])
@pytest.mark.parametrize(
    ("architecture", "settings"), [("Qwen3MoeForCausalLM", MOE), ("MixtralForCausalLM", {"num_local_experts": 3})]
)
def test_a_source_with_stacked_experts(architecture, settings, preset):
    source, model = (
        tiny_model(architecture, stacked=True, **settings),
        compressed(tiny_model(architecture, **settings), preset),
    )
    assert source.tensors["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    assert verified(model, source)
    other = {".experts.1.": ".experts.2.", ".experts.2.": ".experts.1."}
    model.tensors = {
        re.sub(
            r"(?<=0\.mlp)\.experts\.[12]\.|(?<=0\.block_sparse_moe)\.experts\.[12]\.",
            lambda found: other[found[0]],
            name,
        ): t
        for name, t in model.tensors.items()
    }
    assert list(causes(verified(model, source)).values()) == ["swapped shards"] * 6


def test_a_source_whose_stacked_experts_are_transposed():
    source = tiny_model("Llama4ForCausalLM", num_local_experts=2, intermediate_size=128, intermediate_size_mlp=256)
    unstacked = source.without(r"\.experts\.")
    for layer in range(2):
        experts = f"model.layers.{layer}.feed_forward.experts"
        gate, up = source.tensors[f"{experts}.gate_up_proj"].chunk(2, dim=2)
        for name, stack in (("gate", gate), ("up", up), ("down", source.tensors[f"{experts}.down_proj"])):
            unstacked.tensors |= {
                f"{experts}.{n}.{name}_proj.weight": matrix.T.contiguous() for n, matrix in enumerate(stack)
            }
    assert verified(compressed(unstacked))
    assert verified(compressed(unstacked), source)


def test_gpt2_keeps_its_matrices_transposed():
    source = tiny_model("GPT2LMHeadModel", tie_word_embeddings=True, n_positions=16)
    matrices = {name: t.T for name, t in source.tensors.items() if ".c_" in name and t.ndim == 2}
    quantized = {name.removesuffix(".weight"): quantizers.rounded(matrix, 32) for name, matrix in matrices.items()}
    model = source.without(r"\.c_\w+\.weight")
    model.tensors |= {
        f"{name}.{k}": v for name, weight in quantized.items() for k, v in quantizers.parts_of("gptq", weight).items()
    }
    model.config["quantization_config"] = quantizers.settings_of("gptq", 32)
    source.tensors = {name.removeprefix("transformer."): tensor for name, tensor in source.tensors.items()}
    assert verified(model)
    assert verified(model, source)


def padded(source, places, size=384):
    model = source.copy()
    for name, weight in source.tensors.items():
        if ".mlp." in name:
            dim = int("down_proj" in name)
            model.tensors[name] = (
                torch.zeros(128 if dim else size, size if dim else 128).bfloat16().index_copy(dim, places, weight)
            )
    model.config["intermediate_size"] = size
    return model


# Qwen's recipe for its 72B models puts a row of zeros after each of the first rows.
PLACES = {"at the end": torch.arange(256), "as Qwen does": torch.cat([torch.arange(0, 256, 2), torch.arange(256, 384)])}


@pytest.mark.parametrize("where", PLACES)
def test_an_mlp_padded_with_zeros(where):
    model, gate, down = padded(llama(), PLACES[where]), "model.layers.1.mlp.gate_proj", "model.layers.1.mlp.down_proj"
    assert verified(compressed(model), llama())
    assert verified(compressed(model, dense=r"lm_head|embed|1\.mlp"), llama())
    assert verified(compressed(rescaled(model, "mlp.up_proj", "mlp.down_proj")), llama())

    misplaced = model.copy()
    misplaced.tensors[f"{down}.weight"] = model.tensors[f"{down}.weight"].roll(1, 1)
    assert list(causes(verified(compressed(misplaced), llama()))) == [down]
    for name in (f"{gate}.weight", f"{gate}.weight".replace("gate", "up")):
        model.tensors[name] = model.tensors[name].where(model.tensors[name] != 0, 0.02)
    assert gate in causes(verified(compressed(model), llama()))


def rescaled(model, feeder, *fed):
    """Divides the rows of each `feeder`, and multiplies the columns of the `fed` in its layer, as AWQ does."""
    result, changed = model.copy(), 0
    for name in [name for name in model.tensors if name.endswith(f".{feeder}.weight")]:
        layer, weight = name.removesuffix(f"{feeder}.weight"), model.tensors[name]
        factors = Seeded(name).floats(weight.shape[:1], torch.float32, (-1, 0)).abs()
        result.tensors[name] = (weight / factors.view(-1, *[1] * (weight.ndim - 1))).bfloat16()
        for other in (
            other for other in model.tensors for pattern in fed if re.fullmatch(rf"{layer}{pattern}\.weight", other)
        ):
            result.tensors[other], changed = (model.tensors[other] * factors).bfloat16(), changed + 1
    assert changed >= len(fed)
    return result


@cache
def source_of(family):
    architecture, settings = {
        "mixtral": ("MixtralForCausalLM", {"num_local_experts": 2}),
        "deepseek": ("DeepseekV3ForCausalLM", DEEPSEEK),
        "cohere": ("CohereForCausalLM", {}),
        "olmo2": ("Olmo2ForCausalLM", {}),
    }[family]
    return tiny_model(architecture, **settings)


WIRINGS = [
    ("mixtral", "block_sparse_moe.experts.1.w3", "block_sparse_moe.experts.1.w2"),
    ("mixtral", "post_attention_layernorm", r"block_sparse_moe.(gate|experts.\d.w[13])"),
    ("deepseek", "self_attn.kv_a_layernorm", "self_attn.kv_b_proj"),
    ("deepseek", "self_attn.q_a_layernorm", "self_attn.q_b_proj"),
    ("deepseek", "input_layernorm", "self_attn.(q_a_proj|kv_a_proj_with_mqa)"),
    ("cohere", "input_layernorm", r"\w+.(q|k|v|gate|up)_proj"),
]


@pytest.mark.parametrize("preset", ["W4A16", "W8A8", "NVFP4A16"])
@pytest.mark.parametrize(("family", "feeder", "fed"), WIRINGS)
def test_a_rescaling_passes_only_if_it_is_undone(family, feeder, fed, preset):
    source = source_of(family)
    assert verified(compressed(rescaled(source, feeder, fed), preset), source)
    if preset == "W4A16":
        assert set(causes(verified(compressed(rescaled(source, feeder), preset), source)).values()) == {
            "rescaled channels"
        }


def test_one_factor_for_a_whole_layer_is_sound_if_the_next_layer_undoes_it():
    model, mlp = llama().copy(), "model.layers.0.mlp"
    model.tensors[f"{mlp}.up_proj.weight"] = model.tensors[f"{mlp}.up_proj.weight"] * 4
    for dense in ("lm_head|embed", "lm_head|embed|up_proj", "lm_head|embed|down_proj"):
        assert list(causes(verified(compressed(model, "FP8", dense), llama()))) == [f"{mlp}.up_proj"]
    model.tensors[f"{mlp}.down_proj.weight"] = model.tensors[f"{mlp}.down_proj.weight"] / 4
    assert verified(compressed(model, "FP8"), llama())


def test_a_router_must_be_rescaled_with_its_experts():
    model = rescaled(source_of("mixtral"), "post_attention_layernorm", r"block_sparse_moe.experts.\d.w[13]")
    assert list(causes(verified(compressed(model), source_of("mixtral")))) == [
        f"model.layers.{n}.block_sparse_moe.gate" for n in (0, 1)
    ]


def test_a_norm_that_follows_its_layer_undoes_nothing():
    model = rescaled(source_of("olmo2"), "post_attention_layernorm", "mlp.(gate|up)_proj")
    assert_fails(verified(compressed(model), source_of("olmo2")), "post_attention_layernorm")


def test_unknown_wiring_is_not_run_tensor_by_tensor():
    def renamed(model):
        tensors = {
            name.replace("0.mlp.up_proj", "0.mlp.lift").replace("0.mlp.down_proj", "0.mlp.drop"): t
            for name, t in model.tensors.items()
        }
        return Model(tensors, {"model_type": "novel"})

    source, model = renamed(llama()), compressed(renamed(rescaled(llama(), "mlp.up_proj", "mlp.down_proj")))
    result = verified(model, source)
    assert (result.verdict, not_run(result)) == (
        Verdict.INCOMPLETE,
        ["model.layers.0.mlp.drop", "model.layers.0.mlp.lift"],
    )
    model.tensors["model.layers.0.mlp.drop.weight_packed"] = model.tensors[
        "model.layers.0.mlp.drop.weight_packed"
    ].roll(1, 0)
    assert list(causes(verified(model, source))) == ["model.layers.0.mlp.drop"]
    # The norm may well feed `lift`, which has not changed with it.
    model = compressed(renamed(rescaled(llama(), "post_attention_layernorm", "mlp.gate_proj")))
    assert "model.layers.0.mlp.lift" in not_run(verified(model, source))


def test_awqs_scales_for_an_activation_must_undo_the_next_layer():
    model, scales = Model.read(STORED / "starcoder2-autoawq"), "model.layers.0.mlp.act.scales"
    assert model.tensors[scales].max() > 1.3 * model.tensors[scales].min()
    model.tensors[scales] = 1 / model.tensors[scales]
    assert causes(verified(model, STORED / "starcoder2")) == {"model.layers.0.mlp.c_proj": "rescaled channels"}


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_factor_passes_through_relu_and_not_through_gelu(activation):
    source = tiny_model("Starcoder2ForCausalLM", hidden_act=activation, use_bias=False)
    result = verified(compressed(rescaled(source, "mlp.c_fc", "mlp.c_proj")), source)
    assert result.verdict is (Verdict.PASS if activation == "relu" else Verdict.FAIL)


def test_a_fused_gate_under_the_names_of_a_plain_mlp_is_unknown_wiring():
    """ChatGLM's dense_h_to_4h holds the gate and then the rows that AWQ rescales."""

    def fused(model):
        mlp, tensors = "model.layers.0.mlp", model.tensors
        first = torch.cat([tensors[f"{mlp}.gate_proj.weight"], tensors[f"{mlp}.up_proj.weight"]])
        second = tensors[f"{mlp}.down_proj.weight"]
        return Model({f"{mlp}.dense_h_to_4h.weight": first, f"{mlp}.dense_4h_to_h.weight": second}, {})

    result = verified(compressed(fused(rescaled(llama(), "mlp.up_proj", "mlp.down_proj"))), fused(llama()))
    assert (result.verdict, len(not_run(result))) == (Verdict.INCOMPLETE, 2)


def test_gemmas_norms_may_have_had_one_added_and_taken_away():
    source = tiny_model("Gemma2ForCausalLM")
    model = compressed(source)
    model.tensors |= {name: weight + 1 - 1 for name, weight in source.tensors.items() if "norm" in name}
    assert not torch.equal(model.tensors["model.norm.weight"], source.tensors["model.norm.weight"])
    assert verified(model, source)
    model.tensors["model.norm.weight"] = source.tensors["model.norm.weight"] + 1
    assert list(causes(verified(model, source))) == ["model.norm.weight"]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# The checkpoint's settings, the source's, and what must be named; None if they mean the same.
SETTINGS = [
    ({"rope_parameters": {"rope_theta": 1e5, "rope_type": "default"}}, {"rope_theta": 1e5, "rope_scaling": None}, None),
    ({"rope_parameters": YARN | {"rope_theta": 1e5}}, {"rope_theta": 1e5, "rope_scaling": OLD_YARN}, None),
    ({"use_cache": False, "dtype": "float16", "pad_token_id": 5, "_name_or_path": "x", "exported_by": "y"}, {}, None),
    ({}, {"rope_theta": 1e5}, "rope_theta"),
    ({"rope_scaling": YARN}, {}, "rope_type is 'yarn'"),
    ({}, {"rope_scaling": OLD_YARN}, "rope_type is unset"),
    ({"rope_scaling": YARN | {"beta_fast": 16}}, {"rope_scaling": YARN}, "beta_fast"),
    ({"sliding_window": None}, {"sliding_window": 512}, "sliding_window"),
    ({}, {"sliding_window": 512}, "sliding_window"),
    ({"max_position_embeddings": 512}, {"max_position_embeddings": 1024}, "max_position_embeddings"),
    ({"residual_multiplier": 1.0}, {"residual_multiplier": 0.22}, "residual_multiplier"),
    ({"extra": {"inner": 1}}, {"extra": {"inner": 2}}, "extra.inner"),
]


@pytest.mark.parametrize("model_type", ["mistral", "novel"])
@pytest.mark.parametrize(("held", "wanted", "words"), SETTINGS)
def test_every_setting_that_matters_is_compared(model_type, held, wanted, words):
    model, source = llama("W4A16").copy(), llama().copy()
    common = quantizers.SIZES | {"model_type": model_type}
    model.config, source.config = (
        common | held | {"quantization_config": model.config["quantization_config"]},
        common | wanted,
    )
    result = verified(model, source)
    if words is None:
        assert result
    else:
        assert list(causes(result)) == ["config.json"]
        assert_fails(result, words)


def test_a_setting_that_only_the_checkpoint_spells_out():
    model, source = llama("W4A16").copy(), llama().copy()
    del source.config["rms_norm_eps"]
    assert verified(model, source)  # it is the default
    for config in (model.config, source.config):
        config.update(model_type="novel", architectures=["Novel"])
    assert not_run(verified(model, source)) == ["config.json"]
