import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import save, save_file

from commands import COMMAND, environment, samebits
from samebits import InputError
from samebits.jobs.diff import diff

TENSORS = {
    "weight": torch.arange(12.0).view(3, 4).bfloat16(),
    "table": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn),
    "scalar": torch.tensor(3),
    "empty": torch.zeros(0, 2),
}


def outcomes(a, b):
    return {outcome.name: outcome.message for outcome in diff(a, b, lambda done, total: None)}


def test_a_sharded_folder_equals_one_file(tmp_path):
    save_file(TENSORS, tmp_path / "whole.safetensors")
    (tmp_path / "modèle sharded").mkdir()
    (tmp_path / "modèle sharded/._0.safetensors").write_bytes(b"resource fork")
    for number, name in enumerate(TENSORS):
        save_file({name: TENSORS[name]}, tmp_path / f"modèle sharded/{number}.safetensors")
    run = samebits(tmp_path, "diff", "whole.safetensors", "modèle sharded")
    run.assert_verdict("pass")
    assert "4 checks passed" in run.output


def test_changed_and_missing_tensors_fail(tmp_path):
    changed = TENSORS | {"weight": TENSORS["weight"].clone(), "<new>\x01": torch.ones(1), "scalar": torch.tensor([3])}
    changed["weight"][0, 0] = -0.0
    save_file(changed, tmp_path / "a.safetensors")
    save_file(TENSORS, tmp_path / "b.safetensors")
    run = samebits(tmp_path, "diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    run.assert_verdict("fail")
    failed = {check["name"]: check["message"] for check in run.receipt["checks"] if check["status"] == "fail"}
    assert failed.keys() == {"weight", "<new>\x01", "scalar"}
    assert "only signs of zero" in failed["weight"]
    assert str(tmp_path) not in json.dumps(run.receipt)


def test_a_name_in_several_files_pairs_by_file(tmp_path):
    for side, last in (("a", 1), ("b", 2)):
        for rank, value in enumerate([0, last]):
            (tmp_path / side / f"rank{rank}").mkdir(parents=True)
            save_file({"x": torch.tensor(value)}, tmp_path / side / f"rank{rank}/dump.safetensors")
    found = outcomes(tmp_path / "a", tmp_path / "b")
    assert {name: bool(message) for name, message in found.items()} == {
        "rank0/dump.safetensors:x": False,
        "rank1/dump.safetensors:x": True,
    }


def test_files_with_no_tensors_earn_no_pass(tmp_path):
    save_file({}, tmp_path / "a.safetensors")
    samebits(tmp_path, "diff", "a.safetensors", "a.safetensors").assert_verdict("incomplete")


def with_header(text, data=b""):
    return len(text).to_bytes(8, "little") + text.encode() + data


ENTRY = '{"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a safetensors file"),
        (b"PK\x03\x04 a pickle in a zip", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (save(TENSORS)[:-1], "truncated"),
        (save(TENSORS)[:20], "truncated"),
        (save(TENSORS) + b"\0", "bytes after"),
        ((1 << 40).to_bytes(8, "little") + b"{", "limit"),
        (with_header('{"a":' * 100_000), "header"),
        (with_header(f'{{"a": {ENTRY}, "a": {ENTRY}}}', b"\0"), "twice"),
        (with_header(f'{{"a": {ENTRY}, "b": {ENTRY}}}', b"\0"), "overlap"),
        (with_header('{"a": {"dtype": "U8", "shape": [-1], "data_offsets": [1, 0]}}'), "impossible"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "a.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        outcomes(path, path)


def test_bad_input_exits_with_2_and_displaces_an_old_pass(tmp_path):
    save_file(TENSORS, tmp_path / "a.safetensors")
    samebits(tmp_path, "diff", "a.safetensors", "a.safetensors").assert_verdict("pass")
    run = samebits(tmp_path, "diff", "a.safetensors", "missing")
    run.assert_refused("missing does not exist")
    assert run.receipt["verdict"] == "incomplete"


def test_memory_does_not_grow_with_the_tensor(tmp_path):
    def peak_mib(size):
        header = with_header(json.dumps({"x": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}))
        for name, last in (("a", b"\0"), ("b", b"\1")):
            with (tmp_path / name).open("wb") as file:
                file.write(header)
                file.seek(len(header) + size - 1)
                file.write(last)
        child = subprocess.Popen([*COMMAND, "diff", "a", "b"], cwd=tmp_path, env=environment(), stdout=subprocess.PIPE)
        assert f"[{size - 1}]".encode() in child.stdout.read()
        return os.wait4(child.pid, 0)[2].ru_maxrss >> 10

    assert peak_mib(1 << 30) < peak_mib(1 << 10) + 64
