"""Ouro's architecture in a real engine: its loop variants, its initial state, and substituted attention."""

import pytest
import torch

from samebits import InputError, assert_same_bits, find_difference, write_bundle
from samebits.engine import Rows
from samebits.models.looped import SMALL, seeded_model
from samebits.models.parity.judging import first_parting
from samebits.models.saving import save_seeded_component

pytestmark = [pytest.mark.vllm, pytest.mark.spread("looped")]
SITE = "loop_2.layers.1.self_attn.attention"


@pytest.fixture(scope="module")
def engine(start_engine):
    yield from start_engine("ouro")


@pytest.fixture(scope="module")
def trace(engine):
    return engine.compare.run().trace


def test_agrees_with_the_plain_model(engine, agrees):
    agrees(engine, engine.compare.with_reference(engine.reference))


def test_starts_from_a_given_state(engine, trace):
    """Started from the state after loop 0, its loop 0 must give what loop 1 gave."""
    started = engine.compare.run(initial_state=trace["loop_0.norm"]).trace
    for loop in range(SMALL.loops - 1):
        assert_same_bits(started[f"loop_{loop}.norm"].values, trace[f"loop_{loop + 1}.norm"].values)


def test_substituted_attention_takes_the_place_of_its_own(engine, trace):
    assert_same_bits(engine.compare.run(attention=trace).trace["logits"].values, trace["logits"].values)
    silenced = trace | {SITE: Rows(trace[SITE].places, torch.zeros_like(trace[SITE].values))}
    substituted = engine.compare.run(attention=silenced).trace
    assert not substituted["loop_2.layers.1.self_attn.o_proj"].values.any()
    assert find_difference(substituted["logits"].values, trace["logits"].values)


def with_row(rows, place):
    return Rows(torch.cat([rows.places, torch.tensor([place])]), torch.cat([rows.values, rows.values[:1]]))


BROKEN_SUBSTITUTES = {
    "duplicate": ("duplicate boundary", lambda rows: with_row(rows, [1, 3])),
    "never visited": ("never visited", lambda rows: with_row(rows, [1, 99])),
    "never recorded": ("nothing was recorded", lambda rows: Rows(rows.places[:-1], rows.values[:-1])),
    "too narrow": ("128 wide", lambda rows: Rows(rows.places, rows.values[:, :64])),
}


@pytest.mark.parametrize("broken", BROKEN_SUBSTITUTES)
def test_a_broken_substitute_fails_and_leaves_the_engine_sound(engine, trace, broken):
    words, change = BROKEN_SUBSTITUTES[broken]
    with pytest.raises(InputError, match=words):
        engine.compare.run(attention=trace | {SITE: change(trace[SITE])})
    assert_same_bits(engine.compare.run().trace["logits"].values, trace["logits"].values)


def test_packed_equals_its_dense_twin_at_every_loop(engine, trace, agrees, tmp_path, record):
    """It comes last, since the bundle stays installed."""
    component = save_seeded_component(seeded_model(SMALL, "cpu"), engine.folder, tmp_path / "component")
    write_bundle(engine.folder, tmp_path / "bundle", component=component, device=engine.device)
    twin = engine.compare.run(twin=tmp_path / "bundle").trace
    assert find_difference(twin["logits"].values, trace["logits"].values)
    outcomes = engine.compare.with_twin(tmp_path / "bundle")
    agrees(engine, outcomes)
    assert {f"loop_{loop}.output" for loop in range(SMALL.loops)} <= {outcome.name for outcome in outcomes}
    installed = outcomes[-1].facts
    if engine.device == "cuda":
        freed = installed["card_bytes_before"] - installed["card_bytes_after"]
        assert freed > installed["bytes_released"] - 1.2 * installed["bytes_held"]

    model = engine.llm.llm_engine.model_executor.driver_worker.get_model()
    model.model.layers[1].mlp.down_proj.packed.variants[2].codes[5, 5] ^= 8
    site = "loop_2.layers.1.mlp.down_proj"
    assert first_parting(engine.compare.with_trace("packed against dense twin", twin)) == site
    record(fault="engine.one_flipped_code", caught_by="packed against dense twin", case=site)
