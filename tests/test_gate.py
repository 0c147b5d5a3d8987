"""The gate's verdicts on made-up times, and the command on real ones that differ by far more than any noise."""

import json
import runpy
import shutil
from dataclasses import asdict, replace
from xml.etree import ElementTree

import pytest
import torch

from commands import ROOT
from in_process import samebits
from samebits import Benchmark, InputError, Result
from samebits.core.files.documents import serialize
from samebits.core.machine.identity import describe_machine
from samebits.core.verdict import Outcome, Status
from samebits.harness.benchmark import Setup
from samebits.harness.workload import Workload
from samebits.jobs.bench import job
from samebits.jobs.bench.baselines import Baseline, Entry, Origin, baseline_path, read_baseline
from samebits.jobs.bench.gate import entries_of, gated, pooled, timing_of

X, W = (torch.randn(rows, 64, generator=torch.Generator().manual_seed(rows)) for rows in (16, 64))
WORKLOAD = Workload.of((X,), X @ W)
ENTRY = Entry(ratio=2.0, spread=0.005, seconds=2.0, yardstick_seconds=1.0, workload=WORKLOAD)
BASELINE = Baseline(model="GPU", libraries={}, entries={"a": ENTRY})


def timed(name="a", ratio=2.0, error=0.002, yardstick_seconds=1.0, workload=WORKLOAD):
    timing = {
        "ratio": ratio,
        "error": error,
        "seconds": ratio * yardstick_seconds,
        "yardstick_seconds": yardstick_seconds,
    }
    return Outcome("gate", name, Status.PASS, facts={"timing": timing, "workload": asdict(workload)})


def judged(outcome, entry):
    return gated(lambda: Result("bench", "", [outcome]), replace(BASELINE, entries={"a": entry}))


@pytest.mark.parametrize(
    ("outcomes", "verdict", "words"),
    [
        ([timed()], "pass", ""),
        ([timed(ratio=0.02)], "pass", ""),
        ([timed(ratio=0.001)], "incomplete", "2,000.0 times as fast"),
        ([timed(ratio=2.2)], "fail", "regressed: its time is +10.0%"),
        ([timed(ratio=2.1)], "incomplete", "too noisy"),
        ([timed(error=0.08)], "incomplete", "too noisy"),
        ([timed(ratio=2.2, yardstick_seconds=1.4)], "incomplete", "too noisy"),
        ([timed(ratio=2.2 / 1.4, yardstick_seconds=1.4)], "incomplete", "its yardstick is +40%"),
        ([timed(ratio=4.0, yardstick_seconds=1.4)], "fail", "regressed"),
        ([], "incomplete", "was not measured"),
        ([timed("renamed")], "incomplete", "was not measured"),
        ([timed(), timed("new")], "incomplete", "no baseline"),
        ([Outcome("gate", "a", Status.NOT_RUN, "skipped")], "incomplete", "skipped"),
        ([Outcome("gate", "a", Status.PASS)], "incomplete", "not timed"),
    ],
)
def test_verdicts(outcomes, verdict, words):
    result = gated(lambda: Result("bench", "", outcomes), BASELINE)
    assert (result.verdict, words in str(result)) == (verdict, True)


def test_disturbed_samples_and_runs_do_not_move_the_figures():
    timing = timing_of([[(3.0, 1.0)] * 3 + [(9.0, 1.1)] * 97] * 10)
    assert (timing["ratio"], timing["error"]) == (3.0, 0.0)
    entry = entries_of(pooled([Result("bench", "", [timed(ratio=ratio)]) for ratio in (7, 2, 2, 2, 2)]))["a"]
    assert (entry.ratio, entry.spread) == (2, 0)


