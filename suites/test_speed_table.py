"""Hash plus lookup from a warm 2 GiB table, beside a numpy index into a mapping, which is given its ids ready-made."""

import statistics

import numpy as np
import pytest
import torch
from breakable_cuda_graphs import no_graph

from samebits import Fp8Table, NGramEmbedding, assert_same_bits, ngram_ids
from samebits.core.bits.seeded import Seeded
from samebits.core.files.sparse import write_sparse_file
from samebits.core.timing import on_the_wall
from samebits.engine.ngram_layer import WholeLayer
from samebits.harness.graphs.capture import CapturedStep
from samebits.inference.table.samples import PREFIX, REAL_WIDTH, sample_config, sample_requests

SHARDS = 8  # each in a file of its own, and near the real table's 381 MiB
CONFIG = sample_config(base=(2 << 30) // REAL_WIDTH // 16)


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """The same rows twice: as the layer's shards, and as one mapping for numpy."""
    folder, shape = tmp_path_factory.mktemp("table"), (CONFIG.rows // SHARDS, REAL_WIDTH)
    with (folder / "whole").open("wb") as whole:
        for number in range(SHARDS):
            name, rows = f"{PREFIX}.shard_{number}.weight", Seeded(number).words(shape, torch.float8_e4m3fn)
            scale = {f"{PREFIX}.weight_scale": torch.ones(1)} if number == 0 else {}
            write_sparse_file(folder / f"{number}.safetensors", {name: rows} | scale)
            whole.write(rows.view(torch.uint8).numpy().data)
    layer = NGramEmbedding(CONFIG, Fp8Table(folder, PREFIX))
    mapping = np.asarray(np.memmap(folder / "whole", np.uint8, "r", shape=(CONFIG.rows, REAL_WIDTH)))
    on_every_page = torch.arange(0, CONFIG.rows, 4096 // REAL_WIDTH)
    assert_same_bits(layer.table(on_every_page).view(torch.uint8), torch.from_numpy(mapping[on_every_page.numpy()]))
    yield layer, mapping, folder
    for file in folder.iterdir():
        file.unlink()


def race_on_new_tokens(race, topic, steps, batch, ids=None):
    """Every call reads other rows, so that the processor's caches cannot serve them. `ids` follows the tokens."""
    tokens = len(batch[0])
    calls, rounds = 3 if tokens > 1000 else 40, 9 if tokens < 1000 or "numpy" in steps else 3
    supply = Seeded("tokens").integers(0, CONFIG.vocab_size - 1, (2 * calls * (rounds + 1), tokens)).cuda()
    fresh = iter([(new, ngram_ids(CONFIG, new, *batch[1:])) for new in supply])

    def on_new_tokens(step):
        once = on_the_wall(step, "cuda")

        def one_call():
            new_tokens, new_ids = next(fresh)
            batch[0].copy_(new_tokens)
            if ids is not None:
                ids.copy_(new_ids)
            return once()

        return lambda: statistics.median(one_call() for _ in range(calls))

    (_, ours), (name, peer) = steps.items()
    race(f"{topic}, batch of {tokens:,}", on_new_tokens(ours), {name: on_new_tokens(peer)}, rounds)
    assert_same_bits(ours().view(torch.uint8).flatten(), peer().view(torch.uint8).flatten())


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["replayed", "eager"])
@pytest.mark.parametrize("tokens", [1, 32, 256, 8192])
def test_hash_and_lookup(tables, tokens, mode, race):
    layer, mapping, _ = tables
    batch = sample_requests(CONFIG, tokens, "cuda")
    ids = ngram_ids(CONFIG, *batch)

    @no_graph
    def numpy_index(out):
        out.copy_(torch.from_numpy(mapping[ids.cpu().numpy()]))

    def with_numpy():
        numpy_index(out := torch.empty((*ids.shape, REAL_WIDTH), dtype=torch.uint8, device="cuda"))
        return out

    steps = {"samebits": lambda: layer.rows(*batch), "numpy": with_numpy}
    if mode == "replayed":
        steps = {name: CapturedStep(step).replay for name, step in steps.items()}
    race_on_new_tokens(race, f"hash plus lookup, {mode}", steps, batch, ids)


@pytest.mark.gpu
@pytest.mark.vllm
@pytest.mark.parametrize("mode", ["replayed", "eager"])
@pytest.mark.parametrize("tokens", [1, 32, 8192])
def test_beside_disk_offload(tables, tokens, mode, race):
    """vLLM stages its rows outside any graph, so it has only the one mode."""
    ours, _, folder = tables
    theirs = WholeLayer(CONFIG, folder, PREFIX, "disk", torch.device("cuda"), tokens)
    batch = sample_requests(CONFIG, tokens, "cuda")
    steps = {"samebits": lambda: ours.rows(*batch), "vLLM's disk_offload": lambda: theirs.rows(*batch)}
    if mode == "replayed":
        steps["samebits"] = CapturedStep(steps["samebits"]).replay
    race_on_new_tokens(race, f"hash plus lookup, {mode}", steps, batch)
