"""Calibrated and rescaled checkpoints of a real model pass, and misread tensors among them fail by name."""

import json
import pydoc_data.topics
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import quantizers
from commands import samebits
from quantizers import SMOL, projections, write_checkpoint, write_model
from samebits import InputError, Result, Verdict
from samebits.core.bits.seeded import Seeded
from samebits.jobs.verify.verification import verify
from samebits.models.pretrained import load_pretrained
from verifying import causes

pytestmark = pytest.mark.xdist_group("calibration")
MEMBERS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
LAYOUT_OF = {"calibrated": "gptq", "rescaled": "awq", "rounded": "compressed-tensors"}


@pytest.fixture(scope="module")
def smol():
    """SmolLM2's weights, and three ways to quantize them, calibrated on 512 tokens of Python's own manual."""
    loaded, inputs = load_pretrained(SMOL, "cpu", "float32"), {}
    for name, module in loaded.model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given[0][0]}))
    loaded.model.model(torch.tensor([loaded.tokenizer(pydoc_data.topics.topics["exceptions"] * 2).input_ids[:512]]))
    state = {name: tensor.bfloat16() for name, tensor in loaded.model.state_dict().items() if name != "lm_head.weight"}
    rescaled = quantizers.awq_rescaled(state, lambda module: inputs[module].abs().mean(dim=0), 9, 3)
    kinds = {
        "calibrated": ({n: quantizers.gptq(w, inputs[n], 64) for n, w in projections(state).items()}, state),
        "rescaled": ({n: quantizers.rounded(w, 64, clip=0.9) for n, w in projections(rescaled).items()}, rescaled),
        "rounded": ({n: quantizers.rounded(w, 64, symmetric=True) for n, w in projections(state).items()}, state),
    }
    return SimpleNamespace(state=state, kinds=kinds, config=json.loads(loaded.model.config.to_json_string()))


def against(checkpoint, source, device="cpu"):
    verify(result := Result("verify", ""), str(checkpoint), str(source), device=device)
    return result


def misread(cause, weight, other, layout):
    if cause == "zero point off by one":
        return replace(weight, zeros=(weight.zeros + 1) % 16)
    if cause == "shifted scales":
        return replace(weight, scales=weight.scales.roll(1, dims=1))
    if cause == "swapped shards":
        return other
    dim = 0 if layout == "awq" else 1
    return replace(weight, nibbles=weight.nibbles.index_select(dim, torch.arange(weight.nibbles.shape[dim]) ^ 1))


CAUSES = ["zero point off by one", "nibble order", "swapped shards", "shifted scales"]


@pytest.mark.parametrize(("kind", "least_steps"), [("calibrated", 0.38), ("rescaled", 0.25)])
def test_the_whole_model_passes(smol, tmp_path, kind, least_steps):
    write_checkpoint(tmp_path / "checkpoint", LAYOUT_OF[kind], 64, *smol.kinds[kind], smol.config)
    run = samebits(tmp_path, "verify", "checkpoint", "--against", SMOL)
    run.assert_verdict("pass")
    judged = [check["facts"] for check in run.receipt["checks"] if "rms_steps" in check.get("facts", {})]
    assert len(judged) == 210
    assert sum(facts["rms_steps"] for facts in judged) / 210 > least_steps
    assert {facts["rescaled"] for facts in judged} >= {kind == "rescaled"}
    assert "error in steps" in run.output


@pytest.mark.parametrize("kind", LAYOUT_OF)
def test_each_misreading_is_named_in_every_kind_of_projection(smol, tmp_path, kind):
    """One tensor in each of 28 layers, and nothing else may be accused."""
    quantized, state = smol.kinds[kind]
    plan = enumerate((cause, member) for cause in CAUSES for member in MEMBERS)
    planted, expected = dict(quantized), {}
    for layer, (cause, member) in plan:
        name, other = f"model.layers.{layer}.{member}", f"model.layers.{layer + 1}.{member}"
        planted[name], expected[name] = misread(cause, quantized[name], quantized[other], LAYOUT_OF[kind]), cause
    assert (
        causes(against(write_checkpoint(tmp_path, LAYOUT_OF[kind], 64, planted, state, smol.config), SMOL)) == expected
    )