WRONG = Outcome("gate", "a", Status.FAIL, "the timed output is wrong")
DISTURBED, FLATTERED = timed(ratio=2.4, yardstick_seconds=1.4), timed(ratio=1.8, yardstick_seconds=1.4)


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([2.0], "pass"),
        ([DISTURBED, 2.0, 2.01], "pass"),
        ([DISTURBED] * 4 + [2.0] * 3, "pass"),
        ([DISTURBED] * 7 + [2.0] * 8, "pass"),
        ([DISTURBED] * 15, "incomplete"),
        ([FLATTERED, 2.2, 2.2], "fail"),
        ([2.3, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0], "pass"),
        ([2.3, 2.0, 2.3, 2.3, 2.3, 2.3, 2.3], "fail"),
        ([2.1, 2.1, 2.0] * 5, "incomplete"),
        ([2.1, 1.7, 2.4, 1.8, 2.3] * 3, "incomplete"),
        ([2.1, WRONG, 2.0], "fail"),
        ([2.1, 2.0, None], "incomplete"),
        ([WRONG], "fail"),
    ],
)
def test_doubt_adds_processes_and_none_is_forgotten(runs, verdict):
    left = [Result("bench", "", [timed(ratio=run) if isinstance(run, float) else run] if run else []) for run in runs]
    assert (gated(lambda: left.pop(0), BASELINE).verdict, left) == (verdict, [])


def test_another_models_baseline_is_refused(tmp_path):
    (tmp_path / "gpu.json").write_bytes(serialize(BASELINE))
    assert read_baseline(tmp_path / "gpu.json", "GPU") == BASELINE
    with pytest.raises(InputError, match="baseline of GPU"):
        read_baseline(tmp_path / "gpu.json", "other")


@pytest.mark.parametrize("ratio", [0.3, 2.0, 9.0])
@pytest.mark.parametrize(
    ("workload", "words"),
    [
        (Workload.of((X[:, :8],), X @ W), "inputs are float32[16, 8], and were float32[16, 64]"),
        (Workload.of((X.half(),), X @ W), "inputs are float16[16, 64]"),
        (Workload.of((X, 3), X @ W), "inputs are float32[16, 64], 3, and"),
        (Workload.of((X,), (X @ W)[:1]), "outputs are float32[1, 64]"),
        (Workload.of((X,), X @ W, "int4_linear"), "contract is int4_linear, and was none"),
        (Workload.of((X,), X + 1), "other values"),
        (Workload.of((X,), (X @ W).relu()), "other values"),
        (Workload.of((X,), X[:, :32] @ W[:32]), "other values"),
        (Workload.of((X,), X * torch.nan), "other values"),
    ],
)
def test_other_work_is_neither_passed_nor_accused(workload, words, ratio):
    result = judged(timed(ratio=ratio, workload=workload), ENTRY)
    assert (result.verdict, words in str(result)) == ("incomplete", True)


@pytest.mark.parametrize(
    "finish",
    [lambda y: y, torch.relu, lambda y: y.argmax(1), lambda y: y > 0, lambda y: y.to(torch.float8_e4m3fn),
     lambda y: torch.complex(y, y).conj(), lambda y: {"none": y[:0], "one": y.amax(), "strided": y.T[::2]},
     lambda y: y[:1, :1].expand(1, 1), lambda y: y.diagonal()[:1], lambda y: y.abs().to(torch.uint16),
     lambda y: (y > 0).byte().view(torch.float4_e2m1fn_x2)],
)  # fmt: skip
def test_a_kernel_that_rounds_differently_does_the_same_work(finish):
    exact, rounded = (Workload.of((X,), finish(y)) for y in (X @ W, (X.bfloat16() @ W.bfloat16()).float()))
    assert rounded.departure_from(exact) is None


def test_values_that_differ_between_processes_do_not_describe_the_work():
    runs = [Result("bench", "", [timed(workload=Workload.of((X,), y))]) for y in (X, X @ W)]
    assert judged(timed(workload=Workload.of((X,), -X)), entries_of(pooled(runs))["a"])


