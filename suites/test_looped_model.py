"""A looped model with packed weights equals its dense twin at every loop: small on the CPU, full size on a GPU."""

from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

from samebits import assert_same_bits, dense_twin, find_difference, install
from samebits.core.bits.digest import tensor_digest
from samebits.core.bits.seeded import Seeded
from samebits.models.looped import OURO_1_4B, SMALL, seeded_model, seeded_variants, twin_states

PROMPT_AND_TWO_STEPS = [24, 1, 1]


def gpu_bytes(device):
    return torch.cuda.memory_allocated() if device == "cuda" else 0


@pytest.fixture(scope="module")
def run(device):
    """The twin's answers, and then the packed model."""
    config = OURO_1_4B if device == "cuda" else SMALL
    model = seeded_model(config, device)
    weights = seeded_variants(model)
    tokens = Seeded("tokens").integers(0, config.vocab_size - 1, (2, sum(PROMPT_AND_TWO_STEPS))).to(device)
    steps = tokens.split(PROMPT_AND_TWO_STEPS, dim=1)

    expected = twin_states(model, weights, steps)
    embedded = model.model.embed_tokens(steps[0])
    probes = [
        dense_twin(model, weights, loop=loop).model(embedded, cache) for loop, cache in enumerate(model.new_cache())
    ]

    before = gpu_bytes(device)
    installation = install(model, weights, loops=config.loops)
    freed = before - gpu_bytes(device)
    return SimpleNamespace(
        config=config, model=model, weights=weights, steps=steps, expected=expected, probes=probes,
        installation=installation, freed=freed,
    )  # fmt: skip


def assert_equal_at_every_loop(actual, expected, what):
    names = [*(f"loop {loop}" for loop in range(len(expected) - 1)), "logits"]
    for name, actual_state, expected_state in zip(names, actual, expected, strict=True):
        assert expected_state.isfinite().all()
        assert_same_bits(actual_state, expected_state, what=f"{what}, {name}")


def test_equals_its_dense_twin_at_every_loop(run, record):
    cache = run.model.new_cache()
    for number, (step, expected) in enumerate(zip(run.steps, run.expected, strict=True)):
        assert_equal_at_every_loop(run.model(step, cache), expected, f"step {number}")
    record(model=asdict(run.config), digest=tensor_digest(*run.expected[-1]))


def test_the_variants_really_differ_by_loop(run):
    for loop, state in enumerate(run.probes):
        for other in run.probes[:loop]:
            assert find_difference(state, other).count > state.numel() // 2


def test_the_dense_weights_are_released(run, device, record):
    config = run.config
    per_layer = 4 * config.hidden_size**2 + 3 * config.hidden_size * config.intermediate_size
    assert run.installation.bytes_released == 2 * config.layers * per_layer
    assert run.installation.left_dense == ("lm_head",)
    if device == "cuda":
        assert run.freed >= run.installation.bytes_released
    record(bytes_held=run.installation.bytes_held, bytes_released=run.installation.bytes_released)


def test_a_captured_or_compiled_model_equals_the_twin_too(run, device):
    """A CUDA graph on the GPU. On the CPU, one traced graph: Inductor's fused norms would round differently."""
    if device == "cpu":
        states = torch.compile(run.model, fullgraph=True, backend="eager")(run.steps[0])
    else:
        tokens, graph = torch.zeros_like(run.steps[0]), torch.cuda.CUDAGraph()
        run.model(tokens)
        with torch.cuda.graph(graph):
            states = run.model(tokens)
        tokens.copy_(run.steps[0])
        graph.replay()
    assert_equal_at_every_loop(states, run.expected[0], "prompt")
