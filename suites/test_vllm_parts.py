"""vLLM's n-gram layer, breakable capture, INT4 kernels and rejection sampler, under the ordinary checks."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from samebits import assert_same_bits
from samebits.adapters import vllm as adapters
from samebits.core.verdict import OUTSIDE_SCOPE
from samebits.engine import ngram_layer
from samebits.harness.judge import Assignment, Judge
from samebits.inference.table.hashing import reference_ids
from samebits.inference.table.samples import (
    PREFIX,
    REAL_SHARDS,
    REAL_WIDTH,
    SampleTable,
    sample_config,
    sample_requests,
)
from samebits.jobs.suites.shipped import judges_of

pytestmark = pytest.mark.vllm
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = [
    pytest.param(judge, check, id=f"{name}-{check.name}", marks=pytest.mark.spread("part", name))
    for judge in judges_of("vllm", DEVICE)
    for name in [judge.assignment.name]
    for check in judge.checks
]


@pytest.mark.parametrize(("judge", "check"), CASES)
def test_passes(judge, check, passes):
    name = judge.assignment.name
    if reason := getattr(adapters, name).why_outside_scope(DEVICE):
        pytest.skip(f"{OUTSIDE_SCOPE}vLLM's {name}: {reason}")
    passes(judge, check)


@pytest.mark.spread("part", "interpreted sampler")
@pytest.mark.parametrize(
    "check", ["outputs-survive", "inputs-unchanged", "the-others"] * (DEVICE == "cpu") or ["inputs-unchanged"]
)
def test_the_sampler_on_two_rows(check, passes):
    """As much of its contract as Triton's interpreter can run."""
    if check == "the-others":
        pytest.skip(f"{OUTSIDE_SCOPE}most checks of vLLM's sampler: Triton's interpreter runs 20 rounds a second")
    judge = Judge(
        replace(adapters.sampler.subject_on(DEVICE), max_rows=2), Assignment("sampler", "vllm", DEVICE, case=check)
    )
    passes(judge, *judge.checks)


@pytest.mark.spread("part", "resident")
def test_nothing_is_resident_on_disk_storage(tmp_path, record):
    """The real table's 47.7 GiB, in sparse files."""

    def private_bytes():
        anonymous = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path("/proc/self/status").read_text())
        return sum(map(int, anonymous)) * 1024 + (torch.cuda.memory_allocated() if DEVICE == "cuda" else 0)

    config, device = sample_config(base=20_000_000), torch.device(DEVICE)
    table = SampleTable(config.rows, REAL_WIDTH, REAL_SHARDS, REAL_SHARDS, sparse=True)
    table.write(tmp_path)
    ngram_layer.build_layer(sample_config(base=2), "disk", device)  # imports vLLM
    before = private_bytes()
    lookup = ngram_layer.open_table("disk", tmp_path, PREFIX, device)
    rows = lookup(table.edge_rows.to(device))
    growth = private_bytes() - before
    expected = (
        table.stored_bytes(table.edge_rows).view(torch.float8_e4m3fn).bfloat16() * torch.tensor(table.scale).bfloat16()
    )
    assert_same_bits(rows.nan_to_num(99), expected.nan_to_num(99))
    assert growth < 256 << 20
    record(private_bytes=growth)


@pytest.mark.spread("part", "compiled")
@pytest.mark.parametrize("storage", ["device", "disk", pytest.param("pinned", marks=pytest.mark.gpu)])
def test_compiled_lookup_follows_new_tokens(storage, tmp_path):
    """As in the engine, the rows are staged outside the compiled code."""
    config = sample_config(base=100)
    table = SampleTable(config.rows, REAL_WIDTH, shards=11, files=3)
    table.write(tmp_path)
    layer = ngram_layer.WholeLayer(config, tmp_path, PREFIX, storage, torch.device(DEVICE), 32)
    compiled = torch.compile(layer.staged)
    for label in ("first", "second"):
        batch = sample_requests(config, 32, DEVICE, label)
        layer.stage(*batch)
        expected = table.stored_bytes(reference_ids(config, *(tensor.cpu() for tensor in batch)))
        assert_same_bits(compiled(*batch).view(torch.uint8), expected.flatten(1))
