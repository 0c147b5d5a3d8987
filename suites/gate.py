"""The measurements of `samebits bench`, which alone collects this file. The command holds them to a baseline."""

import gc
import statistics
import time
from dataclasses import asdict

import pytest
import torch

from samebits.core.errors import InputError
from samebits.core.files.python_files import import_file
from samebits.core.verdict import REFUSED
from samebits.harness.benchmark import Setup, timed_pairs
from samebits.harness.discovery import benchmarks_in
from samebits.harness.values import CannotTest, Fault
from samebits.jobs.bench.gate import timing_of

# Each block has its buffers elsewhere in memory, so that no lucky placement decides.
BLOCKS, SECONDS_A_BLOCK = {"cpu": 35, "cuda": 5}, 0.025
SECONDS_FOR_MORE_BLOCKS = 10


def pytest_generate_tests(metafunc):
    file, device = metafunc.config.getoption("samebits_benchmarks")
    scope = pytest.mark.cpu if device == "cpu" else pytest.mark.gpu
    try:
        found = list(benchmarks_in(vars(import_file(file)), device))
        if not found:
            raise InputError(f"{file} has no Subject or Benchmark for {device} at module level")
        cases = [pytest.param(case, rows, device, id=name, marks=scope) for name, case, rows in found]
    except InputError as error:
        cases = [pytest.param(None, 0, device, marks=[scope, pytest.mark.skip(f"{REFUSED}{error}")])]
    metafunc.parametrize(("case", "rows", "target"), cases)


@torch.no_grad()
def test_time(case, rows, target, in_rounds, record):
    blocks, floors, workloads, started = [], [], [], time.monotonic()

    def one_block():
        if len(blocks) < 5 or time.monotonic() - started < SECONDS_FOR_MORE_BLOCKS:
            setup = Setup(case, rows, torch.device(target))
            blocks.append(timed_pairs(setup, SECONDS_A_BLOCK))
            setup.require_right_output()
            floors.append(setup.floor_seconds())
            if not workloads:
                workloads.append(setup.workload)
        return statistics.median(seconds for seconds, _ in blocks[-1])

    gc.disable()
    try:
        in_rounds(one_block, BLOCKS[target])
    except Fault as fault:
        pytest.fail(f"the timed output is wrong, so it has no time\n{fault}", pytrace=False)
    except CannotTest as obstacle:
        pytest.skip(str(obstacle))
    finally:
        gc.enable()
    timing = timing_of(blocks) | {"floor_seconds": floors[0]}
    if (seconds := timing["seconds"]) < floors[0]:
        pytest.fail(f"{seconds:.3g} s is below the physical floor of {floors[0]:.3g} s: the work was not done", False)
    record(timing=timing, workload=asdict(workloads[0]))
