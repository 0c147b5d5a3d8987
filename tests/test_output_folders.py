"""samebits replaces only what it wrote, and one run at a time writes to a folder."""

import json
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import toy_captures
from commands import ROOT, assert_files_say
from samebits import InputError, Result
from samebits.cli import app
from samebits.core.errors import DamagedData
from samebits.core.files.documents import serialize
from samebits.core.files.folders import LOCK
from samebits.core.files.hashing import file_digest
from samebits.core.verdict import Outcome, Status
from samebits.inference.bundles import destination
from samebits.jobs.capture import store
from samebits.jobs.capture.records import Sidecar
from samebits.jobs.receipt.writer import ReceiptWriter
from samebits.jobs.run import recorded

THEIRS = {
    "receipt.json": '{"schema": "shop/1", "note": "samebits.receipt/1"}',
    "junit.xml": '<?xml version="1.0"?><testsuites><testsuite name="samebits tests"><testcase/></testsuite>',
    "report.html": "<!doctype html>\n<html>\n<title>samebits: my notes</title>\n",
    "benchmark.json": json.dumps({"machine_info": {"node": "a"}, "commit_info": {}, "benchmarks": []}, indent=4),
}
MEMBER = "node-3f9c2a1b-gpu0"


@contextmanager
def receipt_in(folder, command="diff"):
    with recorded(Result(command, "", [Outcome("a", "b", Status.PASS)]), folder) as writer:
        yield writer


CLAIMS = pytest.mark.parametrize(
    "claim", [receipt_in, destination.claimed, store.claimed], ids=["run", "pack", "capture"]
)


def state_of(folder):
    """Anything that is made, removed or written changes this, even if it is put back."""
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


def assert_refused_untouched(claim, folder, root, words):
    before = state_of(root)
    with pytest.raises(InputError, match=words), claim(folder):
        pass
    assert state_of(root) == before


def test_the_command_refuses_a_folder_of_the_users_reports(tmp_path, monkeypatch):
    for name, content in THEIRS.items():
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(app, ["diff", "nope", "nope2", "--out", "."])
    assert (done.exit_code, "not written by samebits" in done.output) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == THEIRS


@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.parametrize("kind", ["file", "empty", "link", "dangling link", "pipe", "folder"])
@pytest.mark.parametrize(("command", "below"), [("diff", "."), ("fleet", MEMBER)])
def test_nothing_else_of_a_receipts_name_is_touched(tmp_path, name, kind, command, below):
    shutil.copytree(ROOT / "reports/published", tmp_path / "published")
    shutil.copytree(tmp_path / "published/fleet", tmp_path / "out")
    (path := tmp_path / "out" / below / name).parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    {
        "file": lambda: path.write_text(THEIRS[name]),
        "empty": path.touch,
        "link": lambda: path.symlink_to(tmp_path / "published" / name),
        "dangling link": lambda: path.symlink_to(tmp_path / "absent"),
        "pipe": lambda: os.mkfifo(path),
        "folder": path.mkdir,
    }[kind]()
    assert_refused_untouched(lambda out: receipt_in(out, command), tmp_path / "out", tmp_path, name)


def test_a_fleet_follows_no_link_to_other_receipts(tmp_path):
    shutil.copytree(ROOT / "reports/published", tmp_path / "kept")
    (tmp_path / MEMBER).symlink_to("kept")
    assert_refused_untouched(lambda out: receipt_in(out, "fleet"), tmp_path, tmp_path, MEMBER)


def test_earlier_receipts_and_what_a_killed_run_left_are_replaced(tmp_path):
    for name in THEIRS:
        shutil.copy(ROOT / "reports/published" / name, tmp_path)
    os.link(tmp_path / "receipt.json", tmp_path / "archived.json")
    for name in (LOCK, f".junit.xml.{'0' * 32}.partial", f".notes.{'0' * 32}.partial"):
        (tmp_path / name).touch()
    (tmp_path / "timings").write_text(THEIRS["benchmark.json"])
    for _ in range(2):
        with receipt_in(tmp_path) as writer:
            assert not (tmp_path / "benchmark.json").exists()
            writer.keep_benchmarks(tmp_path / "timings")
    assert_files_say(tmp_path, "pass")
    assert set(os.listdir(tmp_path)) == {*THEIRS, "archived.json", "timings", f".notes.{'0' * 32}.partial"}
    assert (tmp_path / "archived.json").read_bytes() == (ROOT / "reports/published/receipt.json").read_bytes()