@pytest.fixture
def one_layer(smol, tmp_path):
    """judge(kind, change) verifies layer 28, whose outliers are the model's worst, after change(weights, state)."""

    def judge(kind, change, group_size=64):
        quantized, state, source = (
            {name.replace("model.layers.28.", "layers.0."): item for name, item in part.items() if ".28." in name}
            for part in (*smol.kinds[kind], smol.state)
        )
        change(quantized, state)
        config = smol.config | {"num_hidden_layers": 1}
        write_checkpoint(tmp_path / "checkpoint", LAYOUT_OF[kind], group_size, quantized, state, config)
        return against(tmp_path / "checkpoint", write_model(tmp_path / "source", source, config))

    return judge


GATE, UP, DOWN = (f"layers.0.mlp.{name}_proj" for name in ("gate", "up", "down"))
NORM = "layers.0.post_attention_layernorm.weight"


def edited(tensor, place, value):
    tensor = tensor.clone()
    tensor[place] = value(tensor[place])
    return tensor


def garbage(nibbles):
    return Seeded("garbage").integers(0, 15, nibbles.shape)


EDITS = {
    "rows of garbage": ("calibrated", "nibbles", slice(700, 706), garbage),
    "a page of garbage down eight columns": ("calibrated", "nibbles", (slice(300, 500), slice(64, 72)), garbage),
    "one flipped bit in plain rounding": ("rounded", "nibbles", (5, 77), lambda nibble: nibble ^ 4),
    "one doubled scale in plain rounding": ("rounded", "scales", (9, 2), lambda scale: 2 * scale),
    "all zeros": ("rounded", "nibbles", slice(None), lambda nibbles: 8),
    "all scales zero": ("calibrated", "scales", slice(None), lambda scales: 0),
    "all scales a third too large": ("calibrated", "scales", slice(None), lambda scales: 1.33 * scales),
    "all scales 7% too large": ("calibrated", "scales", slice(None), lambda scales: 1.07 * scales),
    "codes half a step low": (
        "calibrated",
        "nibbles",
        (slice(None), slice(0, None, 2)),
        lambda n: (n - 1).clamp(min=0),
    ),
    "codes that wrapped": ("calibrated", "nibbles", slice(None), lambda n: n.where((n < 15) | (garbage(n) > 1), 0)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_damage_that_has_no_name_still_fails(one_layer, edit):
    kind, part, place, value = EDITS[edit]

    def change(weights, state):
        weights[GATE] = replace(weights[GATE], **{part: edited(getattr(weights[GATE], part), place, value)})

    assert list(causes(one_layer(kind, change))) == [GATE]


def test_a_g_idx_of_the_right_counts_but_the_wrong_order(one_layer):
    def change(weights, state):
        weights.update({name: replace(weights[name], groups=weights[name].groups.flip(0)) for name in (GATE, DOWN)})

    assert causes(one_layer("calibrated", change)) == {GATE: "g_idx", DOWN: "g_idx"}


def test_zeros_under_huge_scales_are_not_within_half_a_step(one_layer):
    def change(weights, state):
        weights[GATE] = replace(weights[GATE], nibbles=0 * weights[GATE].nibbles + 8, scales=100 * weights[GATE].scales)

    assert list(causes(one_layer("rounded", change))) == [GATE]


@pytest.mark.parametrize("dim", [0, 1])
def test_halves_of_one_tensor_in_the_wrong_order(one_layer, smol, dim):
    def change(weights, state):
        weights[DOWN] = quantizers.rounded(state[f"{DOWN}.weight"].roll(256, dim), 64)

    assert causes(one_layer("rounded", change)) == {DOWN: "swapped shards"}


def test_shifted_scales_of_whole_rows_are_not_taken_for_rescaling(one_layer):
    def change(weights, state):
        weights.update({name: quantizers.rounded(w, w.shape[1]) for name, w in projections(state).items()})
        weights[UP] = replace(weights[UP], scales=weights[UP].scales.roll(1, 0))

    assert causes(one_layer("rounded", change, group_size=-1)) == {UP: "shifted scales"}


def test_a_rescaling_that_nothing_undoes_fails(one_layer, smol):
    def old_norm(weights, state):
        state[NORM] = smol.state["model.layers.28.post_attention_layernorm.weight"]

    def old_down(weights, state):
        weights[DOWN] = smol.kinds["rounded"][0]["model.layers.28.mlp.down_proj"]

    assert causes(one_layer("rescaled", old_norm)) == {GATE: "rescaled channels", UP: "rescaled channels"}
    assert causes(one_layer("rescaled", old_down)) == {DOWN: "rescaled channels"}


@pytest.mark.parametrize("kind", LAYOUT_OF)
@pytest.mark.parametrize("factor", [2, 0, -1])
def test_one_wrong_element_of_a_norm_is_not_taken_for_rescaling(one_layer, kind, factor):
    result = one_layer(
        kind, lambda _, state: state.update({NORM: edited(state[NORM], 17, lambda value: factor * value)})
    )
    assert result.failures
    assert all("post_attention_layernorm" in failure.name + failure.message for failure in result.failures)


def test_layers_left_dense_are_held_to_their_source_too(one_layer):
    def damaged(weights, state):
        del weights[UP]
        state[f"{UP}.weight"] = edited(state[f"{UP}.weight"], (3, 3), lambda value: 1.02 * value)

    assert one_layer("rescaled", lambda weights, state: weights.pop(DOWN))
    assert one_layer("rescaled", lambda weights, state: weights.pop(UP))
    assert list(causes(one_layer("rounded", damaged))) == [f"{UP}.weight"]
    assert "lacks it" in one_layer("rounded", lambda weights, state: state.pop(NORM)).failures[0].message


def seeded_state(names):
    shapes = {"q": (128, 128), "k": (64, 128), "v": (64, 128), "o": (128, 128), "gate": (256, 128), "up": (256, 128)}
    state = {f"layers.0.{name}.weight": torch.ones(128) for name in ("input_layernorm", "post_attention_layernorm")}
    for name in names:
        shape = shapes.get(name.split(".")[1].removesuffix("_proj"), (128, 256))
        state[f"layers.0.{name}.weight"] = sum(Seeded(name, term).uniform(shape, torch.float16) for term in range(3))
        state[f"layers.0.{name}.bias"] = Seeded(name).uniform(shape[:1], torch.float16)
    return state


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("cause", [None, "a bias left behind", *CAUSES])
def test_a_seeded_model_with_biases(tmp_path, cause, device):
    source, config = seeded_state(MEMBERS), {"num_attention_heads": 4, "num_key_value_heads": 2}
    widths = {name: weight.shape[1] for name, weight in projections(source).items()}
    state = quantizers.awq_rescaled(
        source, lambda name: Seeded(name).floats((widths[name],), torch.float32, (-2, 1)).abs(), 4, 2
    )
    quantized, expected = {name: quantizers.rounded(weight, 32) for name, weight in projections(state).items()}, {}
    if cause in CAUSES:
        quantized[UP], expected = misread(cause, quantized[UP], quantized[GATE], "awq"), {UP: cause}
    elif cause:
        state[f"{UP}.bias"], expected = source[f"{UP}.bias"], {f"{UP}.bias": None}
    write_checkpoint(tmp_path / "checkpoint", "awq", 32, quantized, state, config)
    assert (
        causes(against(tmp_path / "checkpoint", write_model(tmp_path / "source", source, config), device)) == expected
    )


def test_rescaling_in_an_unknown_architecture_is_neither_passed_nor_accused(tmp_path):
    source = {"h.0.norm.weight": torch.ones(128), "h.0.fc.weight": Seeded("fc").uniform((256, 128), torch.float16)}
    factors = Seeded("factors").floats((128,), torch.float16, (-1, 0)).abs()
    quantized = {"h.0.fc": quantizers.rounded(source["h.0.fc.weight"] * factors, 32)}
    write_checkpoint(tmp_path / "checkpoint", "awq", 32, quantized, {"h.0.norm.weight": 1 / factors}, {})
    assert against(tmp_path / "checkpoint", write_model(tmp_path / "source", source, {})).verdict is Verdict.INCOMPLETE
    with pytest.raises(InputError, match="is it the source"):
        against(tmp_path / "checkpoint", write_model(tmp_path / "other", {"other.weight": torch.ones(2, 2)}, {}))
