import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import save, save_file

from commands import COMMAND, environment
from in_process import samebits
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


def lay_out(folder, layout):
    """A number stands for a file whose tensor `x` has that value, text for a link, and a dict for an index."""
    for name, content in layout.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.symlink_to(content)
        elif isinstance(content, dict):
            path.write_text(json.dumps({"weight_map": content}))
        else:
            path.write_bytes(save({"x": torch.tensor(content)}))


def laid_out(folder, a, b):
    lay_out(folder / "a", a), lay_out(folder / "b", b), lay_out(folder, {"elsewhere/m.safetensors": 1})
    return samebits(folder, "diff", "a", "b")


def shards(count, *numbers, stem="model"):
    return {f"{stem}-{number:05}-of-{count:05}.safetensors": number for number in numbers}


ONE, INDEX = {"m.safetensors": 1}, "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("layout", "lack"),
    [
        (ONE | {INDEX: {"x": "m.safetensors", "y": "n.safetensors"}}, "lists n.safetensors, which the folder lacks"),
        (ONE | {INDEX: {"x": "m.safetensors", "y": "m.safetensors"}}, "lists y, in a shard that lacks it"),
        (ONE | {"unet/diffusion.safetensors.index.fp16.json": {"y": "n.safetensors"}}, "lists unet/n.safetensors"),
        (ONE | {INDEX: {"y": "\0"}}, "which the folder lacks"),
        (ONE | {".n.safetensors": 2, INDEX: {"y": ".n.safetensors"}}, "lists .n.safetensors"),
        (shards(3, 1, 3), "only 2 of its 3 shards"),
        (shards(2, 0, 2), "only 2 of its 3 shards"),
        (shards(2, 1) | shards(2, 2, stem="deep/model") | shards(2, 2, stem="other"), "only 1 of its 2 shards"),
        (shards(999_999_999, 1), "only 1 of its 999,999,999 shards"),
        (shards(2, 1, 2), None),
        (shards(2, 0, 1), None),
        (shards(2, 0, 1, 2), None),
        (shards(2, 1) | {"model-00002-of-00002.safetensors": "model-00001-of-00002.safetensors"}, None),
        (shards(2, 1) | {INDEX: {"x": "model-00001-of-00002.safetensors"}}, None),
    ],
)
def test_folders_that_both_lack_a_shard_earn_no_pass(tmp_path, layout, lack):
    run = laid_out(tmp_path, layout, layout)
    run.assert_verdict("incomplete" if lack else "pass")
    assert (lack or "") in run.output


def test_a_shard_that_one_side_lacks_fails_and_a_shard_can_be_compared_alone(tmp_path):
    laid_out(tmp_path, shards(2, 1), shards(2, 1, 2)).assert_verdict("fail")
    samebits(tmp_path, "diff", *(f"{side}/model-00001-of-00002.safetensors" for side in "ab")).assert_verdict("pass")


STEP, STEPS = {"step1/m.safetensors": 1}, {"step1/m.safetensors": 1, "step2/m.safetensors": 2}


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (STEP | {"latest": "step1"}, STEP, "pass"),
        (STEP | {"latest": "step1"}, ONE, "pass"),
        (STEPS | {"latest": "step2", "best": "latest"}, STEPS, "pass"),
        (STEP | {"latest.safetensors": "step1/m.safetensors"}, STEP, "pass"),
        (STEP | {"latest": "step1"}, STEP | {"latest/m.safetensors": 1}, "pass"),
        (STEP | {"latest": "step1"}, STEP | {"latest/m.safetensors": 2}, "fail"),
        (STEPS | {"latest": "step1"}, STEPS | {"latest": "step2"}, "fail"),
        (STEP | {"latest": "step1"}, {"step1/m.safetensors": 2}, "fail"),
        ({"step1": "../elsewhere", "latest": "step1"}, STEP, "pass"),
        (STEP | {"more": "../elsewhere"}, STEP, "fail"),
        ({f"{name}.safetensors": "../elsewhere/m.safetensors" for name in "mn"}, ONE | {"n.safetensors": 1}, "pass"),
        (STEP | {"self": ".", "step1/up": "..", "step1/far": "../.."}, STEP, "pass"),
        (STEP | {"loop": "loop", "gone": "x"}, STEP, "pass"),
        (STEPS | {"step1/next": "../step2", "step2/back": "../step1"}, STEPS, "pass"),
        (ONE | {f"{n}/{way}": f"../{n + 1}" for n in range(40) for way in "lr"}, ONE, "pass"),
    ],
)  # fmt: skip
def test_links_count_once_unless_both_sides_have_their_path(tmp_path, a, b, verdict):
    laid_out(tmp_path, a, b).assert_verdict(verdict)
    samebits(tmp_path, "diff", "b", "a").assert_verdict(verdict)


@pytest.mark.parametrize("name", ["n.safetensors", INDEX])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
        (lambda path: path.symlink_to(path.name), "symbolic links"),
        (lambda path: path.symlink_to("gone"), "No such file"),
    ],
    ids=["FIFO", "device", "loop", "dangling"],
)
def test_what_is_no_file_is_refused_without_being_opened(tmp_path, name, make, cause):
    lay_out(tmp_path / "a", ONE)
    make(tmp_path / "a" / name)
    samebits(tmp_path, "diff", "a", "a").assert_refused(name, cause)
    samebits(tmp_path, "diff", "a/m.safetensors", f"a/{name}").assert_refused(name, cause)


@pytest.mark.parametrize(("byte", "verdict"), [(b"\0", "pass"), (b"\1", "fail")])
def test_names_that_are_no_text_are_compared(tmp_path, byte, verdict):
    for side, data in (("a\udcff", b"\0"), ("b", byte)):
        (tmp_path / side).mkdir()
        for file in ("\udcfe", "plain"):
            (tmp_path / side / f"{file}.safetensors").write_bytes(with_header(f'{{"\\udfff\\ud800": {ENTRY}}}', data))
    run = samebits(tmp_path, "diff", "a\udcff", "b")
    run.assert_verdict(verdict)
    assert len(run.receipt["checks"]) == 2


def test_a_name_that_looks_like_a_pair_hides_no_tensor(tmp_path):
    for side, value in (("a", 1), ("b", 2)):
        lay_out(tmp_path / side, {"m.safetensors": value, "n.safetensors": 0})
        save_file({"m.safetensors:x": torch.tensor(0)}, tmp_path / side / "z.safetensors")
    samebits(tmp_path, "diff", "a", "b").assert_verdict("fail")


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
