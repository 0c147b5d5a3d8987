"""`samebits card`: the main job."""

from __future__ import annotations

import json
import math
import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.cli import options
from samebits.cli.options import Scope
from samebits.cli.terminal import progress_bar, say
from samebits.core.errors import InputError
from samebits.core.verdict import Result

if TYPE_CHECKING:
    from samebits.cli.judging import Watch
    from samebits.jobs.receipt.writer import ReceiptWriter

_MOST_LANES_A_SCOPE = 5


def card(
    device: options.Device = None,
    out: options.Out = Path("reports/card"),
    markers: options.Markers = None,
    keyword: options.Keyword = None,
    vllm: options.Vllm = None,
    soak: options.Soak = None,
    config: options.Config = None,
    lock_fd: options.LockDescriptor = None,
    timeout: options.Timeout = 600,
) -> None:
    """Run the shipped suites on this machine, and leave a receipt."""
    from samebits.cli.judging import Watch, judging

    with judging("card", "not yet chosen", out) as (result, writer):
        from samebits.core.machine import vllm_setup
        from samebits.core.machine.devices import choose_device, require_first_card
        from samebits.core.machine.identity import describe_machine, source_digests
        from samebits.jobs.guard.settings import read_settings
        from samebits.jobs.guard.solo import Guard

        _require_valid_filter(keyword)
        watch = Watch(Guard(read_settings(config), lock_fd), result, writer)
        if Scope.gpu in (markers or []):
            if device == "cpu":
                raise InputError("-m gpu and --device cpu contradict each other")
            device = device or "cuda"
        choice = choose_device(device)
        with_vllm = vllm_setup.installed_version() is not None if vllm is None else vllm
        available = {Scope.cpu: True, Scope.gpu: choice.device != "cpu", Scope.vllm: with_vllm}
        scopes = [scope for scope in available if (scope in markers if markers else available[scope])]
        if (soak is None and Scope.soak in (markers or [])) or math.isnan(soak or 0):
            raise InputError("a soak needs its length: --soak MINUTES")

        result.scope = ", ".join([*scopes, *([] if soak is None else [f"a soak of {soak:g} min"])])
        result.facts = {"machine": describe_machine(choice.device), "source": source_digests()}
        result.gaps += filter(
            None, [choice.gap, None if keyword is None else f"the run was filtered with -k {keyword!r}"]
        )
        if Scope.vllm in scopes and (problem := vllm_setup.why_unusable()):
            result.gaps.append(f"{problem} (--no-vllm leaves it out of the scope)")
            scopes.remove(Scope.vllm)
        if choice.device is not None:
            on_gpu = require_first_card(choice.device) != "cpu" and (scopes != [Scope.cpu] or soak is not None)
            with watch.holding(on_gpu):
                if scopes:
                    _run_suites(result, writer, watch, scopes, on_gpu, keyword, timeout)
                if soak is not None:
                    _run_soak(result, watch, soak, "cuda" if on_gpu else "cpu", timeout)


def _run_soak(result: Result, watch: Watch, minutes: float, device: str, patience: float) -> None:
    from samebits.jobs.suites.run import Lane, SuiteRun

    def on_tick() -> None:
        show_progress(time.monotonic() - started, 60 * minutes)
        watch.tick()

    first, started = len(result.outcomes), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="samebits-") as scratch, progress_bar("soaking") as show_progress:
        lane = Lane(["--samebits-soak", str(minutes), device], device != "cpu", file="soak.py")
        SuiteRun(result, Path(scratch), patience + 120, on_tick).run(lane)  # a stretch is silent for two minutes
    for outcome in result.outcomes[first:]:
        outcome.rerun = outcome.rerun and f"samebits card --device {device} -m soak --soak {minutes:g}"
    stretches = [outcome.facts["soak"] for outcome in result.outcomes[first:] if "soak" in outcome.facts]
    wrong, checked = (sum(stretch[key] for stretch in stretches) for key in ("wrong_bytes", "bytes_checked"))
    if stretches:
        say(f"soak: {wrong:,} wrong bytes of {checked:,}, over {stretches[0]['bytes_held'] / 2**30:,.1f} GiB of memory")


def _require_valid_filter(keyword: str | None) -> None:
    if keyword:
        from _pytest.mark.expression import Expression

        try:
            Expression.compile(keyword)
        except Exception as error:  # its type differs between pytest's releases
            raise InputError(f"-k {keyword!r} is not a pytest expression: {error}") from error


def _run_suites(
    result: Result,
    writer: ReceiptWriter,
    watch: Watch,
    scopes: list[Scope],
    on_gpu: bool,
    keyword: str | None,
    patience: float,
) -> None:
    import torch

    from samebits.cli.judging import process_facts
    from samebits.core.machine.vllm_setup import environment_for
    from samebits.jobs.card.speed import speed_summary
    from samebits.jobs.suites.run import Lane, SuiteRun

    filters = [] if keyword is None else [f"-k={keyword}"]

    selections = {Scope.cpu: "cpu", Scope.gpu: "gpu and not vllm", Scope.vllm: "vllm" if on_gpu else "vllm and not gpu"}

    def lane(scope: Scope, narrowing: str, options: list[str], threads: int) -> Lane:
        variables = environment_for("cuda" if on_gpu else "cpu") if scope is Scope.vllm else {}
        arguments = ["-m", f"{selections[scope]} and {narrowing}", *options, *filters]
        return Lane(arguments, on_gpu and scope is not Scope.cpu, threads, variables)

    def on_tick() -> None:
        show_progress(len(result.outcomes), len({node for lane in run.lanes for node in lane.collected}))
        watch.tick()

    with tempfile.TemporaryDirectory(prefix="samebits-") as scratch, progress_bar("checking") as show_progress:
        run = SuiteRun(result, Path(scratch), patience, on_tick)
        cores = len(os.sched_getaffinity(0))
        count = min(max(2, cores // 3), _MOST_LANES_A_SCOPE, cores)
        threads = min(torch.get_num_threads(), max(1, cores // (len(scopes) * count)))
        lanes = {
            (scope, number): lane(scope, "not benchmark", [f"--samebits-claims={scratch}/claims-{scope}"], threads)
            for scope in scopes
            for number in range(count)
        }
        result.facts["workers"] = {"processes": len(lanes), "threads_each": threads}
        run.run(*lanes.values())
        # The benchmarks come last and alone, so that nothing competes with them.
        timings = Path(scratch, "benchmark.json")
        # vLLM sets a process up for one device, so on the CPU it has no benchmark.
        chosen = " or ".join(f"({selections[scope]})" for scope in scopes if on_gpu or scope is not Scope.vllm)
        if chosen:
            run.run(Lane(["-m", f"({chosen}) and benchmark", f"--benchmark-json={timings}", *filters], on_gpu))
        if timings.exists() and timings.stat().st_size:
            writer.write_benchmarks(json.loads(timings.read_bytes()))

    if keyword is None:
        found = {scope for (scope, _), lane in lanes.items() if lane.collected}
        empty = [scope for scope in scopes if scope not in found]
        result.gaps += [f"no check of scope {scope} was found (-m and --no-vllm narrow the scope)" for scope in empty]
    if run.outside_scope:
        result.facts["outside_scope"] = sorted(run.outside_scope)
        result.scope += ", without " + " and ".join(sorted(reason.partition(":")[0] for reason in run.outside_scope))
    result.outcomes.sort(key=lambda outcome: (outcome.group, outcome.name))
    result.facts |= process_facts([lane.process for lane in run.lanes if lane.process])
    result.facts["speed"] = speed_summary(result.outcomes)
