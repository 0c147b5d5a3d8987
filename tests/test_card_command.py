import json
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch

from commands import COMMAND, ROOT, Run, assert_files_say, environment, samebits
from samebits.core.verdict import Outcome, Result, Status
from samebits.jobs.receipt.writer import ReceiptWriter
from samebits.jobs.suites.run import rerun_command

HEADER = "import ctypes, os, time, pytest\npytestmark = pytest.mark.cpu\n"


def test_a_rerun_command_runs_its_check_and_none_with_a_like_name(tmp_path, checkout):
    for file in ("test_a.py", "test_b.py"):
        source = "@pytest.mark.parametrize('on', ['the CPU', 'the cpu', 'the CPU]s'])\ndef test_x(on): assert 0"
        (tmp_path / "suites" / file).write_text(HEADER + source)
    command = rerun_command("test_a.py::test_x[the CPU]", on_gpu=False) + " --shared"
    (check,) = checkout(*shlex.split(command)[2:]).receipt["checks"]
    assert (check["group"], check["name"], check["rerun"]) == ("a", "x[the CPU]", command)


def test_a_shared_run_has_no_benchmarks_and_says_so(tmp_path, checkout):
    (tmp_path / "suites/test_packing.py").write_text(HEADER + "def test_a(): assert 1")
    run = checkout("--shared")
    run.assert_verdict("pass")
    assert run.receipt["scope"] == "cpu, on a shared machine and without benchmarks"
    assert [check["group"] for check in run.receipt["checks"]] == ["packing"]
    assert not (run.folder / "benchmark.json").exists()
    assert "nanobind" not in run.output


@pytest.mark.parametrize(("capability", "compiled"), [((8, 6), ["e5m2"]), ((8, 9), ["e4m3", "e5m2"])])
def test_an_e4m3_cast_is_compiled_only_for_a_gpu_that_has_it(monkeypatch, capability, compiled):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert runpy.run_path(ROOT / "suites/test_fp8_casts.py")["compiled_targets"]("cuda") == compiled


@pytest.fixture
def checkout(tmp_path):
    """A bare copy of the project with one quick suite, and a function that runs `card` in it."""
    shutil.copytree(ROOT / "lib", tmp_path / "lib")
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    (tmp_path / "suites").mkdir()
    for name in ("conftest.py", "test_packing.py"):
        shutil.copy(ROOT / "suites" / name, tmp_path / "suites")
    (tmp_path / "suites/test_speed.py").write_text(
        HEADER + "def test_slow(race): race('adding', lambda: 2.0, {'peer': lambda: 1.0}, rounds=3)"
    )
    return lambda *arguments, **variables: samebits(
        tmp_path, "card", "--device", "cpu", "--no-vllm", *arguments, PYTHONPATH=str(tmp_path / "lib"), **variables
    )


def test_a_pass_leaves_a_full_receipt_that_names_nobody(tmp_path, checkout):
    run = checkout()
    run.assert_verdict("pass")
    receipt = run.receipt
    assert (receipt["schema"], receipt["scope"], receipt["ended"]) == ("samebits.receipt/1", "cpu", True)
    assert {"torch", "pytest"} <= receipt["machine"]["libraries"].keys()
    assert {"threads", "cpu_affinity", "nice", "card", "cuda"} <= receipt["machine"].keys()
    assert (
        len(receipt["source"]["library"]) == len(receipt["extensions"]["torch"]) == len(receipt["results_digest"]) == 64
    )
    assert receipt["peak_resident_bytes"] > 100 << 20
    assert receipt["speed"] == [{"topic": "adding", "peer": "peer", "cases": 1, "speedup": 0.5, "lowest": 0.5}]
    assert json.loads((run.folder / "benchmark.json").read_text())["benchmarks"][0]["stats"]["median"] == 2.0
    for file in run.folder.iterdir():
        for private in (str(tmp_path), sys.prefix, f'"{socket.gethostname()}"'):
            assert private not in file.read_text()


def test_the_users_pytest_settings_cannot_hide_a_wrong_byte(tmp_path, checkout):
    source = tmp_path / "lib/samebits/inference/packed/reference.py"
    source.write_text(source.read_text().replace(".round_()", ".trunc_()"))
    (tmp_path / "conftest.py").write_text("def pytest_collection_modifyitems(items): items.clear()")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -k refused")
    frozen = (tmp_path / "fixtures/digests.json").read_bytes()
    run = checkout(PYTEST_ADDOPTS="-k refused", PYTEST_PLUGINS="absent")
    run.assert_verdict("fail")
    assert "rerun: samebits card --device cpu --only 'test_packing.py::test_frozen_packing[" in run.output
    assert str(tmp_path) not in json.dumps(run.receipt)
    assert (tmp_path / "fixtures/digests.json").read_bytes() == frozen


def test_a_filtered_run_is_incomplete(checkout):
    run = checkout("-k", "test_frozen_packing[cpu-50-7-float16]")
    run.assert_verdict("incomplete")
    assert "1 check passed" in run.output


def test_asking_for_a_gpu_that_is_not_there_is_incomplete(tmp_path):
    run = samebits(tmp_path, "card", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    run.assert_verdict("incomplete")
    assert "no GPU" in run.output


@pytest.mark.parametrize("arguments", [("--device", "tpu"), ("-k", "a and"), ("--config", "absent.toml")])
def test_a_bad_call_exits_with_2(tmp_path, arguments):
    samebits(tmp_path, "card", *arguments).assert_refused(arguments[1])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda how: how.name)
def test_a_stopped_run_leaves_no_pass_and_no_process(tmp_path, how):
    ReceiptWriter(tmp_path).end(Result("card", "cpu", [Outcome("a", "b", Status.PASS)]))
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs inherit "ignore"
    command = [*COMMAND, "card", "--device", "cpu", "--out", tmp_path]
    process = psutil.Popen(command, env=environment(), preexec_fn=heed_interrupts)
    while not any("pytest" in child.cmdline() for child in process.children()):
        assert process.poll() is None
        time.sleep(0.1)
    time.sleep(0.5)
    workers = process.children(recursive=True)
    process.send_signal(how)
    code = process.wait(60)
    assert_files_say(tmp_path, "incomplete")
    if how != signal.SIGKILL:
        Run(code, "", tmp_path).assert_verdict("incomplete")
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []


def test_the_plugin_leaves_other_peoples_runs_alone(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.gpu\n"
        "def test_light(): assert 'samebits.jobs.suites.plugin' in sys.modules and 'torch' not in sys.modules\n"
        "def test_skipped(): pytest.skip()\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "samebits.jobs.suites.plugin", "--strict-markers"]
    assert subprocess.run(command, cwd=tmp_path, env=environment()).returncode == 0
