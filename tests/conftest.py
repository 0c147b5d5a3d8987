"""Tests of the harness itself. They are no part of a card's verdict."""

from functools import partialmethod

import pytest

from commands import fork_server
from samebits.core.workers import Worker, collect_garbage_rarely, keep_freed_memory
from samebits.jobs.suites.hooks import pytest_runtest_setup  # noqa: F401

collect_garbage_rarely()
keep_freed_memory()

# The longest files start first, so that xdist's workers end together.
LONGEST = ("scores", "check_command", "subjects", "verify_against", "fleet", "card_command", "gate")


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    if not item.get_closest_marker("gpu") and not item.get_closest_marker("vllm"):
        item.add_marker(pytest.mark.cpu)


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture
def forked_workers(monkeypatch):
    """The workers that this process starts are forks with torch imported, in place of new interpreters."""
    monkeypatch.setattr(Worker, "__init__", partialmethod(Worker.__init__, server=fork_server()))
