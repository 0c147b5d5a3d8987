"""Engines with their usual settings pass a busy schedule, and each planted fault is caught and traced to its cause."""

import runpy
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from samebits.core import paths
from samebits.core.bits.seeded import Seeded
from samebits.core.verdict import Result
from samebits.engine.launch import import_vllm, serving_engine
from samebits.engine.samples import SeededEngine
from samebits.engine.served.check import ServedCheck
from samebits.engine.served.driving import scheduler_of
from samebits.engine.served.schedule import (
    FEWEST_TOKENS,
    Condition,
    Request,
    Schedule,
    Wave,
    make_schedule,
    usual_tokens,
)
from samebits.models.seeded_checkpoints import save_seeded_checkpoint

pytestmark = pytest.mark.vllm
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AT_LOAD = runpy.run_path(str(paths.FIXTURES / "engine/faults.py"))
WHILE_SERVING = runpy.run_path(str(paths.FIXTURES / "engine/serving_faults.py"))
EAGER = {"enforce_eager": True}
FEW_GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 16, 64]}}
NGRAMS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


@contextmanager
def serving(kind, folder, arguments):
    import_vllm(DEVICE)  # before transformers brings Triton in
    save_seeded_checkpoint(kind, folder, num_hidden_layers=2)
    with serving_engine(folder, DEVICE, skip_tokenizer_init=True, max_num_batched_tokens=1024, **arguments) as llm:
        yield SeededEngine(llm, folder, DEVICE, compare=None, reference=None, facts={})


def check_of(engine):
    block_size, text = scheduler_of(engine.llm).block_size, Seeded("served").integers(3, 511, (2000,)).tolist()
    schedule = make_schedule(text, FEWEST_TOKENS if DEVICE == "cpu" else usual_tokens(DEVICE, block_size), block_size)
    return ServedCheck(engine.llm, engine.folder, DEVICE, schedule)


def passes(engine, record):
    result = Result("parity", "as served", check_of(engine).outcomes())
    record(
        counts={outcome.name: outcome.facts["count"] for outcome in result.outcomes if "count" in outcome.facts},
        rounding_errors=max(outcome.facts.get("rounding_errors", 0) for outcome in result.outcomes),
    )
    if not result:
        (pytest.fail if result.failures else pytest.skip)(repr(result))


def is_traced(engine, fault, conditions, site, record):
    check = check_of(engine)
    assert check.fails_under(check.settings.conditions)
    assert check.needed_conditions() == conditions
    assert check.first_parting(conditions) == site
    record(fault=f"engine.{fault}", caught_by="as served", case=" and ".join([*conditions, site]))


@pytest.mark.spread("served experts")
class TestEagerExperts:
    """Only an eager engine can go on to name the layer."""

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        with serving("moe", tmp_path_factory.mktemp("served"), EAGER) as engine:
            yield engine

    def test_passes(self, engine, record):
        passes(engine, record)

    def test_a_condition_that_never_came_about_is_not_passed(self, engine):
        one_request = Schedule([Wave([Request((5, 6, 7), prompt_length=2, arrival=0)])], budgets=[64])
        outcomes = ServedCheck(engine.llm, engine.folder, DEVICE, one_request).outcomes()
        assert [outcome.name for outcome in outcomes if outcome.status == "not-run"] == list(Condition)

    def test_changed_bytes_are_reported_and_count_only_in_batch_invariant_mode(self, engine):
        two_requests = Schedule([Wave([Request((5, 6, 7), 2, 0), Request((8, 9, 10), 2, 0)])], budgets=[64])
        check = ServedCheck(engine.llm, engine.folder, DEVICE, two_requests)
        with WHILE_SERVING["a_bit_that_depends_on_the_batch"](engine.llm):
            usual = check.outcomes()
            check.settings = replace(check.settings, batch_invariant=True)
            demanded = check.outcomes()[len(usual) :]
        assert [(one.status, one.facts["kept_bytes"]) for one in usual[-2:]] == [("pass", False)] * 2
        assert [one.status for one in demanded] == ["not-run" if DEVICE == "cpu" else "fail"] * 2

    @pytest.mark.parametrize(
        ("fault", "conditions"),
        [
            pytest.param("stale_cache_block", ["recycled blocks", "prefix cache"], id="stale_cache_block"),
            pytest.param("position_off_by_one_after_a_chunk", ["chunked prefill"], id="position_off_by_one"),
        ],
    )
    def test_fault_is_traced(self, engine, fault, conditions, record):
        with WHILE_SERVING[fault](engine.llm):
            is_traced(engine, fault, conditions, "layers.0.self_attn.attention", record)

    def test_swapped_experts_are_traced(self, engine, record):
        with AT_LOAD["two_experts_swapped_at_load"](engine, 1):
            is_traced(engine, "two_experts_swapped_at_load", [], "layers.1.mlp.experts", record)


@pytest.mark.spread("served fp8")
class TestEagerFp8:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        with serving("fp8-tensor", tmp_path_factory.mktemp("served"), EAGER) as engine:
            yield engine

    def test_position_fault_is_caught(self, engine):
        """In the logits, the noise of FP8 activations hides it."""
        with WHILE_SERVING["position_off_by_one_after_a_chunk"](engine.llm):
            assert check_of(engine).fails_under(list(Condition))

    def test_collapsed_scale_is_traced(self, engine, record):
        """Its error in the logits is within the noise of FP8 activations, so the comparison by layer catches it."""
        with AT_LOAD["fused_scale_collapsed"](engine, 1):
            is_traced(engine, "fused_scale_collapsed", [], "layers.1.self_attn.q_proj", record)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        pytest.param("dense", NGRAMS | {"kv_cache_dtype": "fp8"}, id="dense", marks=pytest.mark.spread("served dense")),
        pytest.param("moe-fp8-row", {}, id="moe-fp8", marks=pytest.mark.spread("served moe")),
        pytest.param("w4a16", {}, id="w4a16", marks=pytest.mark.spread("served w4a16")),
    ],
)
def test_a_compiled_engine_with_graphs_passes(kind, arguments, tmp_path, record):
    with serving(kind, tmp_path, FEW_GRAPHS | arguments) as engine:
        passes(engine, record)
