"""A pack that is refused or interrupted leaves no bundle, and loses nothing."""

import shutil
import signal
import subprocess
import time

import pytest
import safetensors.torch
import torch

import tiny_bundle
from commands import COMMAND, environment
from quantizers import SMOL, write_model
from samebits import InputError, load_bundle, write_bundle
from samebits.core.files.model_files import open_model
from tiny_bundle import DOWN, command, verified

tiny, copy = tiny_bundle.tiny, tiny_bundle.copy


BAD_COMPONENTS = {
    "did not complete": lambda tensors, metadata: metadata.update(completed="false"),
    "the metadata .* full_run: Field required": lambda tensors, metadata: metadata.pop("full_run"),
    "the metadata .* schema: Input should be samebits.component/1": lambda tensors, metadata: metadata.update(
        schema="samebits.component/2"
    ),
    "whole commit hash": lambda tensors, metadata: metadata.update(revision="main"),
    "covers 3 loops": lambda tensors, metadata: metadata.update(loops="3"),
    f"no scaling for {DOWN}": lambda tensors, metadata: tensors.pop(DOWN),
    "lacks loop 1": lambda tensors, metadata: tensors.pop(f"{DOWN}.loop_1"),
    "never runs": lambda tensors, metadata: tensors.update({f"{DOWN}.loop_2": torch.ones(43)}),
    "the component has stray": lambda tensors, metadata: tensors.update(stray=torch.ones(43)),
    "must be 43 floats": lambda tensors, metadata: tensors.update({DOWN: torch.ones(16)}),
    "positive and finite": lambda tensors, metadata: tensors[DOWN].index_fill_(0, torch.tensor([4]), 0),
}


@pytest.mark.parametrize("words", BAD_COMPONENTS)
def test_a_bad_component_is_refused(tiny, tmp_path, words):
    with safetensors.safe_open(tiny.component, "pt") as file:
        tensors, metadata = safetensors.torch.load(tiny.component.read_bytes()), file.metadata()
    BAD_COMPONENTS[words](tensors, metadata)
    safetensors.torch.save_file(tensors, tmp_path / "bad", metadata)
    with pytest.raises(InputError, match=words):
        write_bundle(tiny.source, tmp_path / "bundle", component=tmp_path / "bad")
    assert not (tmp_path / "bundle").exists()


def test_packing_never_overwrites(tiny, copy, tmp_path):
    before = {path: path.read_bytes() for path in copy.iterdir()}
    command(tmp_path, "pack", tiny.source, copy).assert_refused("never overwrites")
    (copy / "manifest.json").unlink()
    with pytest.raises(InputError, match="never overwrites"):
        write_bundle(tiny.source, copy)
    assert all(path.read_bytes() == before[path] for path in copy.iterdir())
    assert len(list(copy.iterdir())) == len(before) - 1


def test_a_weight_that_cannot_be_packed_leaves_nothing(tmp_path):
    weight = torch.ones(4, 8).index_fill_(0, torch.tensor([2]), torch.inf)
    write_model(tmp_path / "model", {"a.o_proj.weight": torch.ones(4, 8), "b.o_proj.weight": weight}, {})
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=r"b\.o_proj.*row 2"):
        write_bundle(tmp_path / "model", tmp_path / "empty")
    assert list((tmp_path / "empty").iterdir()) == []


def test_at_no_moment_of_packing_is_the_folder_a_bundle(tiny, tmp_path):
    """What a kill leaves is what is on disk at that moment."""
    moments = []
    write_bundle(
        tiny.source, tmp_path / "bundle", component=tiny.component,
        progress=lambda *_: moments.append(shutil.copytree(tmp_path / "bundle", tmp_path / str(len(moments)))),
    )  # fmt: skip
    assert len(moments) > 30
    for folder in moments:
        with pytest.raises(InputError, match="interrupted"):
            load_bundle(folder, tiny.source)
        with pytest.raises(InputError, match="interrupted"):
            verified(folder)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_pack_is_no_bundle_and_can_be_run_again(tiny, tmp_path, sent):
    out = tmp_path / "bundle"
    with subprocess.Popen([*COMMAND, "pack", str(open_model(SMOL).folder), str(out)], env=environment()) as process:
        while not any(out.glob("weights-*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="another run"):
            write_bundle(tiny.source, out)
        process.send_signal(sent)
        process.send_signal(signal.SIGCONT)
    assert (process.returncode, out.exists()) == ((-9, True) if sent == signal.SIGKILL else (3, False))
    with pytest.raises(InputError):
        load_bundle(out, SMOL)
    write_bundle(tiny.source, out)
    assert sorted(path.name for path in out.iterdir()) == ["manifest.json", "weights-00000.safetensors"]
    assert verified(out, tiny.source)
