"""Parity of mixtures of experts and of other families, with transformers on both sides."""

import re

import pytest
import torch

from other_side import SCRIPT, failing_layers, held_against
from samebits.models.parity.judging import first_parting
from samebits.models.parity.reference import load_reference, run_reference
from samebits.models.parity.routing import steered
from samebits.models.parity.trace import Rows
from samebits.models.saving import save_seeded_decoder
from samebits.models.seeded_checkpoints import FAMILIES


def saved(model_type, folder, **settings):
    save_seeded_decoder(model_type, folder, **FAMILIES.get(model_type, {}) | {"num_hidden_layers": 2} | settings)
    return run_reference(folder, SCRIPT, "cpu", torch.bfloat16), load_reference(folder, "cpu", torch.bfloat16)


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    """A model with a shared expert, groups of experts and a router's bias, and its reference."""
    folder = tmp_path_factory.mktemp("model")
    return folder, saved("glm4_moe", folder)[0]


def with_fault(sharing, plant):
    model = load_reference(sharing[0], "cpu", torch.bfloat16)
    plant(model.model.layers[1].mlp)
    outcomes = held_against(sharing[1], model)
    assert failing_layers(outcomes) == ["layers.1"]
    return first_parting(outcomes), outcomes[1].message


SITES = {
    "gpt2": "input ln_1 self_attn.c_attn self_attn.attention self_attn.c_proj residual ln_2 mlp.c_fc mlp.activation "
    "mlp.c_proj",
    "olmo2": "input self_attn.q_proj self_attn.q_norm self_attn.k_proj self_attn.k_norm self_attn.v_proj "
    "self_attn.attention self_attn.o_proj post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.activation "
    "mlp.down_proj post_feedforward_layernorm",
    "mixtral": "input input_layernorm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.attention "
    "self_attn.o_proj residual post_attention_layernorm mlp.router mlp.routing mlp.experts",
}


@pytest.mark.parametrize("model_type", SITES)
def test_the_sites_are_found_whatever_the_names(model_type, tmp_path):
    reference, model = saved(model_type, tmp_path)
    model.set_attn_implementation("eager")
    outcomes = held_against(reference, model)
    assert not failing_layers(outcomes)
    assert sorted(outcomes[1].facts["sites"]) == sorted(SITES[model_type].split())


def test_two_swapped_experts_are_named_though_the_text_reaches_neither(tmp_path):
    reference, model = saved("mixtral", tmp_path, num_local_experts=48, intermediate_size=32)
    pair = (reference.feed["layers.1.mlp.routing"].values.sum(dim=0) == 0).nonzero().flatten()[[0, -1]].tolist()
    for stack in model.model.layers[1].mlp.experts.parameters():
        stack[pair] = stack[pair[::-1]]
    outcomes = held_against(reference, model)
    assert (failing_layers(outcomes), first_parting(outcomes)) == (["layers.1"], "layers.1.mlp.experts")
    assert all(re.search(rf"go to expert .*\b{expert}\b", outcomes[1].message) for expert in pair)


def test_an_expert_that_no_token_reaches_is_not_passed(tmp_path):
    outcomes = held_against(*saved("mixtral", tmp_path, num_local_experts=80, intermediate_size=8, num_hidden_layers=1))
    assert outcomes[0].status == "not-run"
    assert "no token went to expert" in outcomes[0].message


@pytest.mark.parametrize(
    ("site", "plant"),
    [
        ("mlp.router", lambda block: block.gate.weight.mul_(1.02)),
        ("mlp.routing", lambda block: block.gate.e_score_correction_bias.zero_()),
        ("mlp.experts", lambda block: setattr(block.gate, "routed_scaling_factor", 2.4)),
        ("mlp.shared_experts.up_proj", lambda block: block.shared_experts.up_proj.weight.mul_(1.02)),
    ],
)
def test_a_fault_in_the_mixture_is_traced_to_its_site(sharing, site, plant):
    assert with_fault(sharing, plant)[0] == f"layers.1.{site}"


