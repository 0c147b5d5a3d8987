"""Real vLLM with the real SmolLM2, through the command, in this process and in an engine's own."""

import runpy
from unittest import mock

import psutil
import pytest
import safetensors.torch
import torch

import oracles
from commands import samebits
from quantizers import SMOL
from samebits import DamagedData, InputError, assert_same_bits, write_bundle
from samebits.core import paths
from samebits.core.bits.seeded import Seeded
from samebits.core.files.model_files import find_folder, open_model
from samebits.engine import install_bundle, probes, running_engine
from samebits.engine.comparisons import Comparisons
from samebits.engine.inability import CannotRun
from samebits.engine.launch import import_vllm
from samebits.engine.samples import seeded_engine
from samebits.jobs.parity.worker import ParityRequest, script_for
from samebits.jobs.parity.worker import run as run_parity
from samebits.models.parity.judging import first_parting
from samebits.models.parity.reference import run_reference
from samebits.models.saving import save_seeded_decoder
from samebits.models.seeded_checkpoints import save_seeded_checkpoint

pytestmark = pytest.mark.vllm
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAULTS = runpy.run_path(str(paths.FIXTURES / "engine/faults.py"))


def test_smollm2_agrees_with_transformers_and_its_packed_engine_with_the_dense_twin(tmp_path):
    write_bundle(SMOL, tmp_path / "bundle")
    run = samebits(tmp_path, "parity", SMOL, "--against", "transformers", "--bundle", "bundle", "--tokens", 32)
    run.assert_verdict("pass")
    assert run.receipt["first_parting"] == {"engine against transformers": None, "packed against dense twin": None}
    assert sum(len(check["facts"].get("sites", ())) for check in run.receipt["checks"]) == 2 * (30 * 13 + 3)
    assert "layers.29" in run.output
    assert ("not vLLM's" in run.receipt["scope"]) == (DEVICE == "cpu")


def test_a_rotary_fault_in_one_layer_of_smollm2_is_traced():
    import_vllm(DEVICE)
    folder = find_folder(SMOL, with_tokenizer=True)
    script = script_for(open_model(folder), 24, None)
    reference = run_reference(folder, script, DEVICE, torch.bfloat16)
    with running_engine(SMOL, DEVICE, skip_tokenizer_init=True) as llm, FAULTS["adjacent_rotary_pairs"](llm, 17):
        outcomes = Comparisons(llm, script).with_reference(reference)
    assert [outcome.name for outcome in outcomes if outcome.status != "pass"] == ["layers.17"]
    assert first_parting(outcomes) == "layers.17.self_attn.attention"


def test_the_command_names_the_first_site_of_a_misconfigured_engine(tmp_path):
    save_seeded_decoder("qwen3", tmp_path / "model")
    wrong = 'hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 9000}}'
    run = samebits(
        tmp_path, "parity", "model", "--engine-arg", wrong, "--against", "transformers", "--against", "itself"
    )
    run.assert_verdict("fail")
    assert "first part at layers.0.self_attn.attention" in run.output
    assert run.receipt["first_parting"]["run against run"] is None


@pytest.mark.parametrize(
    ("model_type", "site"), [("qwen2_moe", "mlp.shared_expert.down_proj"), ("opt", "self_attn.out_proj")]
)
def test_other_families_agree_at_every_site(model_type, site, tmp_path):
    with seeded_engine(model_type, tmp_path / "model", DEVICE, num_hidden_layers=2) as engine:
        outcomes = engine.compare.with_reference(engine.reference)
    assert {outcome.status for outcome in outcomes} == {"pass"}
    assert site in outcomes[1].facts["sites"]
    assert not any("unmatched" in outcome.facts for outcome in outcomes)


def parity_in_this_process(folder, **engine_arguments):
    import_vllm(DEVICE)
    request = ParityRequest(str(folder), DEVICE, ["transformers"], "auto", 8, None, None, False, engine_arguments)
    return list(run_parity(request, mock.Mock()))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has a kernel for it")
def test_a_missing_kernel_is_no_fault_and_a_bad_argument_is_bad_input(tmp_path):
    folder = save_seeded_checkpoint("w4a16", tmp_path / "model", num_hidden_layers=1)
    with pytest.raises(InputError, match="does not take these arguments"):
        parity_in_this_process(folder, max_num_sequences=3)
    with pytest.raises(CannotRun, match=r"cannot run this model here.*cpu_gemm_wna16"):
        parity_in_this_process(folder)


def state_of(worker):
    modules = list(worker.get_model().modules())
    return (
        [(dict(vars(module)), [*module._forward_hooks, *module._forward_pre_hooks]) for module in modules],
        set(vars(worker.model_runner)),
        [parameter.data_ptr() for parameter in worker.get_model().parameters()],
    )


