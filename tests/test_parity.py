"""The measure of rounding error, with transformers on both sides."""

import pytest
import torch

from other_side import SCRIPT, held_against
from samebits import InputError, assert_same_bits
from samebits.models.parity.judging import first_parting, judge_bytes, judge_rounding
from samebits.models.parity.recorder import Recorder
from samebits.models.parity.reference import Reference, run_reference
from samebits.models.parity.structure import find_stack
from samebits.models.parity.trace import Rows, trace_from_bytes, trace_to_bytes
from samebits.models.pretrained import load_causal_model
from samebits.models.saving import save_seeded_decoder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeded_decoder("qwen3", tmp_path_factory.mktemp("model"))


def judged(folder, dtype, change):
    reference, model = run_reference(folder, SCRIPT, "cpu", dtype), load_causal_model(str(folder), dtype)
    change(model)
    return held_against(reference, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_another_order_of_rounding_passes(folder, dtype):
    outcomes = judged(folder, dtype, lambda model: model.set_attn_implementation("eager"))
    assert {outcome.status for outcome in outcomes} == {"pass"}
    assert outcomes[1].facts["sites"]["self_attn.attention"] != 1


SLIGHT_FAULTS = {
    "mlp.up_proj": (torch.bfloat16, lambda layer: layer.mlp.up_proj.weight.mul_(1.02)),
    "self_attn.k_norm": (torch.bfloat16, lambda layer: layer.self_attn.k_norm.weight[7:8].mul_(1.1)),
    "self_attn.attention": (torch.float16, lambda layer: setattr(layer.self_attn, "scaling", 1.01 * 32**-0.5)),
    "input_layernorm": (torch.float32, lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1e-5)),
}


@pytest.mark.parametrize("site", SLIGHT_FAULTS)
def test_a_slight_fault_is_traced_to_its_site_alone(folder, site):
    dtype, plant = SLIGHT_FAULTS[site]
    outcomes = judged(folder, dtype, lambda model: plant(model.model.layers[1]))
    assert first_parting(outcomes) == f"layers.1.{site}"
    assert [outcome.name for outcome in outcomes if outcome.status != "pass"] == ["layers.1"]


def test_the_precise_run_is_that_of_a_wider_model(folder):
    reference = run_reference(folder, SCRIPT, "cpu", torch.bfloat16)
    weight = load_causal_model(str(folder), torch.float64).model.layers[2].mlp.down_proj.weight
    exact = reference.rounded["layers.2.mlp.activation"].values.double() @ weight.T
    assert (reference.precise["layers.2.mlp.down_proj"].values - exact).abs().max() < 1e-5 * exact.abs().max()


def at(*values, dtype=torch.bfloat16):
    return {"logits": Rows(torch.tensor([[0, 0]]), torch.tensor([values], dtype=dtype))}


def test_a_near_tie_is_counted_and_not_failed():
    reference = Reference(at(8.0, 8.0, 1.0), at(8.01, 8.02, 1.0, dtype=torch.float32))
    (outcome,) = judge_rounding("", at(8.0625, 8.0, 1.0), reference)
    assert (outcome.status, outcome.facts["near_ties"]) == ("pass", 1)
    assert judge_rounding("", at(9.0, 8.0, 1.0), reference)[0].status == "fail"


def test_nothing_passes_unseen_or_not_finite():
    assert judge_bytes("", {}, at(1.0))[0].status == "not-run"
    assert judge_bytes("", at(torch.nan), at(torch.nan))[0].status == "fail"
    assert judge_bytes("", at(-0.0), at(0.0))[0].status == "fail"
    assert (
        judge_rounding("", at(0.0, 0.0), Reference(at(1.0, 2.0), at(1.0, 2.0, dtype=torch.float32)))[0].status == "fail"
    )


def test_a_boundary_that_is_visited_twice_fails():
    (rows,) = at(1.0).values()
    recorder = Recorder(substitutes={"layers.0.self_attn.attention": rows})
    recorder.visit(rows.places, "layers.0.self_attn.attention", rows.values.clone(), 1)
    with pytest.raises(InputError, match="visited twice"):
        recorder.visit(rows.places, "layers.0.self_attn.attention", rows.values.clone(), 1)


def test_a_trace_keeps_its_bytes_and_its_order():
    trace = {f"layers.{n}.input": at(float(n), -0.0)["logits"] for n in (9, 10, 2)}
    again = trace_from_bytes(trace_to_bytes(trace))
    assert list(again) == list(trace)
    assert_same_bits(again["layers.10.input"].values, trace["layers.10.input"].values)


def test_a_model_without_a_stack_of_layers_is_refused():
    with pytest.raises(InputError, match="no list of layers"):
        find_stack(torch.nn.TransformerEncoderLayer(8, 2))
