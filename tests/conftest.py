"""Tests of the harness itself. They are no part of a card's verdict."""

import pytest

from samebits.core.workers import collect_garbage_rarely, keep_freed_memory
from samebits.jobs.suites.hooks import pytest_runtest_setup  # noqa: F401

collect_garbage_rarely()
keep_freed_memory()


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    if not item.get_closest_marker("gpu") and not item.get_closest_marker("vllm"):
        item.add_marker(pytest.mark.cpu)