def test_a_file_that_comes_during_the_run_is_kept(tmp_path):
    with pytest.raises(InputError, match=r"report\.html"), receipt_in(tmp_path):
        (tmp_path / "report.html").write_text("mine")
    assert (tmp_path / "report.html").read_text() == "mine"
    assert_files_say(tmp_path, "incomplete")


@CLAIMS
@pytest.mark.parametrize("spelling", ["nosuch/../mine", "no/such/../../mine/.", "link", "other/up/../mine"])
def test_no_spelling_of_a_folder_gets_past_the_guard(tmp_path, claim, spelling):
    for folder in ("mine", "other", "deep"):
        (tmp_path / folder).mkdir()
    (tmp_path / "link").symlink_to("mine")
    (tmp_path / "other/up").symlink_to("../deep")
    for name in ("component.safetensors", "report.html"):
        (tmp_path / "mine" / name).write_text("mine")
    assert_refused_untouched(claim, tmp_path / spelling, tmp_path, "never overwrites|not written by")


@pytest.mark.parametrize(
    ("claim", "files"),
    [
        (destination.claimed, ["component.safetensors"]),
        (destination.claimed, ["weights-00000.safetensors", "manifest.json.partial"]),
        (store.claimed, ["shard-00000.safetensors"]),
        (store.claimed, ["manifest.json"]),
        *((claim, [LOCK]) for claim in (receipt_in, store.claimed)),
    ],
)
def test_a_users_files_with_our_names_are_not_remains(tmp_path, claim, files):
    for name in files:
        (tmp_path / name).write_text("mine")
    assert_refused_untouched(claim, tmp_path, tmp_path, "never overwrites|not written by")


@CLAIMS
def test_a_second_run_is_refused_until_the_first_has_ended(tmp_path, claim):
    (tmp_path / "link").symlink_to("new")
    with claim(tmp_path / "link"):
        for second in (claim, receipt_in):
            assert_refused_untouched(second, tmp_path / "new", tmp_path, "another run")
    with claim(tmp_path / "new"):
        assert (tmp_path / "new" / LOCK).exists()
    assert not (tmp_path / "new" / LOCK).exists()


def test_two_runs_have_different_ids(tmp_path):
    ids = set()
    for _ in range(2):
        ReceiptWriter(tmp_path).end(Result("diff", ""))
        ids.add(json.loads((tmp_path / "receipt.json").read_text())["id"])
    assert len(ids) == 2


def toy_capture(folder, count=2, **options):
    p = toy_captures.chain(8, "p")
    return toy_captures.write(folder, 8, (toy_captures.sampled(p, number, 4) for number in range(count)), **options)


def test_a_killed_capture_can_be_run_again(tmp_path):
    with store.claimed(tmp_path / "first"):
        (tmp_path / "first/shard-00007.json").write_text("{}")
        shutil.copytree(tmp_path / "first", tmp_path / "killed")
    assert not (tmp_path / "first").exists()
    store.Capture(toy_capture(tmp_path / "killed", 1)).verify_files()
    assert sorted(os.listdir(tmp_path / "killed")) == ["manifest.json", "shard-00000.json", "shard-00000.safetensors"]


def test_the_capture_writer_sizes_each_tensor_once(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("torch.Tensor.nbytes", property(lambda _: asked.append(1) or 1), raising=False)
    toy_capture(tmp_path, 50, shard_bytes=1 << 20)
    assert len(asked) <= 2 * 5 * 50  # five tensors a sequence, which safetensors may size again


@pytest.mark.parametrize("stated_bytes", [None, 1 << 40])
def test_a_length_that_the_shard_cannot_hold_is_damage_on_opening(tmp_path, stated_bytes):
    capture = store.Capture(toy_capture(tmp_path, 1))
    (shard,), path = capture.manifest.shards, tmp_path / "shard-00000.json"
    path.write_bytes(serialize(Sidecar(sequences=(replace(capture.sequences[0], length=1 << 24),))))
    shard = replace(
        shard,
        sidecar=replace(shard.sidecar, bytes=path.stat().st_size, sha256=file_digest(path)),
        tensors=replace(shard.tensors, bytes=stated_bytes or shard.tensors.bytes),
    )
    (tmp_path / "manifest.json").write_bytes(serialize(replace(capture.manifest, shards=(shard,))))
    with pytest.raises(DamagedData, match=r"shard-00000\.safetensors"):
        store.Capture(tmp_path)


def test_verifying_a_capture_reads_every_shard(tmp_path):
    capture, path = store.Capture(toy_capture(tmp_path)), tmp_path / "shard-00001.safetensors"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(DamagedData, match="SHA-256"):
        capture.verify_files()
