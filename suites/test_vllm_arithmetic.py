"""A receipt finds by itself why vLLM's norm and transformers' give different bytes."""

import pytest

import samebits
from samebits import contracts
from samebits.adapters import transformers, vllm

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]


@pytest.mark.parametrize(
    ("library", "rounding"), [(vllm, "once"), (transformers, "stepwise")], ids=["vllm", "transformers"]
)
def test_where_the_norm_rounds(library, rounding):
    """The contract is not told which rounding to expect."""
    subject = contracts.rms_norm(library.rms_norm.kernel, sizes={"K": 576}, max_rows=33)
    result = samebits.check(subject, "cuda", case="reference")
    assert not result.notable, result
    assert result.facts["arithmetic"]["subject"]["rounding"] == rounding
