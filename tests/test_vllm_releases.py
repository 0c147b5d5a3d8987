"""Any release of vLLM is tried. A part whose interface has moved is not run, and a wrong result still fails."""

import os
import sys

import pytest
import torch

from in_process import samebits
from samebits import Subject, check
from samebits.adapters.vllm import kernels
from samebits.core.machine import vllm_setup
from samebits.harness.adapter import Adapter

PLATFORM = "class current_platform:\n    is_cpu = staticmethod(lambda: True)\n"
SAMPLER = "vllm/v1/worker/gpu/spec_decode/rejection_sampler_utils.py"


def write_vllm(folder, version, files=()):
    metadata = {f"vllm-{version}.dist-info/METADATA": f"Name: vllm\nVersion: {version}\n"}
    for name, text in {"vllm/__init__.py": "", "vllm/platforms.py": PLATFORM, **metadata, **dict(files)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def judge_sampler(tmp_path, monkeypatch):
    """Judges samebits' real call of the rejection sampler, in a vLLM whose sampler has this source."""
    monkeypatch.setattr(kernels, "import_vllm", lambda device: None)

    def judge(version, source):
        write_vllm(tmp_path, version, {SAMPLER: source})
        monkeypatch.syspath_prepend(tmp_path)
        drafts, q, p = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1, 2) / 2, torch.ones(1, 2, 2) / 2
        subject = Subject(
            lambda device: lambda x: kernels.verify_drafts(drafts, q, p, torch.Generator()) + x.long(),
            lambda rows, generator: (torch.zeros(rows, 2),),
            reference=lambda x: x.long(),
        )
        return check(subject, device="cpu")

    assert "vllm" not in sys.modules
    yield judge
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def sampler_that(does):
    return f"import torch\ndef rejection_sample(**arguments):\n    {does}\n"


RENAMED, OTHER_ARGUMENTS = "def sample(): pass", "def rejection_sample(logits): pass"
ASSERTS = sampler_that("assert arguments['pos'].ndim == 2")
WRONG = sampler_that("return torch.ones(1, 2, dtype=torch.int64), torch.tensor([2])")
CRASHES = sampler_that("raise RuntimeError('CUDA error: an illegal memory access was encountered')")


@pytest.mark.parametrize(
    ("version", "source", "verdict"),
    [
        *((version, source, "incomplete") for version in ("0.36.1", "0.99.0") for source in (RENAMED, OTHER_ARGUMENTS)),
        ("0.99.0", ASSERTS, "incomplete"),
        ("0.36.1", ASSERTS, "fail"),
        ("0.36.1", sampler_that("None.shape"), "fail"),
        ("0.99.0", WRONG, "fail"),
        ("0.99.0", CRASHES, "fail"),
    ],
)
def test_only_a_moved_interface_is_excused(judge_sampler, version, source, verdict):
    result = judge_sampler(version, source)
    assert result.verdict == verdict
    assert (f"this interface of vLLM {version} is not the one" in repr(result)) == (verdict == "incomplete")


def test_an_obstacle_that_has_moved_leaves_the_adapter_in_scope():
    adapter = Adapter(Subject, print, obstacle=lambda device: torch.no_such_function())
    assert adapter.why_outside_scope("cpu") is None


def test_a_suite_whose_interface_has_moved_is_not_run(tmp_path, monkeypatch):
    write_vllm(tmp_path, "0.99.0")
    only = "test_vllm_parts.py::test_compiled_lookup_follows_new_tokens[disk]"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    run = samebits(tmp_path, "card", "--device", "cpu", "-m", "vllm", "--only", only)
    run.assert_verdict("incomplete")
    assert "NOT-RUN vllm_parts: compiled_lookup_follows_new_tokens[disk]" in run.output
    assert "this interface of vLLM 0.99.0" in run.output


@pytest.mark.parametrize("command", [("card", "-m", "vllm"), ("parity", "model")])
def test_without_vllm_a_run_is_incomplete(tmp_path, command):
    if vllm_setup.installed_version():
        pytest.skip("vLLM is installed")
    run = samebits(tmp_path, *command, "--device", "cpu")
    run.assert_verdict("incomplete")
    assert "vLLM is not installed" in run.output
