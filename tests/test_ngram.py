import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
from commands import environment
from samebits import Fp8Table, InputError, NGramConfig, NGramEmbedding, assert_same_bits, ngram_ids
from samebits.inference.table.samples import PREFIX, SampleTable, sample_config, sample_requests
from samebits.jobs.suites.frozen import read_frozen

CONFIG = NGramConfig(
    vocab_size=100, ngram_size=3, heads_per_ngram=2, eos_token_id=0, seed=1234,
    ngram_vocab_size_base=17, make_ngram_vocab_size_divisible_by=8, layer=0,
)  # fmt: skip


def batch(tokens=(3, 7, 9), starts=(0, 3), context=((0, 0),)):
    return torch.tensor(tokens), torch.tensor(starts), torch.tensor(context)


def test_the_known_vector():
    assert CONFIG.multipliers == (14383222055071283, 78689173079975253, 43784898443810683)
    assert (CONFIG.head_sizes, CONFIG.head_offsets, CONFIG.rows) == ((17, 19, 23, 29), (0, 17, 36, 59), 88)
    assert ngram_ids(CONFIG, *batch()).tolist() == [[4, 30, 48, 76], [0, 23, 51, 64], [6, 20, 57, 61]]


@given(
    st.integers(2, 5),
    st.integers(0, 3),
    st.integers(1, 500),
    st.integers(0, 99),
    st.integers(1, 40),
    st.integers(0, 1 << 40),
)
def test_agrees_with_transformers(order, layer, base, eos, tokens, seed):
    config = replace(CONFIG, ngram_size=order, layer=layer, ngram_vocab_size_base=base, eos_token_id=eos, seed=seed)
    requests = sample_requests(config, tokens, "cpu", seed)
    assert_same_bits(ngram_ids(config, *requests), oracles.ngram_ids(config, *requests))


def test_the_frozen_digest_is_that_of_transformers():
    config = sample_config(base=20_000_000)
    assert config.rows == 320_001_536
    assert read_frozen()["n-gram ids"] == oracles.digest(
        oracles.ngram_ids(config, *sample_requests(config, 1000, "cpu"))
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": (3, 100, 9)}, "tokens holds 100"),
        ({"tokens": (3, 7, -1)}, "tokens holds -1"),
        ({"tokens": (3.0, 7.0, 9.0)}, "int64"),
        ({"context": ((0, 500),)}, "context holds 500"),
        ({"context": ((0, 0, 0),)}, r"context of \[1, 2\]"),
        ({"starts": (1, 3)}, "starts must rise"),
        ({"starts": (0, 2)}, "starts must rise"),
        ({"starts": (0, 4)}, "starts must rise"),
        ({"starts": (0, 2, 1, 3), "context": ((0, 0),) * 3}, "starts must rise"),
    ],
)
def test_bad_batches_are_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        ngram_ids(CONFIG, *batch(**change))


@pytest.mark.parametrize("change", [{"ngram_size": 1}, {"eos_token_id": 100}, {"layer": 10**9}, {"seed": 1.5}])
def test_bad_configs_are_refused(change):
    with pytest.raises(InputError, match=next(iter(change))):
        replace(CONFIG, **change)


def test_the_layer_ignores_padding_and_refuses_bad_tokens_and_tables(tmp_path):
    SampleTable(CONFIG.rows, 8, shards=3).write(tmp_path)
    table = Fp8Table(tmp_path, PREFIX)
    layer = NGramEmbedding(CONFIG, table)
    assert_same_bits(layer(*batch(tokens=(3, 7, 9, -5, 1 << 60)))[:3], layer(*batch()))
    with pytest.raises(InputError, match="tokens holds 100"):
        layer(*batch(tokens=(3, 100, 9)))
    with pytest.raises(InputError, match="needs a table of 152 rows"):
        NGramEmbedding(replace(CONFIG, layer=1), table)


INTERPRETED = """
import torch
from dataclasses import replace
from samebits import assert_same_bits
from samebits.inference.table import hash_kernel, transfer_kernels
from samebits.inference.table.hashing import reference_ids
from samebits.inference.table.samples import sample_config, sample_requests

for order in (2, 3, 5):
    config = replace(sample_config(1000), ngram_size=order, heads_per_ngram=3)
    tokens, starts, context = sample_requests(config, 70, "cpu")
    tokens = torch.cat([tokens, torch.tensor([-9, 5])])
    tokens[11] = config.vocab_size
    expected = reference_ids(config, tokens, starts, context)
    assert_same_bits(hash_kernel.ngram_ids(config, tokens, starts, context), expected)
    placement, offsets = torch.tensor([config.rows, config.rows, 10, 7777, 100]), torch.empty_like(expected)
    hash_kernel.hash_into(config, tokens, starts, context, placement, offsets)
    assert_same_bits(offsets, torch.where(expected < 0, 7777, 100 + 10 * expected))
    assert (hash_kernel.ngram_ids(config, tokens[12:], torch.tensor([0, 9, 8, 58]), context) == -1).any()

offsets = torch.empty(4, dtype=torch.int64)
transfer_kernels.locate(torch.tensor([2, 3, 5, -1]), torch.tensor([5, 3, 10, 7777, 100, 1000]), offsets)
assert offsets.tolist() == [120, 1030, 7777, 7777]
"""


def test_the_triton_kernels_in_the_interpreter():
    subprocess.run([sys.executable, "-c", INTERPRETED], env=environment(TRITON_INTERPRET="1"), check=True)
