"""The gate's verdicts on made-up times, and the command on real ones that differ by far more than any noise."""

import json
from xml.etree import ElementTree

import pytest
import typer

from commands import samebits
from samebits import InputError, Result
from samebits.cli import bench
from samebits.core.files.documents import serialize
from samebits.core.machine.identity import describe_machine
from samebits.core.verdict import Outcome, Status
from samebits.jobs.bench import job
from samebits.jobs.bench.gate import Baseline, Entry, baseline_path, entries_of, gated, pooled, read_baseline, timing_of

ENTRY = Entry(ratio=2.0, spread=0.005, seconds=2.0, yardstick_seconds=1.0)
BASELINE = Baseline(model="card", libraries={}, entries={"a": ENTRY})


def timed(name="a", ratio=2.0, error=0.002, yardstick_seconds=1.0):
    timing = {
        "ratio": ratio,
        "error": error,
        "seconds": ratio * yardstick_seconds,
        "yardstick_seconds": yardstick_seconds,
    }
    return Outcome("gate", name, Status.PASS, facts={"timing": timing})


@pytest.mark.parametrize(
    ("outcomes", "verdict", "words"),
    [
        ([timed()], "pass", ""),
        ([timed(ratio=1.0)], "pass", ""),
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
    (tmp_path / "card.json").write_bytes(serialize(BASELINE))
    assert read_baseline(tmp_path / "card.json", "card") == BASELINE
    with pytest.raises(InputError, match="baseline of card"):
        read_baseline(tmp_path / "card.json", "other")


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


def test_the_command_fails_what_is_slower_wrong_or_impossible(tmp_path):
    (tmp_path / "mine.py").write_text(SUBJECTS + MORE)
    model, generous = (
        describe_machine("cpu")["processor"],
        Entry(ratio=2.0, spread=0, seconds=1, yardstick_seconds=0.0021),
    )
    entries = {f"{name}-rows=4": generous for name in ("steady", "slower", "too_fast", "wrong_once_warm", "gone")}
    path = baseline_path(tmp_path, model, "mine.py")
    path.write_bytes(stored := serialize(Baseline(model=model, libraries={}, entries=entries)))
    run = samebits(tmp_path, "bench", "mine.py", "--baselines", ".", "--device", "cpu")
    run.assert_verdict("fail")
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


def test_only_accepting_stores_a_baseline(tmp_path, monkeypatch):
    monkeypatch.setitem(job._RUNS_OF_A_BASELINE, "cpu", 2)
    (file := tmp_path / "mine.py").write_text(SUBJECTS + "steady = timed(sleeper(0.004))")

    def exit_code(accept):
        with pytest.raises(typer.Exit) as ending:
            bench.bench(str(file), tmp_path / "kept", accept, "cpu", tmp_path / "out")
        return ending.value.exit_code

    assert (exit_code(False), (tmp_path / "kept").exists()) == (3, False)
    assert exit_code(True) == 0
    (stored,) = (tmp_path / "kept").iterdir()
    assert 1.3 < json.loads(stored.read_text())["entries"]["steady-rows=4"]["ratio"] < 2.6


def test_a_file_with_nothing_to_time_is_refused(tmp_path):
    (tmp_path / "empty.py").write_text("")
    samebits(tmp_path, "bench", "empty.py", "--device", "cpu").assert_refused("no Subject or Benchmark")


def test_the_shipped_benchmarks_give_the_right_bytes():
    result = job.measure(None, "cpu", 600, lambda done, total: None)
    assert result
    assert len([outcome for outcome in result.outcomes if outcome.facts["timing"]["seconds"] > 0]) == 4
