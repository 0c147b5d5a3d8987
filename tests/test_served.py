"""The parts of `samebits parity --as-served` that need no engine. transformers stands on both sides."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest
import torch

from in_process import samebits
from samebits import assert_same_bits
from samebits.core.bits.seeded import Seeded
from samebits.core.halving import needed_for
from samebits.engine.served.schedule import make_schedule
from samebits.engine.served.settings import droppable, with_only
from samebits.models.parity.activations import rounded_to
from samebits.models.parity.following import following
from samebits.models.parity.logit_errors import measure
from samebits.models.parity.quantizing import CACHE_GRIDS
from samebits.models.parity.reference import load_reference
from samebits.models.parity.whole_requests import Attempt, RequestReference, columns_of
from samebits.models.seeded_checkpoints import save_seeded_checkpoint

TOKENS = Seeded("served").integers(3, 511, (40,)).tolist()
GROUPED_EXPERTS = {
    "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "first_k_dense_replace": 1,
    "moe_intermediate_size": 32, "n_shared_experts": 1,
}  # fmt: skip


def subsets(items):
    return [set(chosen) for size in range(len(items) + 1) for chosen in combinations(items, size)]


def test_halving_finds_every_set_of_needed_settings():
    for needed in subsets("abcdef"):
        assert set(needed_for(needed.issubset, "abcdef")) == needed


def test_halving_finds_one_setting_among_many_in_few_trials():
    for culprit in range(64):
        trials = []
        assert needed_for(lambda on: trials.append(on) or culprit in on, range(64)) == [culprit]  # noqa: B023
        assert len(trials) <= 1 + 2 * 6


def test_of_two_sufficient_settings_the_earlier_is_named():
    for first, second in combinations("abcde", 2):
        assert needed_for({first, second}.intersection, "abcde") == [first]


def test_a_trial_keeps_what_the_engine_needs_and_drops_the_rest():
    given = {"kv_cache_dtype": "fp8", "max_model_len": 900, "compilation_config": {"cudagraph_capture_sizes": [4]}}
    assert droppable(given) == ["kv_cache_dtype", "compilation_config"]
    assert with_only([], given) == {"max_model_len": 900, "enforce_eager": True, "async_scheduling": False}
    assert with_only(["compilation", "compilation_config", "async scheduling"], given) == {
        "max_model_len": 900,
        "compilation_config": {"cudagraph_capture_sizes": [4], "cudagraph_mode": "NONE"},
    }


@pytest.mark.parametrize(("longest", "block_size"), [(80, 16), (333, 16), (160, 32), (100, 128), (2720, 544)])
def test_no_request_is_longer_than_asked_or_has_nothing_to_decode(longest, block_size):
    requests = make_schedule(range(5000), longest, block_size).requests
    assert max(len(request.tokens) for request in requests) == longest
    assert all(0 < request.prompt_length < len(request.tokens) for request in requests)


def test_the_sample_of_a_vocabulary_has_both_its_ends():
    columns = columns_of(150_001).tolist()
    assert len(set(columns)) == 2048
    assert {0, 63, 149_937, 150_000} <= set(columns)
    assert columns_of(512).tolist() == list(range(512))


def test_an_e5m2_cache_rounds_as_torch_does():
    values = Seeded("e5m2").floats((4000,), torch.float32, (-20, 14))
    assert_same_bits(rounded_to(CACHE_GRIDS["fp8_e5m2"], values), values.to(torch.float8_e5m2).float())


@pytest.fixture(scope="module", params=["qwen3_moe", "glm4_moe"])
def mixture(request, tmp_path_factory):
    """A folder, and an engine for it: transformers with other kernels, whose routers' choices are noted."""
    options = {"model_type": "glm4_moe", **GROUPED_EXPERTS} if request.param == "glm4_moe" else {}
    folder = save_seeded_checkpoint("moe", tmp_path_factory.mktemp("mixture"), num_hidden_layers=2, **options)
    model = load_reference(folder, "cpu", torch.bfloat16)
    model.set_attn_implementation("eager")
    return RequestReference(folder, "cpu", torch.bfloat16), model


def attempt_of(model, tokens=TOKENS, request=0, routes=None):
    taken = torch.zeros(len(tokens), 2, model.config.num_experts_per_tok, dtype=torch.int64)

    def note(layer, _, given):
        taken[:, layer] = given[1]

    hooks = [
        layer.mlp.experts.register_forward_pre_hook(partial(note, number))
        for number, layer in enumerate(model.model.layers)
        if hasattr(layer.mlp, "experts")
    ]
    with following(model, routes):
        logits = model(torch.tensor([tokens])).logits[0]
    for hook in hooks:
        hook.remove()
    return Attempt(request, torch.arange(len(tokens)), logits, taken)


def test_a_router_takes_the_experts_that_it_is_given(mixture):
    own = attempt_of(mixture[1])
    assert_same_bits(attempt_of(mixture[1], routes=own.routes).logits, own.logits)
    others = attempt_of(mixture[1], TOKENS[::-1]).routes
    assert_same_bits(attempt_of(mixture[1], routes=others).routes.sort().values, others.sort().values)


def test_another_sound_implementation_is_within_the_limit(mixture):
    (measured,) = measure([attempt_of(mixture[1])], [TOKENS], mixture[0], 16)
    assert measured.was_followed
    assert 0.3 < measured.figure < 1.5


def test_an_expert_that_is_no_near_tie_is_accused_though_the_logits_follow_it(mixture):
    routes = attempt_of(mixture[1]).routes
    routes[17, 1] = next(other for other in routes[:, 1] if not torch.isin(other, routes[17, 1]).any())
    (measured,) = measure([attempt_of(mixture[1], routes=routes)], [TOKENS], mixture[0], 16)
    assert measured.figure > 3
    assert "at position 17, the router of layer 1" in measured.description


def test_a_cached_prefix_has_the_experts_of_the_request_that_wrote_it(mixture):
    forked = TOKENS[:35] + TOKENS[:5]
    whole = attempt_of(mixture[1], forked, request=1)
    rest = Attempt(1, whole.positions[32:], whole.logits[32:], whole.routes[32:])
    assert measure([attempt_of(mixture[1]), rest], [TOKENS, forked], mixture[0], 16)[1].figure < 1.5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda logits: logits[23].copy_(logits[22]), "at position 23"),
        (lambda logits: logits[:, 500].add_(0.25), "one entry of the vocabulary"),
        (lambda logits: logits[9, 3].fill_(torch.nan), "not finite at position 9"),
        (lambda logits: logits.zero_(), "off by"),
    ],
)
def test_wrong_logits_are_accused(mixture, change, words):
    sound = attempt_of(mixture[1])
    change(wrong := sound.logits.clone())
    (measured,) = measure([replace(sound, logits=wrong)], [TOKENS], mixture[0], 16)
    assert measured.figure > 3
    assert words in measured.description


@pytest.mark.parametrize(
    "options",
    [
        ("--against", "itself"),
        ("--bundle", "b"),
        ("--prompts", "p"),
        ("--tokens", 40),
        ("--engine-arg", "tensor_parallel_size=2"),
    ],
)
def test_what_cannot_go_with_as_served_is_refused(tmp_path, options):
    run = samebits(tmp_path, "parity", "model", "--as-served", *options)
    assert run.code == 2
    assert "--as-served" in run.output
