"""A full disk, and folders that cannot be written or are in use: nothing is accused or lost, and nothing passes."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from commands import assert_files_say, samebits
from samebits import InputError, Result, Subject, check
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import Worker
from samebits.jobs.receipt.writer import ReceiptWriter

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_disk_that_fills_leaves_the_three_files_agreeing(tmp_path, monkeypatch):
    writer, result = ReceiptWriter(tmp_path), Result("diff", "", [Outcome("a", "b", Status.PASS)])
    writer.begin(result)
    room = iter([True, True])

    def fsync(_):
        if not next(room, False):
            raise FULL

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"receipt\.json"):
        writer.end(result)
    assert_files_say(tmp_path, "incomplete")
    assert "<h1>incomplete" in (tmp_path / "report.html").read_text()
    assert len(list(tmp_path.iterdir())) == 3


def test_a_subject_that_meets_a_full_disk_is_not_accused():
    def write(x):
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"x")

    result = check(Subject(lambda device: write, lambda rows, _: torch.ones(rows), behaviour_only=True), "cpu")
    assert (result.verdict, "the disk is full" in str(result)) == ("incomplete", True)


def test_no_worker_starts_without_room_to_report(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(InputError, match="TMPDIR"):
        Worker(lambda events: ["-c", ""], 10)


def test_an_output_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "out").write_text("mine")
    samebits(tmp_path, "compare", "a", "b").assert_refused("out is a file")
    assert (tmp_path / "out").read_text() == "mine"


def test_a_baseline_that_cannot_be_stored_is_refused_before_anything_is_timed(tmp_path):
    (tmp_path / "kept").write_text("mine")
    samebits(tmp_path, "bench", "--accept", "--baselines", "kept").assert_refused("--baselines needs a folder")
    assert not (tmp_path / "out/benchmark.json").exists()


@pytest.mark.parametrize(("command", "left"), [("compare", ["node-1", "node-3f9c2a1b-gpu0"]), ("fleet", ["node-1"])])
def test_only_a_fleet_removes_receipts_below_its_folder_and_only_a_fleets(tmp_path, command, left):
    for name in ("node-1", "node-3f9c2a1b-gpu0"):
        (tmp_path / name).mkdir()
        ReceiptWriter(tmp_path / name).end(Result("card", ""))
    ReceiptWriter(tmp_path).begin(Result(command, ""))
    assert sorted(path.parent.name for path in tmp_path.glob("*/receipt.json")) == left