@pytest.mark.parametrize(("change", "verdict"), [(0.16, "incomplete"), (0.8, "pass"), (1, "pass"), (1.5, "fail")])
def test_a_baseline_of_the_first_version_gates_and_says_what_it_cannot_know(change, verdict):
    entry = read_baseline(ROOT / "tests/stored/baseline-1.json", "AMD EPYC").entries["double-rows=512"]
    result = judged(timed(ratio=entry.ratio * change, yardstick_seconds=entry.yardstick_seconds), entry)
    assert (result.verdict, "version 1" in result.outcomes[0].message) == (verdict, True)


@pytest.mark.parametrize("key", ["ratio", "spread", "seconds", "yardstick_seconds"])
@pytest.mark.parametrize(
    "number", [1e308, 10**400, 1e8, 900, 9.9, -1, torch.inf, torch.nan, True, "1", None], ids=range(11)
)
def test_an_absurd_number_in_a_baseline_gives_no_pass(tmp_path, key, number):
    (path := tmp_path / "gpu.json").write_bytes(
        serialize(replace(BASELINE, entries={"a": replace(ENTRY, **{key: number})}))
    )
    try:
        said = gated(lambda: Result("bench", "", [timed()]), read_baseline(path, "GPU")).verdict
    except InputError as refusal:
        said = str(refusal)
    assert said == "incomplete" or f"entries.a.{key}" in said


@pytest.mark.parametrize(
    ("baselines", "repositories", "step", "file", "is_refused"),
    [
        ("old/base", [], None, "old/a/kernel.py", False),
        ("old/base", [], None, "old/b/kernel.py", True),
        ("old/base", ["old"], None, "old/b/kernel.py", True),
        ("new/base", [], shutil.copytree, "new/a/kernel.py", False),
        ("new/base", [], shutil.move, "new/b/kernel.py", True),
        ("base", [], shutil.move, "new/a/kernel.py", False),
        ("base", ["old"], shutil.copytree, "new/a/kernel.py", False),
        ("base", ["old"], shutil.copytree, "new/b/kernel.py", True),
        ("base", ["old"], shutil.move, "new/b/kernel.py", True),
    ],
)
def test_a_baseline_follows_its_file_through_edits_and_moves(tmp_path, baselines, repositories, step, file, is_refused):
    at_first = tmp_path / baselines.replace("new", "old")
    for folder in [at_first, "old/a", "old/b", *(f"{name}/.git" for name in repositories)]:
        (tmp_path / folder).mkdir(parents=True)
    (first := tmp_path / "old/a/kernel.py").write_text("first")
    (at_first / "gpu.json").write_bytes(serialize(replace(BASELINE, file=Origin.of(first, at_first))))
    if step:
        step(tmp_path / "old", tmp_path / "new")
    (tmp_path / file).write_text("edited")
    arguments = tmp_path / baselines / "gpu.json", "GPU", Origin.of(tmp_path / file, tmp_path / baselines)
    if is_refused:
        with pytest.raises(InputError, match="baseline of another file"):
            read_baseline(*arguments)
    else:
        assert read_baseline(*arguments).entries == BASELINE.entries


SUBJECTS = """
import itertools, time, torch
from samebits import Benchmark, Subject

def sleeper(seconds):
    return lambda device: lambda x: (time.sleep(seconds), x + 1)[1]

def timed(build, **options):
    return Benchmark(Subject(build, lambda rows, _: torch.ones(rows), lambda x: x + 1), [4], sleeper(0.002), **options)
"""
MORE = """
steady, slower = timed(sleeper(0.002)), timed(sleeper(0.02))
too_fast = timed(sleeper(0), weight_bytes=1 << 40)
wrong_once_warm = timed(lambda device: lambda x, calls=itertools.count(): x + (next(calls) < 2))
"""
KERNEL = """
W = torch.rand(4)
subject = Subject(lambda device: lambda x: (time.sleep({}), {})[1], lambda rows, _: torch.ones(rows))
steady = Benchmark(subject, [4], sleeper(0.002))
"""


