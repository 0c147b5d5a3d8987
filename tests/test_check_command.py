import json
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from commands import COMMAND, ROOT, environment, samebits

PREAMBLE = """
import ctypes, os, time, torch, samebits

def of(function, **options):
    return samebits.Subject(lambda device: function, lambda rows, g: (torch.randn(rows, 8, generator=g),), **options)
"""


def check(tmp_path, source, *arguments, target="my kernels.py"):
    (tmp_path / "my kernels.py").write_text(PREAMBLE + source)
    return samebits(tmp_path, "check", target, "--device", "cpu", *arguments)


def test_a_crash_a_hang_and_an_exit_each_cost_one_verdict(tmp_path):
    source = """
crashes = of(lambda x: ctypes.string_at(8))
hangs = of(lambda x: time.sleep(600))
exits = of(lambda x: os._exit(0), known_failures={"stays-in-bounds": "no excuse"})
sound = of(torch.relu, reference=torch.relu)
"""
    run = check(tmp_path, source, "--timeout", "10")
    run.assert_verdict("fail")
    verdicts = {name: subject["verdict"] for name, subject in run.receipt["subjects"].items()}
    assert verdicts == {"crashes": "fail", "hangs": "fail", "exits": "fail", "sound": "pass"}
    for cause in ("SIGSEGV", "hung", "exited early"):
        assert cause in run.output
    assert str(tmp_path) not in json.dumps(run.receipt)


def test_the_printed_command_reruns_just_that_case(tmp_path):
    run = check(
        tmp_path,
        "sound = of(abs, reference=abs)\nlate = of(lambda x: x + (len(x) > 32), reference=lambda x: x + 0)",
    )
    (command,) = [line.partition("rerun: ")[2] for line in run.output.splitlines() if "rerun: " in line]
    assert command.endswith("reference/rows=33")
    again = samebits(tmp_path, *shlex.split(command)[1:])
    again.assert_verdict("fail")
    assert [(check["group"], check["name"]) for check in again.receipt["checks"]] == [("late", "reference")]


def test_a_known_failure_passes_and_is_an_xfail(tmp_path):
    (tmp_path / "helper.py").write_text("from torch import sin")
    source = "from helper import sin\nentry = {'reference': '<upstream>'}\n"
    source += "known = of(lambda x: sin(x) + (len(x) > 8), reference=torch.sin, known_failures=entry)"
    run = check(tmp_path, source)
    run.assert_verdict("pass")
    skipped = ElementTree.parse(run.folder / "junit.xml").find(".//skipped")
    assert skipped.attrib == {"type": "pytest.xfail", "message": "<upstream>"}
    before = run.receipt["subjects"]["known"]["source"]
    (tmp_path / "helper.py").write_text("from torch import tanh as sin")
    assert check(tmp_path, source).receipt["subjects"]["known"]["source"] != before


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("import absent_module", "my kernels.py", ["does not import", "absent_module", "line 6"]),
        ("def broken(:", "my kernels.py", ["does not import", "SyntaxError"]),
        ("ctypes.string_at(8)", "my kernels.py", ["does not import", "SIGSEGV"]),
        ("", "my kernels.py", ["has no subject"]),
        ("relu = of(torch.relu)", "my kernels.py:gelu", ["'gelu'", "it has relu"]),
        ("", "absent.py", ["does not exist"]),
    ],
    ids=["import", "syntax", "crash", "empty", "name", "missing"],
)
def test_a_file_that_cannot_be_used_exits_with_2(tmp_path, source, target, words):
    check(tmp_path, source, target=target).assert_refused(*words)


