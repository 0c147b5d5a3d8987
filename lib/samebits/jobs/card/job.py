"""Runs the shipped suites and the soak under the solo guard."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from samebits.core.bytecode import compile_ahead, shared_bytecode
from samebits.core.errors import InputError
from samebits.core.machine import vllm_setup
from samebits.core.machine.capacity import usable_cores
from samebits.core.machine.devices import require_first_gpu
from samebits.core.verdict import Outcome
from samebits.harness.check import arithmetic_of
from samebits.jobs.card.pool import SessionPool
from samebits.jobs.card.speed import speed_summary
from samebits.jobs.guard.solo import Guard
from samebits.jobs.run import Run
from samebits.jobs.suites.run import PytestSession, require_valid_filter, suite_run

_SESSIONS_WORTH_COMPILING_FOR = 8
_IMPORTED_BY_SESSIONS = ("torch", "triton", "sympy", "numpy", "scipy", "transformers", "samebits")


@dataclass(frozen=True)
class ChosenChecks:
    """Which checks to run, as the options of `samebits card` say."""

    markers: Sequence[str] = ()  # the scopes; with none, every scope that this machine has
    keyword: str | None = None
    only: str | None = None
    vllm: bool | None = None
    soak: float | None = None
    shared: bool = False

    @property
    def filters(self) -> list[str]:
        """The arguments with which pytest leaves checks out."""
        options = {"-k": self.keyword, "--samebits-only": self.only}
        return [f"{option}={value}" for option, value in options.items() if value is not None]


def check_machine(run: Run, guard: Guard, device: str | None, selection: ChosenChecks, timeout: float) -> None:
    """Runs the suites of the selected scopes, and then any soak."""
    result, markers, vllm, soak = run.result, selection.markers, selection.vllm, selection.soak
    require_valid_filter(selection.keyword or "")
    if selection.shared and soak is not None:
        raise InputError("a soak fills the GPU's memory, so it cannot go with --shared")
    if "gpu" in markers and device == "cpu":
        raise InputError("-m gpu and --device cpu contradict each other")
    if (soak is None and "soak" in markers) or math.isnan(soak or 0):
        raise InputError("a soak needs its length: --soak MINUTES")
    device = run.choose_device(device or ("cuda" if "gpu" in markers else None))
    with_vllm = vllm_setup.installed_version() is not None if vllm is None else vllm
    available = {"cpu": True, "gpu": device != "cpu", "vllm": with_vllm}
    scopes = [scope for scope in available if (scope in markers if markers else available[scope])]
    result.scope = ", ".join([*scopes, *([] if soak is None else [f"a soak of {soak:g} min"])])
    result.scope += ", on a shared machine and without benchmarks" * selection.shared
    filters = {"-k": selection.keyword, "--only": selection.only}
    result.gaps += [f"the run was filtered with {flag} {text!r}" for flag, text in filters.items() if text is not None]
    if "vllm" in scopes and (problem := vllm_setup.why_unusable()):
        result.gaps.append(f"{problem} (--no-vllm leaves it out of the scope)")
        scopes.remove("vllm")
    if device is not None:
        on_gpu = require_first_gpu(device) != "cpu" and (scopes != ["cpu"] or soak is not None)
        with run.guarded(guard, on_gpu), shared_bytecode():
            if scopes:
                _run_suites(run, scopes, on_gpu, selection, timeout)
            if soak is not None:
                _run_soak(run, soak, "cuda" if on_gpu else "cpu", timeout)


def _run_soak(run: Run, minutes: float, device: str, timeout: float) -> None:
    first, started = len(run.result.outcomes), time.monotonic()
    timeout += 120  # a stretch is silent for two minutes
    with suite_run(run.result, timeout, lambda: run.tick(time.monotonic() - started, 60 * minutes)) as suites:
        suites.run(PytestSession(["--samebits-soak", str(minutes), device], device != "cpu", files=["soak.py"]))
    for outcome in run.result.outcomes[first:]:
        outcome.rerun = outcome.rerun and f"samebits card --device {device} -m soak --soak {minutes:g}"


def _run_suites(run: Run, scopes: list[str], on_gpu: bool, selection: ChosenChecks, timeout: float) -> None:
    result, filters = run.result, selection.filters
    expressions = {"cpu": "cpu", "gpu": "gpu and not vllm", "vllm": "vllm" if on_gpu else "vllm and not gpu"}

    def session_for(scope: str) -> PytestSession:
        variables = vllm_setup.environment_for("cuda" if on_gpu else "cpu") if scope == "vllm" else {}
        arguments = ["-m", f"{expressions[scope]} and not benchmark", f"--samebits-claims={suites.scratch}/{scope}"]
        return PytestSession([*arguments, *filters], on_gpu and scope != "cpu", threads, variables)

    def on_tick() -> None:
        run.tick(len(result.outcomes), len({node for session in suites.sessions for node in session.collected}))

    pool = SessionPool(scopes, session_for, on_gpu, most=len(scopes) if selection.only else None)
    threads = min(torch.get_num_threads(), max(1, usable_cores() // pool.size))
    if pool.size >= _SESSIONS_WORTH_COMPILING_FOR:
        compile_ahead([*_IMPORTED_BY_SESSIONS, *["vllm"] * ("vllm" in scopes)], pool.size)
    with suite_run(result, timeout, on_tick) as suites:
        result.facts["workers"] = {"processes": pool.size, "threads_each": threads}
        suites.run(*pool.first_sessions(), successor=pool.successor)
        if pool.size > 1:
            suites.repeat_alone_what_ran_short()
        # The benchmarks come last and alone, so that nothing competes with them.
        timings = suites.scratch / "benchmark.json"
        # vLLM sets a process up for one device, so on the CPU it has no benchmark.
        chosen = " or ".join(f"({expressions[scope]})" for scope in scopes if on_gpu or scope != "vllm")
        if chosen and not selection.shared and (files := sorted(suites.files_with_benchmarks)):
            arguments = ["-m", f"({chosen}) and benchmark", f"--benchmark-json={timings}", *filters]
            suites.run(PytestSession(arguments, on_gpu, files=files))
        run.writer.keep_benchmarks(timings)
    found = {scope for scope, sessions in pool.sessions.items() if any(one.collected for one in sessions)}
    empty = [scope for scope in scopes if scope not in found and not filters]
    result.gaps += [f"no check of scope {scope} was found (-m and --no-vllm narrow the scope)" for scope in empty]
    if selection.only is not None and not (result.outcomes or any(session.collected for session in suites.sessions)):
        raise InputError(f"--only {selection.only!r} is not the id of a check in this scope: a failure prints its id")
    for failure in result.failures:
        failure.rerun += " --shared" * (selection.shared and bool(failure.rerun))
    if suites.outside_scope:
        result.facts["outside_scope"] = sorted(suites.outside_scope)
        result.scope += ", without " + " and ".join(sorted(reason.partition(":")[0] for reason in suites.outside_scope))
    result.facts["arithmetic"] = arithmetic_by_kernel(result.outcomes)
    result.outcomes.sort(key=lambda outcome: (outcome.group, outcome.name))
    run.record_processes([session.process for session in suites.sessions if session.process])
    result.facts["speed"] = speed_summary(result.outcomes)


def arithmetic_by_kernel(outcomes: Sequence[Outcome]) -> dict[str, dict[str, str]]:
    """Returns what was measured of each library's kernel that the suites judged."""
    by_kernel = defaultdict(list)
    for outcome in outcomes:
        if "kernel" in outcome.facts:
            by_kernel[outcome.facts["kernel"]].append(outcome)
    return {kernel: found for kernel in sorted(by_kernel) if (found := arithmetic_of(by_kernel[kernel]))}