@pytest.mark.usefixtures("forked_workers")
def test_the_command_fails_what_is_slower_wrong_or_impossible(tmp_path):
    (tmp_path / "mine.py").write_text(SUBJECTS + MORE)
    model, generous = (
        describe_machine("cpu")["processor"],
        Entry(ratio=1.6, spread=0, seconds=0.0034, yardstick_seconds=0.0021),
    )
    entries = {f"{name}-rows=4": generous for name in ("steady", "slower", "too_fast", "wrong_once_warm", "gone")}
    path = baseline_path(tmp_path, model, "mine.py")
    path.write_bytes(
        stored := serialize(Baseline(schema="samebits.baseline/1", model=model, libraries={}, entries=entries))
    )
    run = samebits(tmp_path, "bench", "mine.py", "--baselines", ".", "--device", "cpu")
    run.assert_verdict("fail")
    assert "a baseline of version 1" in run.receipt["scope"]
    cases = ElementTree.parse(run.folder / "junit.xml").findall(".//testcase")
    said = {case.get("name").partition("-")[0]: "".join(case.itertext()) for case in cases}
    assert not said["steady"].strip()
    for name, words in {
        "slower": "regressed",
        "too_fast": "physical floor",
        "wrong_once_warm": "is wrong",
        "gone": "not measured",
    }.items():
        assert words in said[name]
    assert "timing" not in next(check for check in run.receipt["checks"] if "wrong" in check["name"]).get("facts", {})
    assert len(json.loads((run.folder / "benchmark.json").read_text())["benchmarks"]) >= 2
    assert path.read_bytes() == stored


@pytest.mark.usefixtures("forked_workers")
def test_a_baseline_is_stored_by_accepting_and_serves_its_own_kernel_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(job._RUNS_OF_A_BASELINE, "cpu", 2)

    def bench(checkout, file, *options, content=None):
        (path := tmp_path / checkout / file).parent.mkdir(parents=True, exist_ok=True)
        if content:
            path.write_text(SUBJECTS + KERNEL.format(*content))
        return samebits(tmp_path / checkout, "bench", file, "--device", "cpu", *options)

    bench("old", "a/mine.py", content=(0.004, "x * W")).assert_verdict("incomplete")
    assert not (tmp_path / "old/baselines").exists()
    bench("old", "a/mine.py", "--accept").assert_verdict("pass")
    (stored,) = (tmp_path / "old/baselines").iterdir()
    assert 1.3 < json.loads(stored.read_text())["entries"]["steady-rows=4"]["ratio"] < 2.6

    (tmp_path / "old").rename(tmp_path / "new")
    faster = bench("new", "a/mine.py", content=(0.0005, "W * x"))
    faster.assert_verdict("pass")
    assert "workload" not in json.dumps(faster.receipt)
    for options in ([], ["--accept"]):
        bench("new", "b/mine.py", *options, content=(0.001, "x * W")).assert_refused("baseline of another file")
    replaced = bench("new", "a/mine.py", content=(0.0005, "x + W"))
    replaced.assert_verdict("incomplete")
    assert "it computes other values" in replaced.output


@pytest.mark.usefixtures("forked_workers")
def test_a_file_with_nothing_to_time_is_refused(tmp_path):
    (tmp_path / "empty.py").write_text("")
    samebits(tmp_path, "bench", "empty.py", "--device", "cpu").assert_refused("no Subject or Benchmark")


def test_the_shipped_benchmarks_give_the_right_bytes():
    result = job.measure(None, "cpu", 600, lambda done, total: None)
    assert result
    assert len([outcome for outcome in result.outcomes if outcome.facts["timing"]["seconds"] > 0]) == 4


def test_a_contract_is_known_by_its_name_and_shapes():
    subject = runpy.run_path(ROOT / "examples/int4_layer.py")["layer"]
    few, many = (Setup(Benchmark(subject), rows, torch.device("cpu")).workload for rows in (1, 2))
    assert (few.contract, few.values) == ("int4_linear", None)
    assert "its inputs are" in many.departure_from(few)
