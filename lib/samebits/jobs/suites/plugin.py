"""The pytest plugin. In other people's runs it only registers the markers: no torch, and no say in the exit code."""

from __future__ import annotations

import ctypes
import gc
import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

import pytest

from samebits.core.errors import shortage
from samebits.core.verdict import Outcome, Status

SCOPES = {"cpu": "needs only a CPU", "gpu": "needs an NVIDIA GPU", "vllm": "needs vLLM"}
_MOST_PRINTED = 4000  # characters


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("samebits", "set by samebits for the runs that it starts")
    group.addoption("--samebits-events", metavar="FILE", help="report each test to this file")
    group.addoption("--samebits-claims", metavar="DIR", help="share the tests with the other runs that claim them here")
    group.addoption("--samebits-only", metavar="ID", action="append", help="run just the tests with these ids")
    group.addoption("--samebits-benchmarks", nargs=2, metavar=("FILE", "DEVICE"), help="what the gate is to time")
    group.addoption("--samebits-soak", nargs=2, metavar=("MINUTES", "DEVICE"), help="how long to soak, and what")


def pytest_configure(config: pytest.Config) -> None:
    for marker, meaning in SCOPES.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")
    if events_file := config.getoption("samebits_events"):
        config.pluginmanager.register(_Recorder(events_file))


def name_of(node_id: str) -> tuple[str, str]:
    """Returns the suite and the check: `packing` and `codes[cuda]` for `test_packing.py::test_codes[cuda]`."""
    file, _, test = node_id.partition("::")
    return PurePath(file).stem.removeprefix("test_"), re.sub("^Test|(^|(?<=::))test_", "", test) or "collection"


class _Recorder:
    def __init__(self, events_file: str) -> None:
        from samebits.core.workers import Reporter

        self._reporter = Reporter(events_file)
        self._phases: list[pytest.TestReport] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        if (only := config.getoption("samebits_only")) is not None:
            items[:] = [item for item in items if item.nodeid in only]
        for item in items:
            if not any(item.get_closest_marker(scope) for scope in SCOPES):
                problem = f"it is in no scope: mark it {', '.join(SCOPES)}"
                self._send(item.nodeid, Outcome(*name_of(item.nodeid), Status.FAIL, problem))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Runs the batches that no other session has claimed. A batch is a file, or the tests of a `spread` key."""
        if not (claims := session.config.getoption("samebits_claims")):
            return None
        from samebits.core.workers import keep_freed_memory

        keep_freed_memory()
        batches: dict[object, list[pytest.Item]] = defaultdict(list)
        for item in session.items:
            mark = item.get_closest_marker("spread")
            batches[mark.args if mark else item.path].append(item)
        for number, batch in enumerate(sorted(batches.values(), key=_expected_seconds, reverse=True)):
            try:
                Path(claims, hashlib.sha256(batch[0].nodeid.encode()).hexdigest()).mkdir(parents=True)
            except FileExistsError:
                continue
            self._reporter.send("claimed", unclaimed=len(batches) - number - 1)
            # With the session as what follows, its fixtures stay for the next batch.
            for item, following in zip(batch, [*batch[1:], session], strict=True):
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            _release_memory()
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, pytest.TestReport]:
        from samebits.core.bits.difference import picture_facts

        report = yield
        if call.excinfo:
            errors = filter(None, [call.excinfo.value, call.excinfo.value.__context__])
            item.user_properties += picture_facts(*(line for error in errors for line in error.args)).items()
        if call.excinfo and (reason := shortage(call.excinfo.value) or _why_vllm_moved(item, call.excinfo.value)):
            report.outcome, report.longrepr = "skipped", ("", 0, reason)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            status = Status.FAIL if report.failed else Status.NOT_RUN
            self._send(report.nodeid, Outcome(*name_of(report.nodeid), status, report.longreprtext), report)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        files = {item.nodeid.partition("::")[0] for item in items if item.get_closest_marker("benchmark")}
        self._reporter.send("benchmarks", files=sorted(files))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._reporter.send("collected", node_ids=[item.nodeid for item in session.items])
        gc.freeze()  # what the imports made will stay, so later collections need not walk it

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._phases = []
        self._reporter.send("started", node_id=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._phases.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        phases = self._phases
        outcome = Outcome(*name_of(nodeid), *_status(phases), seconds=sum(phase.duration for phase in phases))
        outcome.facts = dict(phases[-1].user_properties)
        self._send(nodeid, outcome, phases[-1])

    def _send(
        self, node_id: str, outcome: Outcome, report: pytest.TestReport | pytest.CollectReport | None = None
    ) -> None:
        """Reports an outcome. What a failed test printed goes beside it, since it is for the terminal alone."""
        printed = report.capstdout + report.capstderr if report and outcome.status is Status.FAIL else ""
        self._reporter.send("outcome", node_id=node_id, outcome=asdict(outcome), printed=printed[-_MOST_PRINTED:])

    def pytest_unconfigure(self) -> None:
        from samebits.core.machine.identity import describe_process

        self._reporter.send("finished", process=describe_process())


def _expected_seconds(batch: list[pytest.Item]) -> float:
    """The longest batches start first, so that the sessions end together."""
    return max((mark.args[0] for item in batch for mark in item.iter_markers("slow")), default=0)


def _release_memory() -> None:
    """Gives the other sessions what the allocators hold ready for this one."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        with suppress(RuntimeError):  # a poisoned context shows in the next check
            torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)


def _why_vllm_moved(item: pytest.Item, error: BaseException) -> str | None:
    from samebits.core.machine.vllm_interface import why_moved

    return why_moved(error) if item.get_closest_marker("vllm") else None


def _status(phases: list[pytest.TestReport]) -> tuple[Status, str]:
    if failed := [phase for phase in phases if phase.failed]:
        return Status.FAIL, failed[0].longreprtext
    for phase in phases:
        if hasattr(phase, "wasxfail"):
            if phase.passed:
                return Status.FAIL, f"listed as a known failure, but it passed: {phase.wasxfail}"
            return Status.KNOWN_FAILURE if phase.when == "call" else Status.NOT_RUN, phase.wasxfail
        if phase.skipped:
            reason = phase.longrepr[2] if isinstance(phase.longrepr, tuple) else "skipped"
            return Status.NOT_RUN, reason.removeprefix("Skipped: ")
    return (Status.PASS, "") if any(phase.when == "call" for phase in phases) else (Status.NOT_RUN, "never called")