def test_a_known_crash_is_seen_once_and_other_deaths_are_not_excused(tmp_path):
    source = """
from samebits import Adapter, KnownFailure
def dying(rows, die):
    return lambda x: die() if len(x) == rows else x * 2
def double(x):
    return x * 2
segfault = {"reference/rows=10": KnownFailure("its index overflows", crash="SIGSEGV")}
subjects = {
    "known": of(dying(10, lambda: ctypes.string_at(8)), reference=double, known_failures=segfault, max_rows=17),
    "other signal": of(dying(10, os.abort), reference=double, known_failures=segfault),
    "killed": of(dying(1, lambda: os.kill(os.getpid(), 9)), reference=double),
    "bad oracle": of(double, reference=dying(1, os.abort)),
}
missing = Adapter(samebits.contracts.int4_linear, print, requires=["absent-library"])
"""
    run = check(tmp_path, source)
    verdicts = {name: subject["verdict"] for name, subject in run.receipt["subjects"].items()}
    assert list(verdicts.values()) == ["pass", "fail", "incomplete", "incomplete"], run.output
    assert run.receipt["subjects"]["subjects[known]"]["checks"]["reference"] == "known-failure"
    assert len(run.receipt["subjects"]["subjects[known]"]["checks"]) == 8
    assert run.receipt["outside_scope"] == ["missing: absent-library is not installed"]
    assert run.receipt["scope"].endswith("without missing")


def test_a_changed_epsilon_shows_between_two_runs(tmp_path):
    source = """
weight = torch.rand(8)
eps = float(os.environ["EPS"])
norm = of(lambda x: torch.nn.functional.rms_norm(x, (8,), weight, eps), behaviour_only=True, max_rows=17)
"""
    (tmp_path / "norm.py").write_text(PREAMBLE + source)
    for folder, eps in (("before", "1e-6"), ("again", "1e-6"), ("after", "10")):
        run = samebits(tmp_path, "check", "norm.py", "--device", "cpu", EPS=eps)
        run.assert_verdict("pass")
        run.folder.rename(tmp_path / folder)
    assert "values were not checked for norm" in run.output
    samebits(tmp_path, "compare", "before", "again").assert_verdict("pass")
    changed = samebits(tmp_path, "compare", "before", "after")
    changed.assert_verdict("fail")
    assert "repeatable/rows=1" in changed.output


def test_one_line_turns_a_subject_into_pytest_tests(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        PREAMBLE + "from samebits import tests_for\n"
        "wrong_from_9 = lambda x: x.relu_() + (len(x) > 8)\n"
        "in_place = of(wrong_from_9, reference=torch.relu, known_failures={'reference': 'upstream'})\n"
        "test_in_place = tests_for(in_place, 'cpu')\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "samebits.jobs.suites.plugin", "-m", "cpu", "-q"]
    output = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True).stdout
    assert "FAILED test_mine.py::test_in_place[inputs-unchanged]" in output
    assert "1 failed, 6 passed, 1 xfailed" in output
    assert "test_mine.py:in_place --device cpu --seed 0 --case inputs-unchanged/rows=1" in output


@pytest.mark.parametrize("example", ["norm.py", "int4_layer.py", "triton_decoder.py", "own_contract.py"])
def test_the_examples_pass(tmp_path, example):
    run = samebits(tmp_path, "check", ROOT / "examples" / example, "--device", "cpu", TRITON_INTERPRET="1")
    run.assert_verdict("pass")
    assert run.receipt["peak_resident_bytes"] < 4 << 30


def test_the_detection_benchmark_runs():
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks/detection.py"], env=environment(), text=True)
    counts = json.loads(output.splitlines()[-1])
    assert counts["samebits"] == counts["faults"] > max(counts["assert_close"], counts["opcheck"])


def test_help_does_not_import_torch():
    done = subprocess.run([COMMAND[0], "-Ximporttime", *COMMAND[1:], "--help"], env=environment(), capture_output=True)
    assert b"check" in done.stdout
    assert b"torch" not in done.stderr


@pytest.mark.gpu
def test_a_poisoned_context_fails_that_subject_alone(tmp_path):
    source = "poisons = of(lambda x: x[torch.tensor([1 << 20], device='cuda')])\nsound = of(abs, reference=abs)"
    run = check(tmp_path, source, "--device", "cuda")
    assert {name: subject["verdict"] for name, subject in run.receipt["subjects"].items()} == {
        "poisons": "fail",
        "sound": "pass",
    }
    assert "poisoned the CUDA context" in run.output
