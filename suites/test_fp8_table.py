"""Tables on disk: every code, the real geometry, and the n-gram layer under compilation and capture."""

import re
import time
from pathlib import Path

import pytest
import torch

from samebits import Fp8Table, InputError, NGramEmbedding, assert_same_bits, ngram_ids
from samebits.core.bits.seeded import Seeded
from samebits.harness.graphs.capture import CapturedStep
from samebits.inference.table.hashing import reference_ids
from samebits.inference.table.samples import (
    PREFIX,
    REAL_ROWS,
    REAL_SHARDS,
    REAL_WIDTH,
    SampleTable,
    sample_config,
    sample_requests,
)

CONFIG = sample_config(base=100)


def opened(sample, folder):
    sample.write(folder)
    return Fp8Table(folder, PREFIX)


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_frozen_values_of_all_256_codes(device, dtype, tmp_path, frozen):
    table = opened(SampleTable(rows=16, width=16, shards=2), tmp_path)
    rows = table(torch.arange(16, device=device))
    assert rows.view(torch.uint8).flatten().tolist() == list(range(256))
    values = table.dequantize(rows, dtype).flatten()
    assert values.isnan().nonzero().flatten().tolist() == [0x7F, 0xFF]
    frozen(f"E4M3 times 0.0123 in {dtype}", values[~values.isnan()])


def test_frozen_ids_of_a_real_size_config(device, frozen):
    config = sample_config(base=20_000_000)
    frozen("n-gram ids", ngram_ids(config, *sample_requests(config, 1000, device)))


def test_a_table_of_the_real_geometry(device, tmp_path, record):
    sample = SampleTable(REAL_ROWS, REAL_WIDTH, REAL_SHARDS, files=REAL_SHARDS, sparse=True)
    sample.write(tmp_path)
    ids = sample.edge_rows
    ids = torch.cat([ids, ids.flip(0)]).to(device)
    before, started = private_bytes(), time.perf_counter()
    table = Fp8Table(tmp_path, PREFIX, rows=REAL_ROWS)
    seconds = time.perf_counter() - started
    rows = table(ids)
    growth = private_bytes() - before
    assert_same_bits(rows.view(torch.uint8), sample.stored_bytes(ids.cpu()))
    assert growth < 256 << 20
    record(seconds_to_open=seconds, private_bytes=growth)
    for outside in (-1, REAL_ROWS):
        with pytest.raises(InputError, match="out of range"):
            table(torch.tensor([0, outside], device=device))


@pytest.fixture
def layer_and_answer(tmp_path):
    """The layer, and its answer worked out on the CPU from the table's definition."""
    sample = SampleTable(CONFIG.rows, REAL_WIDTH, shards=11, files=3)

    def answer(*batch):
        codes = sample.stored_bytes(reference_ids(CONFIG, *(tensor.cpu() for tensor in batch)))
        return (codes.view(torch.float8_e4m3fn).bfloat16() * torch.tensor(sample.scale).bfloat16()).flatten(1)

    return NGramEmbedding(CONFIG, opened(sample, tmp_path)), answer


def assert_same_but_for_nan_payloads(actual, expected):
    assert_same_bits(actual.nan_to_num(99), expected.nan_to_num(99))


def test_the_layer_joins_hash_lookup_and_scale(device, layer_and_answer):
    layer, answer = layer_and_answer
    for tokens in (1, 7, 2100):
        batch = sample_requests(CONFIG, tokens, device)
        assert_same_but_for_nan_payloads(layer(*batch), answer(*batch))


def test_repeated_shapes_follow_new_values_and_refuse_bad_ones(device, layer_and_answer):
    layer, answer = layer_and_answer
    batches = [sample_requests(CONFIG, 5, device, label) for label in range(6)]
    batches[2] = tuple(tensor.int() for tensor in batches[2])
    batches[4] = tuple(torch.stack([tensor, tensor + 1], dim=-1)[..., 0] for tensor in batches[4])
    for batch, rows in [(batch, layer(*batch)) for batch in batches]:
        assert_same_but_for_nan_payloads(rows, answer(*batch))
    tokens, starts, context = batches[-1]
    with pytest.raises(InputError, match="outside the vocabulary"):
        layer(tokens - CONFIG.vocab_size, starts, context)
    assert_same_but_for_nan_payloads(layer(tokens, starts, context), answer(tokens, starts, context))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_graph_replay_follows_new_tokens_and_ignores_padding(layer_and_answer, compiled, record):
    layer, answer = layer_and_answer
    function = torch.compile(layer, fullgraph=True) if compiled else layer
    buffers = sample_requests(CONFIG, 32, "cuda")
    step = CapturedStep(lambda: function(*buffers) * 2)
    assert step.breaks == 1
    for label, live in (("second", 32), ("third", 1), ("", 32)):
        batch = sample_requests(CONFIG, live, "cuda", label)
        buffers[0].fill_(-1)
        for buffer, values in zip(buffers, batch, strict=True):
            buffer[: len(values)] = values
        assert_same_but_for_nan_payloads(step.replay()[:live], answer(*batch) * 2)
    buffers[0][3] = CONFIG.vocab_size
    with pytest.raises(InputError, match="out of range"):
        step.replay()
    record(eager_breaks=step.breaks)


@pytest.mark.gpu
def test_a_lookup_on_another_stream_leaves_a_queued_upload_alone(tmp_path):
    sample = SampleTable(rows=4096, width=REAL_WIDTH, shards=3)
    table, streams = opened(sample, tmp_path), [torch.cuda.Stream(), torch.cuda.Stream()]
    batches = [Seeded("ids", turn).integers(0, sample.rows - 1, (1 << 17,)) for turn in range(6)]
    on_gpu, results = [ids.cuda() for ids in batches], []
    torch.cuda.synchronize()
    for turn, ids in enumerate(on_gpu):
        with torch.cuda.stream(streams[turn // 2 % 2]):
            results.append(table(ids))
    torch.cuda.synchronize()
    for ids, rows in zip(batches, results, strict=True):
        assert_same_bits(rows.view(torch.uint8), sample.stored_bytes(torch.arange(sample.rows))[ids])


@pytest.mark.gpu
def test_the_host_never_works_while_the_stream_captures(layer_and_answer):
    layer, batch = layer_and_answer[0], sample_requests(CONFIG, 4, "cuda")
    layer(*batch)
    with pytest.raises(RuntimeError, match="eager break"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(*batch)


@pytest.mark.gpu
def test_the_hash_kernel_equals_the_reference_on_padding_and_bad_tokens():
    from samebits.inference.table import hash_kernel

    tokens, starts, context = sample_requests(CONFIG, 300, "cuda")
    tokens = torch.cat([tokens, Seeded("padding").words((33,), torch.int64).cuda()])
    tokens[[5, 200]] = torch.tensor([-1, CONFIG.vocab_size], device="cuda")
    for batch in ((tokens, starts, context), (tokens, starts.int(), context.int())):
        assert_same_bits(hash_kernel.ngram_ids(CONFIG, *batch), reference_ids(CONFIG, *batch))