class RoutesItself(torch.nn.Module):
    """Experts with the interface of vLLM's. Of two equal logits, their router takes the one that torch does not."""

    def __init__(self, experts):
        super().__init__()
        self.run, self.router = experts.forward, torch.nn.Module()
        self.router.select_experts = self.select

    def select(self, hidden_states, router_logits):
        torchs = torch.zeros_like(router_logits).float().scatter(1, router_logits.float().softmax(1).topk(2)[1], 1)
        chosen = (router_logits.float() - 1e-5 * torchs).topk(2).indices
        return router_logits.gather(1, chosen).float().softmax(dim=1), chosen

    def forward(self, hidden_states, router_logits):
        weights, chosen = self.router.select_experts(hidden_states=hidden_states, router_logits=router_logits)
        return self.run(hidden_states, chosen, weights)


def test_a_near_tie_is_counted_and_followed(tmp_path):
    model = saved("mixtral", tmp_path)[1]
    block = model.model.layers[1].mlp
    block.gate.weight[5] = block.gate.weight[2]
    model.save_pretrained(tmp_path / "tied")
    reference = run_reference(tmp_path / "tied", SCRIPT, "cpu", torch.bfloat16)
    ranked = reference.rounded["layers.1.mlp.router"].values.topk(3).values
    ties = int((ranked[:, 1] == ranked[:, 2]).sum())

    block.experts = RoutesItself(block.experts)
    block.forward = lambda hidden: block.experts(hidden[0], block.gate(hidden)[0])[None]
    outcomes = held_against(reference, model)
    assert not failing_layers(outcomes)
    assert outcomes[1].facts["near_ties"] == ties > 0


def test_lifted_logits_have_no_tie_in_the_models_dtype():
    places, chosen = torch.tensor([[0, 0]]), torch.tensor([[0.0, 1, 0, 1]])
    trace = {"mlp.router": Rows(places, torch.tensor([[-3.0, -3.0, -7.0, 0.001]])), "mlp.routing": Rows(places, chosen)}
    lifted = steered(trace, torch.bfloat16)["mlp.router"].values[0]
    assert lifted[1] > lifted[0] == -3


def test_a_router_that_cannot_be_reached_is_not_passed(sharing):
    outcomes = held_against(sharing[1], load_reference(sharing[0], "cpu", torch.bfloat16), lacking="mlp.rout")
    assert [outcome.status for outcome in outcomes[:2]] == ["pass", "not-run"]


def test_a_site_that_one_side_lacks_is_named_and_the_next_answers_for_it(sharing):
    model = load_reference(sharing[0], "cpu", torch.bfloat16)
    outcomes = held_against(sharing[1], model, lacking="mlp.up_proj")
    assert not failing_layers(outcomes)
    assert outcomes[0].facts["unmatched"] == ["mlp.up_proj"]
    model.model.layers[0].mlp.up_proj.weight.mul_(1.03)
    assert first_parting(held_against(sharing[1], model, lacking="mlp.up_proj")) == "layers.0.mlp.activation"
    assert held_against(sharing[1], model, lacking="layers.0.")[-1].status == "not-run"


@pytest.mark.parametrize(("projections", "site"), [("qk", None), ("q", "layers.1.self_attn.attention")])
def test_queries_and_keys_may_be_in_another_order_if_the_attention_is_right(tmp_path, projections, site):
    reference, model = saved("mistral", tmp_path)
    for letter in projections:  # negating the angle and swapping the halves of each head leaves their products
        weight = getattr(model.model.layers[1].self_attn, f"{letter}_proj").weight
        weight.copy_(weight.unflatten(0, (-1, 2, 16)).flip(1).flatten(0, 2))

    def negate(_, given, options):
        cos, sin = options["position_embeddings"]
        return given, options | {"position_embeddings": (cos, -sin)}

    model.model.layers[1].self_attn.register_forward_pre_hook(negate, with_kwargs=True)
    outcomes = held_against(reference, model)
    assert first_parting(outcomes) == site
    assert outcomes[1].facts["unmatched"] == ["self_attn.q_proj", "self_attn.k_proj"]
