"""What the shipped suites and the harness's own tests both need from pytest. Their conftest files import it."""

from __future__ import annotations

import pytest
import torch
from hypothesis import HealthCheck, settings

from samebits.core.machine import vllm_setup

settings.register_profile(
    "samebits", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("samebits")


def pytest_runtest_setup(item: pytest.Item) -> None:
    # `samebits card` reports any skip as incomplete.
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("vllm") and (problem := vllm_setup.why_unusable()):
        pytest.skip(problem)