def test_every_way_of_ending_restores_the_engine(tmp_path):
    with seeded_engine("qwen3", tmp_path / "model", DEVICE) as engine:
        from vllm import ir

        write_bundle(engine.folder, tmp_path / "bundle")
        worker, trace = engine.llm.llm_engine.model_executor.driver_worker, engine.compare.run().trace
        before, priority = state_of(worker), ir.ops.rms_norm.get_priority()
        changes = {"plain": True, "twin": tmp_path / "bundle"}

        def assert_restored():
            assert (state_of(worker), ir.ops.rms_norm.get_priority()) == (before, priority)

        engine.compare.run(attention=trace, **changes)
        assert_restored()
        with pytest.raises(KeyboardInterrupt), probes(engine.llm, **changes):  # noqa: PT012
            assert state_of(worker) != before
            raise KeyboardInterrupt
        assert_restored()
        with pytest.raises(InputError, match="ran nothing"), probes(engine.llm):
            pass
        with pytest.raises(InputError, match="collect them first"), probes(engine.llm):
            install_bundle(engine.llm, tmp_path / "bundle")
        with pytest.raises(InputError, match="no bundle"):
            engine.compare.run(plain=True, twin=tmp_path)
        with pytest.raises(InputError, match="nothing was recorded"):
            engine.compare.run(
                attention={site: rows for site, rows in trace.items() if "layers.2" not in site}, **changes
            )
        assert_restored()
        assert_same_bits(engine.compare.run().trace["logits"].values, trace["logits"].values)

        # Two ranks need vLLM's compiled CPU ops, so the real engine's own config says that it is sharded.
        with (
            mock.patch.object(worker.vllm_config.parallel_config, "world_size", 2),
            pytest.raises(InputError, match="sharded"),
        ):
            install_bundle(engine.llm, tmp_path / "bundle")
        norm = worker.get_model().model.norm
        with (
            mock.patch.object(norm, "_forward_method", side_effect=ZeroDivisionError),
            pytest.raises(ZeroDivisionError),
        ):
            engine.compare.run(twin=tmp_path / "bundle")
        assert_restored()


def test_an_engine_in_its_own_process(tmp_path, monkeypatch):
    """The RPCs cross a socket here, which refuses pickles."""
    monkeypatch.delenv("VLLM_ALLOW_INSECURE_SERIALIZATION", raising=False)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    vllm = import_vllm(DEVICE)
    model, other = (save_seeded_decoder(kind, tmp_path / kind) for kind in ("qwen3", "mistral"))
    for source in (model, other):
        write_bundle(source, tmp_path / f"{source.name}-bundle")
    prompt = {"prompt_token_ids": Seeded("prompt").integers(3, 511, (140,)).tolist()}
    one_token = vllm.SamplingParams(temperature=0, max_tokens=1, detokenize=False)

    with running_engine(model, DEVICE, own_process=True, skip_tokenizer_init=True, enable_prefix_caching=True) as llm:
        assert not vllm.envs.VLLM_ALLOW_INSECURE_SERIALIZATION
        assert vllm.envs.VLLM_NO_USAGE_STATS
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        addresses = {
            socket.laddr.ip
            for process in processes
            for socket in process.net_connections()
            if socket.status == "LISTEN"
        }
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

        llm.generate(prompt, one_token)  # fills the prefix cache, which must not hide a position from the probes
        with probes(llm, twin=tmp_path / "qwen3-bundle") as twin:
            token = llm.generate(prompt, one_token)[0].outputs[0].token_ids[0]
        assert twin.trace["layers.0.input"].places.tolist() == [[0, position] for position in range(140)]
        stored = safetensors.torch.load_file(model / "model.safetensors")
        assert_same_bits(
            twin.trace["layers.0.input"].values, stored["model.embed_tokens.weight"][prompt["prompt_token_ids"]]
        )
        assert token == twin.trace["logits"].values.argmax()

        assert (
            "prefix cache"
            in llm.collective_rpc("samebits_install_bundle", args=(str(tmp_path / "qwen3-bundle"),))[0]["refused"]
        )
        with pytest.raises(InputError, match="wrong model"):
            install_bundle(llm, tmp_path / "mistral-bundle")
        with pytest.raises(DamagedData, match="SHA-256"):
            install_bundle(llm, tmp_path / "qwen3-bundle", sha256="0" * 64)
        report = install_bundle(llm, tmp_path / "qwen3-bundle", compare=True)
        dense = stored["model.layers.2.mlp.down_proj.weight"]
        error = (oracles.pack(dense, 32)[2].float() - dense.float()).abs()
        assert report["weights"]["model.layers.2.mlp.down_proj"] == {
            "elements": 128 * 352, "unequal": int(error.count_nonzero()), "largest_error": float(error.max()),
        }  # fmt: skip
        assert report["bytes_held"] < 0.3 * report["bytes_released"]
        with probes(llm) as packed:
            llm.generate(prompt, one_token)
        assert_same_bits(packed.trace["logits"].values, twin.trace["logits"].values)
        with pytest.raises(InputError, match="already holds"):
            install_bundle(llm, tmp_path / "qwen3-bundle")
