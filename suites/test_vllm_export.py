"""Stock vLLM loads an exported checkpoint, generates from it, and agrees with the bundle's dense twin at every site."""

import pytest
import torch

from samebits import dense_twin, load_bundle, write_bundle
from samebits.adapters.vllm.kernels import why_unloadable
from samebits.core.bits.seeded import Seeded
from samebits.engine.client import call
from samebits.engine.comparisons import Comparisons
from samebits.engine.launch import import_vllm, running_engine
from samebits.engine.samples import SeededEngine
from samebits.inference.export.writing import write_checkpoint
from samebits.models.parity.reference import Script, run_reference
from samebits.models.pretrained import load_causal_model
from samebits.models.saving import save_seeded_decoder

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]
SCRIPT = Script([Seeded("script", length).integers(3, 511, (length,)).tolist() for length in (43, 11)], decoded=3)

# vLLM has its own Qwen3, and runs Llama through transformers. Machete takes no groups of 32.
CASES = [
    pytest.param("qwen3", 128, ["machete", "marlin"], False, marks=pytest.mark.spread("qwen3"), id="qwen3"),
    pytest.param("llama", 32, ["marlin"], True, marks=pytest.mark.spread("llama"), id="tied-llama"),
]


@pytest.mark.parametrize(("model_type", "group_size", "kernels", "tied"), CASES)
def test_an_export_generates_and_agrees_with_the_dense_twin(
    model_type, group_size, kernels, tied, tmp_path, agrees, record
):
    vllm = import_vllm("cuda")
    source = save_seeded_decoder(model_type, tmp_path / "source", intermediate_size=384, tie_word_embeddings=tied)
    write_checkpoint(source, tmp_path / "export", group_size=group_size, device="cuda")
    write_bundle(source, tmp_path / "bundle", group_size=group_size)
    model = load_causal_model(str(source), "auto")
    dense_twin(model, load_bundle(tmp_path / "bundle", model).weights).save_pretrained(tmp_path / "twin")
    reference = run_reference(tmp_path / "twin", SCRIPT, "cuda", torch.bfloat16)

    backend = next((kernel for kernel in kernels if not why_unloadable(kernel)), "triton")
    with running_engine(tmp_path / "export", "cuda", skip_tokenizer_init=True, linear_backend=backend) as llm:
        served = llm.llm_engine.model_executor.driver_worker.get_model()
        chosen = [type(layer.scheme.kernel).__name__ for layer in served.modules() if hasattr(layer, "weight_packed")]
        record(int4_kernels=sorted(set(chosen)))
        assert len(chosen) >= 4 * model.config.num_hidden_layers

        greedy = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
        (answer,) = llm.generate([{"prompt_token_ids": SCRIPT.requests[1]}], greedy, use_tqdm=False)
        assert len(answer.outputs[0].token_ids) == 8
        compare = Comparisons(llm, SCRIPT)
        engine = SeededEngine(llm, tmp_path / "export", "cuda", compare, reference, call(llm, "describe"))
        agrees(engine, compare.with_reference(reference))
