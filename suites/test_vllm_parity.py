"""Real engines with seeded models agree with transformers and with themselves, and each planted fault is traced."""

import runpy

import pytest

from samebits import InputError, write_bundle
from samebits.adapters.vllm.kernels import why_unloadable
from samebits.core import paths
from samebits.engine import inability, install_bundle
from samebits.models.parity.judging import first_parting

pytestmark = pytest.mark.vllm
FAULTS = runpy.run_path(str(paths.FIXTURES / "engine/faults.py"))


def traced(fault, engine, compare, site, record):
    with FAULTS[fault](engine.llm, 1):
        require_traced(fault, compare(), [site], record)


def traced_from_load(fault, engine, sites, record, *where):
    """Returns what is said of the layer. The fault shows at one of `sites`."""
    with FAULTS[fault](engine, 1, *where):
        outcomes = engine.compare.with_reference(engine.reference)
    require_traced(fault, outcomes, [f"layers.1.{site}" for site in sites], record)
    return outcomes[1].message


def require_traced(fault, outcomes, sites, record):
    assert first_parting(outcomes) in sites
    assert [outcome.name for outcome in outcomes if outcome.status != "pass"] == ["layers.1"]
    record(fault=f"engine.{fault}", caught_by=outcomes[0].group, case=first_parting(outcomes))


def started(start_engine, kind, **settings):
    """Yields an engine with the kernels that vLLM chooses. If those for experts do not run here, Triton's are tried."""
    choices = [{}, {"moe_backend": "triton"}] if kind.startswith("moe") else [{}]
    if kind == "moe-w4a16" and why_unloadable("marlin"):  # trying it would spoil the next CUDA call
        del choices[0]
    for arguments in choices:
        engines = start_engine(kind, engine_arguments=arguments, **settings)
        try:
            with inability.starting(has_users_arguments=False):
                engine = next(engines)
        except inability.CannotRun as error:
            reason = str(error)
        else:
            yield engine
            next(engines, None)
            return
    pytest.skip(reason)


@pytest.mark.spread("windowed")
class TestWindowedModelOfVllmsOwn:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start_engine):
        yield from start_engine("mistral", sliding_window=8)

    def test_agrees_with_transformers(self, engine, agrees):
        agrees(engine, engine.compare.with_reference(engine.reference))

    def test_repeats_itself(self, engine, agrees):
        agrees(engine, engine.compare.with_itself())

    @pytest.mark.parametrize("fault", ["adjacent_rotary_pairs", "window_one_key_too_wide"])
    def test_fault_in_attention_is_traced(self, engine, fault, record):
        traced(
            fault,
            engine,
            lambda: engine.compare.with_reference(engine.reference),
            "layers.1.self_attn.attention",
            record,
        )

    def test_unrounded_residual_is_traced(self, engine, record):
        """The probes' plain form would undo the fault, so the sound side runs first."""
        sound = engine.compare.run(plain=True).trace
        fault, site = "one_norm_of_the_unrounded_residual", "layers.1.post_attention_layernorm"
        traced(fault, engine, lambda: engine.compare.with_trace("engine against engine", sound), site, record)

    def test_changing_bit_is_traced(self, engine, record):
        traced(
            "a_bit_that_changes_from_run_to_run", engine, engine.compare.with_itself, "layers.1.mlp.activation", record
        )


@pytest.mark.spread("llama")
class TestLlamaThroughTransformers:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start_engine):
        yield from start_engine("llama")

    def test_agrees_with_transformers(self, engine, agrees):
        agrees(engine, engine.compare.with_reference(engine.reference))

    def test_packed_equals_its_dense_twin(self, engine, agrees, tmp_path):
        write_bundle(engine.folder, tmp_path / "bundle", device=engine.device)
        agrees(engine, engine.compare.with_twin(tmp_path / "bundle"))


@pytest.mark.gpu
@pytest.mark.spread("graphs")
class TestQwen3WithGraphs:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start_engine):
        yield from start_engine("qwen3", graphs=True)

    def test_agrees_with_transformers(self, engine, agrees):
        agrees(engine, engine.compare.with_reference(engine.reference))

    def test_graphs_equal_eager(self, engine, agrees):
        agrees(engine, engine.compare.with_graphs())

    def test_stale_weight_is_traced(self, engine, record):
        traced("weight_moved_after_capture", engine, engine.compare.with_graphs, "layers.1.mlp.down_proj", record)

    def test_a_bundle_is_refused(self, engine, tmp_path):
        write_bundle(engine.folder, tmp_path / "bundle", device=engine.device)
        with pytest.raises(InputError, match="captured graphs"):
            install_bundle(engine.llm, tmp_path / "bundle")


@pytest.mark.spread("moe")
class TestMixtureOfExperts:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start_engine):
        yield from started(start_engine, "moe")

    def test_agrees_with_transformers(self, engine, agrees):
        agrees(engine, engine.compare.with_reference(engine.reference))

    def test_swapped_experts_are_traced(self, engine, record):
        assert "expert 2 or 5" in traced_from_load("two_experts_swapped_at_load", engine, ["mlp.experts"], record)


@pytest.mark.spread("fp8-tensor")
class TestFp8WithOneScaleForEachTensor:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start_engine):
        yield from started(start_engine, "fp8-tensor")

    def test_agrees_with_transformers(self, engine, agrees):
        agrees(engine, engine.compare.with_reference(engine.reference))

    @pytest.mark.parametrize(
        "fused",
        ["self_attn.q_proj self_attn.k_proj self_attn.v_proj", "mlp.gate_proj mlp.up_proj"],
        ids=["qkv", "gate-up"],
    )
    def test_collapsed_scale_is_traced(self, engine, fused, record):
        message = traced_from_load("fused_scale_collapsed", engine, fused.split(), record, fused.split())
        assert "times the reference, which quantizing does not explain" in message


def on_the_gpu(kind):
    return pytest.param(kind, marks=[pytest.mark.gpu, pytest.mark.spread(kind)])


class TestOtherQuantizedModels:
    KINDS = ("fp8-block", "w4a16", "moe-fp8-row", "moe-fp8-tensor", "moe-fp8-block", "moe-w4a16")

    @pytest.fixture(params=[pytest.param("fp8-row", marks=pytest.mark.spread("fp8-row")), *map(on_the_gpu, KINDS)])
    def engine(self, start_engine, request):
        # In a Llama, vLLM fuses the activation with the quantizing of its blocks, so one site has no match.
        settings = {"family": "llama"} if request.param == "fp8-block" else {}
        yield from started(start_engine, request.param, **settings)

    def test_agrees_with_transformers(self, engine, agrees):
        agrees(engine, engine.compare.with_reference(engine.reference))
