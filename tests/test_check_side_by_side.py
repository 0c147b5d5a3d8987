"""`samebits check` shares its imports and the machine among subjects, and no subject is the worse for it."""

import os
import textwrap

import pytest

from commands import samebits
from samebits.core.machine import capacity
from samebits.core.verdict import Outcome, Status
from samebits.harness.judge import Assignment
from samebits.jobs.check.company import is_in_doubt, settled
from samebits.jobs.check.judgements import KILLED, Judgement

PREAMBLE = """
import fcntl, os, pathlib, sys, tempfile, threading, time, torch, samebits

print(os.getpid(), file=open("imports", "a"))

def of(function, before=lambda: None):
    build = lambda device: before() and None or function
    return samebits.Subject(build, lambda rows, g: (torch.randn(rows, 8, generator=g),), reference=abs, max_rows=3)

def meet(count=2):
    "Returns once that many subjects have come here, which they can only do side by side."
    pathlib.Path(f"met-{os.getpid()}").touch()
    while len(list(pathlib.Path().glob("met-*"))) < count:
        time.sleep(0.01)
"""


def check(tmp_path, source, *arguments):
    (tmp_path / "kernels.py").write_text(PREAMBLE + textwrap.dedent(source))
    return samebits(tmp_path, "check", "kernels.py", "--device", "cpu", "--jobs", "2", *arguments)


def verdicts(run):
    return {name: subject["verdict"] for name, subject in run.receipt["subjects"].items()}


def imports(tmp_path):
    return len((tmp_path / "imports").read_text().split())


def test_the_file_is_imported_once_and_subjects_keep_their_order_and_their_state(tmp_path):
    source = """
        print("loading")
        offset = []
        def spoil():
            offset.append(1), torch.set_default_dtype(torch.float16), os.environ.update(SPOILED="1")
            pathlib.Path(tempfile.gettempdir(), "spoiled").touch()
        def unspoiled():
            assert torch.get_default_dtype() is torch.float32 and "SPOILED" not in os.environ
            assert not pathlib.Path(tempfile.gettempdir(), "spoiled").exists()
        slow = of(abs, lambda: meet(3))
        spoils = of(lambda x: x + len(offset), lambda: (spoil(), meet()))
        last = of(lambda x: abs(x) + len(offset), lambda: (unspoiled(), meet()))
    """
    run = check(tmp_path, source)
    assert list(verdicts(run).items()) == [("slow", "pass"), ("spoils", "fail"), ("last", "pass")], run.output
    assert list(dict.fromkeys(check["group"] for check in run.receipt["checks"])) == ["slow", "spoils", "last"]
    assert (imports(tmp_path), run.output.count("| loading")) == (1, 1)


def test_a_file_that_cannot_be_forked_is_imported_for_each_subject(tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        assert "triton" not in sys.modules
        os.environ["TRITON_INTERPRET"] = "1"
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        subjects = [of(lambda x: pool.submit(abs, x).result(60)) for _ in range(3)]
    """
    check(tmp_path, source).assert_verdict("pass")
    assert imports(tmp_path) == 3


def test_a_subject_that_another_got_in_the_way_of_is_judged_again_alone(tmp_path):
    source = """
        lock = []
        def take(error):
            if not lock:
                lock.append(open("lock", "w"))
                meet(3)
                try:
                    fcntl.flock(lock[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    lock.append(error)
                    pathlib.Path(f"refused-{os.getpid()}").touch()
                while len(list(pathlib.Path().glob("refused-*"))) < 2:
                    time.sleep(0.01)
            if lock[1:]:
                raise error
        errors = [MemoryError(), OSError("the port is taken"), RuntimeError("an allocation failed")]
        subjects = [of(abs, lambda error=error: take(error)) for error in errors]
        broken = of(lambda x: 1 / 0, meet)
    """
    run = check(tmp_path, source, "--jobs", "4")
    assert list(verdicts(run).values()) == ["pass", "pass", "pass", "fail"], run.output
    assert "the port is taken" not in run.output


def judgement(*outcomes, had_company=True):
    return Judgement(Assignment("a", "a.py", "cuda"), outcomes=list(outcomes), had_company=had_company)


def failure(message="wrong", **facts):
    return Outcome("a", "reference", Status.FAIL, message, "samebits check a.py:a --case reference/rows=3", facts=facts)


PASSED = Outcome("a", "reference", Status.PASS)


@pytest.mark.parametrize(
    ("first", "again", "status", "cases"),
    [
        (failure(fault=True), failure(fault=True), "fail", ["reference/rows=3"]),
        (failure(fault=True), PASSED, "not-run", ["reference/rows=3", None]),
        (failure(crash="poisoned the CUDA context"), PASSED, "not-run", ["reference/rows=3", None]),
        (failure("CUBLAS_STATUS_NOT_INITIALIZED"), PASSED, "pass", ["reference/rows=3", None]),
        (failure("poisoned: CUDA error: out of memory", crash="poisoned"), PASSED, "pass", [None]),
        (Outcome("a", "reference", Status.NOT_RUN, "out of memory: 8 GiB"), PASSED, "pass", [None]),
        (Outcome("a", "reference", Status.NOT_RUN, KILLED), failure(fault=True), "fail", [None]),
    ],
)
def test_a_failure_counts_only_if_it_comes_alone_too_and_wrong_bytes_never_pass(first, again, status, cases):
    asked = []
    doubted = judgement(first)
    assert is_in_doubt(doubted)
    result = settled(doubted, doubted.assignment, lambda one: asked.append(one.case) or judgement(again))
    assert ([outcome.status for outcome in result.outcomes], asked) == ([status], cases)


def test_what_company_cannot_explain_is_not_tried_again():
    assert not is_in_doubt(judgement(PASSED))
    assert not is_in_doubt(judgement(failure(), had_company=False))
    assert not is_in_doubt(judgement(failure(crash="hung: no progress for 600 s")))


def test_a_containers_limits_decide_how_many_processes_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "_own_cgroups", lambda: [tmp_path / "absent", tmp_path])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    for cores, memory, expected in (("max", 1000, 6), ("250000", "max", 3), ("max", 450, 1)):
        (tmp_path / "cpu.max").write_text(f"{cores} 100000\n")
        (tmp_path / "memory.max").write_text(f"{memory}\n")
        assert capacity.processes_that_fit("cpu", 100, 0) == expected


@pytest.mark.gpu
def test_subjects_that_each_need_most_of_the_gpu_all_pass(tmp_path):
    source = """
        size, held = int(torch.cuda.mem_get_info()[0] * 0.6), []
        def take():
            meet()
            held[:] = held or [torch.cuda.caching_allocator_alloc(size)]
        subjects = [of(abs, take) for _ in range(3)]
    """
    check(tmp_path, source, "--device", "cuda").assert_verdict("pass")
