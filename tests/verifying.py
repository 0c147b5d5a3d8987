"""Runs `verify` in this process, on models that a test has made."""

import tempfile
from functools import cache
from pathlib import Path

from quantizers import Model, compressed, tiny_model
from samebits import Result
from samebits.jobs.verify.verification import verify

STORED = Path(__file__).parent / "stored/checkpoints"


def verified(checkpoint, source=None, **options):
    """Each of the two is a folder or a Model."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [
            str(model.write(Path(scratch, name)) if isinstance(model, Model) else model) if model else None
            for name, model in (("checkpoint", checkpoint), ("source", source))
        ]
        verify(result := Result("verify", ""), *folders, **options)
    return result


def causes(result):
    return {failure.name: failure.facts.get("cause") for failure in result.failures}


def not_run(result):
    return [outcome.name for outcome in result.outcomes if outcome.status == "not-run"]


def assert_fails(result, *words):
    assert result.failures, result
    for word in words:
        assert any(word in str(failure) for failure in result.failures), result


@cache
def llama(preset=None):
    """A tiny Llama, dense or in one of compressed-tensors' schemes. It is shared: edit a copy."""
    return compressed(llama(), preset) if preset else tiny_model("LlamaForCausalLM")
