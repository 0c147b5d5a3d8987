import json
import os
import subprocess
from dataclasses import replace

import pytest

import toy_captures
from commands import COMMAND, environment
from in_process import samebits
from samebits.core import workers
from samebits.jobs.replay import job
from toy_replays import SIZE, P, sequences

DRAFTERS = """
import ctypes, os, time, toy_captures
def close(anchors): return toy_captures.chain(40, "target", 3).log()[anchors.previous]
def far(anchors): return toy_captures.chain(40, "target", 1).log()[anchors.previous]
def wide(anchors): return toy_captures.chain(41, "target").log()[anchors.previous]
def moves(anchors): return (os.chdir("/"), close(anchors))[1]
def leaks(anchors): raise KeyError(f"secret {anchors.tokens}")
def in_sequence_2(end): return lambda anchors: (anchors.sequence == 2 and end(), close(anchors))[1]
exits, segfaults = in_sequence_2(lambda: os._exit(0)), in_sequence_2(lambda: ctypes.string_at(0))
hangs, is_killed = in_sequence_2(lambda: time.sleep(999)), in_sequence_2(lambda: os.kill(os.getpid(), 9))
runs_out = in_sequence_2(lambda: bytes(1 << 60))
def is_nice(anchors): os.nice(1), time.sleep(999)
"""


@pytest.fixture
def replay(tmp_path, forked_workers):
    toy_captures.write(tmp_path / "capture", SIZE, [*sequences(), toy_captures.sampled(P, 6, 2, split="short")])
    (tmp_path / "drafters.py").write_text(DRAFTERS)
    (tmp_path / "toy_captures.py").symlink_to(toy_captures.__file__)
    common = ["replay", "capture", "--device", "cpu", "--stride", "1"]
    return lambda name, *arguments: samebits(tmp_path, *common, "--drafter", f"drafters.py:{name}", *arguments)


def test_freezing_and_comparing(tmp_path, replay):
    first = replay("close", "--freeze", "frozen.json")
    first.assert_verdict("pass")
    for words in (
        "330 anchors in 6 sequences; 1 too short",
        "position 5",
        "family family 1",
        "context below",
        "free-running",
    ):
        assert words in first.output
    assert "source 0" not in json.dumps(first.receipt) + (tmp_path / "frozen.json").read_text()
    before = first.receipt["replay"]["scores"]["overall"]["sampled"]["mean"]

    worse = replay("far", "--against", "frozen.json")
    worse.assert_verdict("fail")
    facts = worse.receipt["replay"]
    difference = facts["against"]["difference"]["sampled"]
    assert difference["mean"] == pytest.approx(facts["scores"]["overall"]["sampled"]["mean"] - before)
    assert difference["low"] < difference["high"] < 0
    assert "changed: drafter's name: close -> far" in worse.output

    replay("far", "--against", "frozen.json", "--allow-drop", "90").assert_verdict("pass")
    replay("far", "--against", "frozen.json", "--allow-drop", "nan").assert_refused("from 0 to 100")

    other = replay("close", "--against", "frozen.json", "--depth", "4")
    other.assert_verdict("fail")
    assert "anchors: 330 -> 336" in other.output
    assert "depth: 5 -> 4" in other.output
    replay("close", "--freeze", "frozen.json").assert_refused("never overwrites")


def test_part_of_the_population_or_none_is_incomplete(replay):
    limited = replay("moves", "--limit", "70")
    limited.assert_verdict("incomplete")
    assert limited.receipt["replay"]["scores"]["overall"]["anchors"] == 70
    replay("close", "--split", "short").assert_verdict("incomplete")


def test_refusals_and_failures(tmp_path, replay):
    replay("wide").assert_refused("another vocabulary")
    replay("close", "--split", "train").assert_refused("it has short, test")
    crashed = replay("leaks")
    crashed.assert_verdict("fail")
    assert "secret" in crashed.output
    assert "secret" not in json.dumps(crashed.receipt)
    (tmp_path / "capture/shard-00006.safetensors").unlink()
    damaged = replay("close", "--split", "test")
    damaged.assert_verdict("fail")
    assert "FAIL replay: the capture is intact" in damaged.output


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("exits", "fail", "after 110 of 330 anchors: the process exited early, with status 0"),
        ("segfaults", "fail", "after 110 of 330 anchors: crashed with SIGSEGV"),
        ("is_killed", "incomplete", "SIGKILL"),
        ("runs_out", "incomplete", "out of memory"),
    ],
)
def test_a_drafter_that_ends_its_process_gets_a_verdict(tmp_path, replay, name, verdict, words):
    run = replay(name, "--freeze", "frozen.json")
    run.assert_verdict(verdict)
    assert words in json.dumps(run.receipt)
    assert not (tmp_path / "frozen.json").exists()


def test_a_drafter_that_exits_as_it_loads_fails(tmp_path, replay):
    (tmp_path / "drafters.py").write_text("import os; os._exit(0)")
    replay("close").assert_verdict("fail")


def test_a_drafter_that_hangs_fails(replay, monkeypatch):
    def follow(worker, on_tick):
        for step in workers.follow(worker, on_tick=on_tick):
            if step[1].get("done") == 110:
                worker.timeout = 0.5  # not sooner, since a busy machine may take any time to start
            yield step

    monkeypatch.setattr(job, "follow", follow)
    run = replay("hangs")
    run.assert_verdict("fail")
    assert "after 110 of 330 anchors: hung" in run.output


def test_the_guard_watches_the_drafters_process(tmp_path, replay):
    (tmp_path / "samebits.toml").write_text(f"[guard]\nnice = {os.nice(0)}")
    run = replay("is_nice")
    run.assert_verdict("incomplete")
    assert "nice level" in run.output


def test_memory_stays_flat_when_the_capture_grows_tenfold(tmp_path):
    (tmp_path / "flat.py").write_text(
        "import torch\ndef drafter(a): return torch.zeros(len(a.positions), a.depth, 600)"
    )
    info, data = toy_captures.sampled(toy_captures.chain(600, "wide"), 0, 2000, top_ids=256)  # 4 MiB

    def peak_mib(count):
        copies = ((replace(info, id=number), data) for number in range(count))
        folder = toy_captures.write(tmp_path / str(count), 600, copies, top_ids=256)
        child = subprocess.Popen(
            [*COMMAND, "replay", folder, "--drafter", "flat.py", "--device", "cpu"], cwd=tmp_path, env=environment()
        )
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        return usage.ru_maxrss >> 10

    small, large = peak_mib(8), peak_mib(80)
    print(f"peak resident memory: {small} MiB, then {large} MiB")
    assert large < small + 64
