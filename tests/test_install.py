import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

import oracles
from samebits import GroupWeights, InputError, assert_same_bits, dense_twin, in_loop, install, pack, pack_model
from samebits.models.looped import OURO_1_4B, SMALL, LoopedModel, seeded_model, seeded_variants

LAST = "model.layers.1.mlp.down"
TOKENS = torch.arange(10)[None]


@pytest.fixture
def model():
    return seeded_model(SMALL, "cpu")


def with_last(weights, **changes):
    weights[LAST] = replace(weights[LAST], **changes)


def infinite(weight):
    return replace(weight, scales=torch.full_like(weight.scales, torch.inf))


def tie(model, weights):
    model.model.layers[1].mlp.down_proj.weight = model.model.layers[0].mlp.down_proj.weight


def alias(model, weights):
    model.extra = nn.Parameter(model.model.layers[1].mlp.down_proj.weight[3:], requires_grad=False)


REFUSALS = {
    "no packed weight for model.layers.1.mlp.down": lambda model, weights: weights.pop(LAST),
    "has no group model.layers.9": lambda model, weights: weights.update({"model.layers.9.mlp.down": weights[LAST]}),
    r"of shape \[128, 344\]": lambda model, weights: with_last(weights, shared=pack(torch.ones(128, 343).bfloat16())),
    "needs a packed torch.bfloat16": lambda model, weights: with_last(weights, shared=pack(torch.ones(128, 344))),
    "variants for 3 loops": lambda model, weights: with_last(weights, loops=weights[LAST].loops[:3]),
    "not None": lambda model, weights: with_last(weights, loops=(*weights[LAST].loops[:3], None)),
    "not finite": lambda model, weights: with_last(weights, loops=tuple(map(infinite, weights[LAST].loops))),
    "not frozen": lambda model, weights: model.model.layers[1].mlp.down_proj.requires_grad_(True),
    "down_proj.weight share memory": tie,
    "extra, .* share memory": alias,
    "hooks": lambda model, weights: model.model.layers[1].mlp.down_proj.register_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_leaves_the_model_untouched(model, cause):
    weights = seeded_variants(model)
    REFUSALS[cause](model, weights)
    modules, logits = list(model.modules()), model(TOKENS)[-1]
    with pytest.raises(InputError, match=cause):
        install(model, weights, loops=SMALL.loops)
    assert list(model.modules()) == modules
    assert_same_bits(model(TOKENS)[-1], logits)


def test_bytes_are_counted_and_the_dense_weights_are_freed(model):
    dense = weakref.ref(model.model.layers[0].self_attn.k_proj.weight)
    installation = install(model, pack_model(model))
    gc.collect()
    assert dense() is None
    # Per layer: 4 * 128 + 2 * 344 rows of 128 columns, and 128 rows of 344 columns in 11 groups.
    assert installation.bytes_released == 2 * 2 * (1200 * 128 + 128 * 344)
    assert installation.bytes_held == 2 * (1200 * (64 + 2 * 4) + 128 * (172 + 2 * 11))
    with pytest.raises(InputError, match="is a PackedLinear"):
        install(model, {})


def test_a_selected_group_needs_its_loop_and_a_shared_one_does_not(model):
    weights = seeded_variants(model)
    weights["model.layers.0.mlp.gate_up"] = GroupWeights(weights["model.layers.0.mlp.gate_up"].shared)
    install(model, weights, loops=SMALL.loops)
    x, layer = torch.ones(1, 128).bfloat16(), model.model.layers[0]
    assert layer.mlp.up_proj(x).shape == (1, 344)
    with pytest.raises(RuntimeError, match="in_loop"):
        layer.self_attn.q_proj(x)
    for loop in (-1, 4):
        with in_loop(loop), pytest.raises(RuntimeError, match=f"current loop is {loop}"):
            layer.self_attn.q_proj(x)


def test_training_is_refused(model):
    install(model, pack_model(model))
    with pytest.raises(RuntimeError, match="inference only"):
        model.model.layers[0].mlp(torch.ones(1, 128, dtype=torch.bfloat16, requires_grad=True))


def test_fused_layers_and_biases():
    block = nn.ModuleDict({"qkv_proj": nn.Linear(40, 24), "o_proj": nn.Linear(8, 40)}).requires_grad_(False)
    dense, bias, x = oracles.pack(block.qkv_proj.weight, 32)[2], block.qkv_proj.bias, torch.rand(3, 40)
    install(block, pack_model(block))
    assert_same_bits(block.qkv_proj(x), nn.functional.linear(x, dense, bias))


def test_a_partial_group_or_unknown_naming_is_refused():
    with pytest.raises(InputError, match="needs q_proj, k_proj, v_proj"):
        pack_model(nn.ModuleDict({"q_proj": nn.Linear(8, 8)}))
    with pytest.raises(InputError, match="no projections"):
        pack_model(nn.Sequential(nn.Linear(8, 8)))


def test_the_looped_model_has_ouros_size():
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in LoopedModel(OURO_1_4B).parameters())
    assert round(parameters / 1e9, 1) == 1.4


def test_the_looped_models_cache_gives_what_the_whole_sequence_gives():
    model = seeded_model(SMALL, "cpu", torch.float64)
    cache = model.new_cache()
    stepwise = torch.cat([model(step, cache)[-1] for step in TOKENS.split([6, 3, 1], dim=1)], dim=1)
    torch.testing.assert_close(stepwise, model(TOKENS)[-1], rtol=0, atol=1e-4)  # softmax runs in float32


def test_smollm2_gives_its_dense_twins_logits_on_real_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = "The river had risen in the night, and by morning the lower road was under water. The capital of France is"
    tokens = tokenizer(text, return_tensors="pt").input_ids
    original, weights = model(tokens).logits, pack_model(model)
    twin = dense_twin(model, weights)
    key = model.model.layers[7].self_attn.k_proj.weight
    assert_same_bits(twin.model.layers[7].self_attn.k_proj.weight, oracles.pack(key, 32)[2])

    installation = install(model, weights)
    assert (installation.groups, installation.left_dense) == (4 * 30, ("lm_head",))
    logits = model(tokens).logits
    assert_same_bits(logits, twin(tokens).logits)
    assert not torch.equal(logits, original)
    assert (logits.argmax(-1) == original.argmax(-1)).float().mean() > 0.5  # and it is still that language model
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_same_bits(*(torch.stack(side.generate(tokens, **options).logits) for side in (model, twin)))
