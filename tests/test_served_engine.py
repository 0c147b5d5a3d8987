"""`samebits parity --as-served` with real vLLM. On a CPU the engines are eager and the requests short, to save time."""

import pytest
import torch

from in_process import samebits
from quantizers import SMOL
from samebits.models.seeded_checkpoints import save_seeded_checkpoint

pytestmark = pytest.mark.vllm
QUICK = (
    () if torch.cuda.is_available() else ("--engine-arg", "enforce_eager=true", "--tokens", 80, "--dtype", "float32")
)
CONDITIONS = ["chunked prefill", "recycled blocks", "prefix cache", "mixed batches", "preemption"]


def test_smollm2_passes_and_every_condition_came_about(tmp_path):
    run = samebits(tmp_path, "parity", SMOL, "--as-served", *QUICK)
    run.assert_verdict("pass")
    counts = {check["name"]: check["facts"]["count"] for check in run.receipt["checks"] if "count" in check["facts"]}
    assert all(counts[condition] for condition in CONDITIONS)
    assert sum("kept_bytes" in check["facts"] for check in run.receipt["checks"]) == 10
    assert "cause" not in run.receipt


@pytest.mark.gpu  # it passes on a CPU too, where its two engines take 40 s
def test_the_argument_that_makes_the_difference_is_named_and_then_the_layer(tmp_path):
    save_seeded_checkpoint("dense", tmp_path / "model", num_hidden_layers=1)
    wrong = 'hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 9000}}'
    run = samebits(tmp_path, "parity", "model", "--as-served", "--engine-arg", wrong, *QUICK)
    run.assert_verdict("fail")
    assert run.receipt["cause"]["settings"] == ["hf_overrides"]
    assert "the setting that makes the difference: hf_overrides" in run.output
    assert "the sides first part at layers.0.self_attn.attention" in run.output
