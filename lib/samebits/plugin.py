"""The pytest plugin. In other people's runs it only registers the markers: no torch, and no say in the exit code."""

from __future__ import annotations

import re
import shlex
from collections.abc import Generator
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

import pytest

from samebits.verdict import Outcome, Status

SCOPES = {"cpu": "needs only a CPU", "gpu": "needs an NVIDIA GPU", "vllm": "needs vLLM"}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("samebits", "set by samebits for the runs that it starts")
    group.addoption("--samebits-events", metavar="FILE", help="report each test to this file")
    group.addoption(
        "--samebits-share", nargs=2, type=int, metavar=("I", "N"),
        help="run share I of N of the tests marked `spread`; share 0 is all the others",
    )  # fmt: skip
    group.addoption("--samebits-benchmarks", nargs=2, metavar=("FILE", "DEVICE"), help="what the gate is to time")
    group.addoption("--samebits-soak", nargs=2, metavar=("MINUTES", "DEVICE"), help="how long to soak, and what")


def pytest_configure(config: pytest.Config) -> None:
    for marker, meaning in SCOPES.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")
    if events_file := config.getoption("samebits_events"):
        config.pluginmanager.register(_Recorder(events_file))


def name_of(node_id: str) -> tuple[str, str]:
    """`test_packing.py::test_codes[cuda]` -> the suite and the check."""
    file, _, test = node_id.partition("::")
    return PurePath(file).stem.removeprefix("test_"), re.sub("^Test|(^|(?<=::))test_", "", test) or "collection"


def rerun_command(node_id: str, on_gpu: bool) -> str:
    return shlex.join(
        ["samebits", "card", "--device", "cuda" if on_gpu else "cpu", "-k", " and ".join(node_id.split("::")[1:])]
    )


class _Recorder:
    def __init__(self, events_file: str) -> None:
        from samebits.workers import Reporter

        self._reporter = Reporter(events_file)
        self._phases: list[pytest.TestReport] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        for item in items:
            if not any(item.get_closest_marker(scope) for scope in SCOPES):
                raise pytest.UsageError(f"{item.nodeid} is in no scope: mark it {', '.join(SCOPES)}")
        if share := config.getoption("samebits_share"):
            keys = [mark.args if (mark := item.get_closest_marker("spread")) else None for item in items]
            shares = {key: 1 + turn % share[1] for turn, key in enumerate(sorted(set(filter(None, keys))))}
            items[:] = [item for item, key in zip(items, keys, strict=True) if shares.get(key or (), 0) == share[0]]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, pytest.TestReport]:
        report = yield
        if call.excinfo and call.excinfo.typename in ("OutOfMemoryError", "MemoryError"):
            # A card too small for a check has given no wrong byte.
            report.outcome, report.longrepr = "skipped", ("", 0, f"out of memory: {call.excinfo.value}")
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            status = Status.FAIL if report.failed else Status.NOT_RUN
            outcome = Outcome(*name_of(report.nodeid), status, report.longreprtext)
            self._reporter.send("outcome", node_id=report.nodeid, outcome=asdict(outcome))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._reporter.send("collected", node_ids=[item.nodeid for item in session.items])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._phases = []
        self._reporter.send("started", node_id=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._phases.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        from samebits.bits.picture import illustrated

        phases = self._phases
        outcome = Outcome(*name_of(nodeid), *_status(phases), seconds=sum(phase.duration for phase in phases))
        outcome.facts = dict(phases[-1].user_properties)
        if outcome.status is Status.FAIL:
            illustrated(outcome)
            markers = phases[-1].keywords
            outcome.rerun = rerun_command(nodeid, "gpu" in markers or ("vllm" in markers and _has_gpu()))
        self._reporter.send("outcome", node_id=nodeid, outcome=asdict(outcome))

    def pytest_unconfigure(self) -> None:
        from samebits.card.identity import describe_process

        self._reporter.send("finished", process=describe_process())


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _status(phases: list[pytest.TestReport]) -> tuple[Status, str]:
    if failed := [phase for phase in phases if phase.failed]:
        return Status.FAIL, failed[0].longreprtext
    for phase in phases:
        if hasattr(phase, "wasxfail"):
            if phase.passed:
                return Status.FAIL, f"listed as a known failure, but it passed: {phase.wasxfail}"
            return Status.KNOWN_FAILURE if phase.when == "call" else Status.NOT_RUN, phase.wasxfail
        if phase.skipped:
            return Status.NOT_RUN, phase.longrepr[2] if isinstance(phase.longrepr, tuple) else "skipped"
    return (Status.PASS, "") if any(phase.when == "call" for phase in phases) else (Status.NOT_RUN, "never called")
