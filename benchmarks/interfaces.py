"""Every public function that computes, called eagerly on a small and on a large input: `interfaces.py [DEVICE]`.

The time is the caller's. The first call includes compiling. The floor is the time in which this device copies as many
bytes as the call must read and write.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import samebits
from samebits.core.bits.seeded import Seeded
from samebits.core.timing import on_the_wall
from samebits.inference.table.samples import PREFIX, REAL_WIDTH, SampleTable, sample_config, sample_requests

# The rows and columns of a weight, tokens, and rows of logits. Nothing was tuned on these.
SIZES = {"small": (192, 576, 3, 1), "large": (13824, 5120, 5000, 600)}
VOCABULARY, NGRAMS = 151_936, sample_config(base=50_000)


def calls(device, table, outputs, columns, tokens, rows):
    """Each call's name, the bytes that it must move, and the call."""
    bits = Seeded("interfaces")
    dense = bits.uniform((outputs, columns), torch.bfloat16, device=device)
    yield "assert_same_bits", 2 * dense.nbytes, partial(samebits.assert_same_bits, dense, dense.clone())
    yield "pack", dense.nbytes * 41 // 32, partial(samebits.pack, dense)
    weight, x = samebits.pack(dense), dense[:3].clone()
    yield "PackedWeight.dequantize", dense.nbytes + weight.nbytes, weight.dequantize
    yield "concat_rows", 4 * weight.nbytes, partial(samebits.concat_rows, [weight, weight])
    for mode in ("dequantize", "fused") if device == "cuda" else ("dequantize",):
        yield f"PackedLinear, {mode}", weight.nbytes, partial(samebits.PackedLinear(weight, mode=mode), x)

    batch = sample_requests(NGRAMS, tokens, device)
    yield "ngram_ids", 8 * tokens * (1 + NGRAMS.heads), partial(samebits.ngram_ids, NGRAMS, *batch)
    ids = samebits.ngram_ids(NGRAMS, *batch)
    stored = ids.numel() * REAL_WIDTH
    yield "Fp8Table", 2 * stored, partial(table, ids)
    yield "Fp8Table.dequantize", 3 * stored, partial(table.dequantize, table(ids))
    yield "NGramEmbedding", 3 * stored, partial(samebits.NGramEmbedding(NGRAMS, table), *batch)

    logits = bits.uniform((rows, VOCABULARY), torch.bfloat16, bound=9.0, device=device)
    yield "draft_distribution", logits.nbytes, partial(samebits.draft_distribution, logits)
    halves = [(half, number * VOCABULARY // 2) for number, half in enumerate(logits.chunk(2, dim=1))]
    yield "shard_candidates", logits.nbytes // 2, partial(samebits.shard_candidates, *halves[1])
    candidates = [samebits.shard_candidates(*half) for half in halves]
    yield "merge_candidates", rows * 32 * 36, partial(samebits.merge_candidates, candidates)
    kept, positions = samebits.draft_distribution(logits), torch.arange(rows, device=device)
    yield "draft_draw", rows * 32 * 8, partial(samebits.draft_draw, *kept, 7, 1, positions)


def show_uploads():
    """A table's rows are on the host, so no lookup can beat their upload."""
    for tokens in (1, 32, 256, 8192):
        rows = torch.ones(tokens, NGRAMS.heads, REAL_WIDTH, dtype=torch.uint8).pin_memory()
        upload = on_the_wall(partial(rows.cuda().copy_, rows, non_blocking=True), "cuda")
        print(f"uploading the rows of {tokens:,} tokens: {min(upload() for _ in range(51)) * 1e6:,.0f}")


def main(device):
    source, target = torch.ones(2, 1 << 28, dtype=torch.uint8, device=device)
    copy = on_the_wall(partial(target.copy_, source), device)
    bandwidth = 2 * source.nbytes / min(copy() for _ in range(5))
    print(f"copy bandwidth {bandwidth / 1e9:,.0f} GB/s; microseconds")
    if device == "cuda":
        show_uploads()
    print(f"{'':34}{'first call':>12}{'later':>12}{'floor':>10}")
    with tempfile.TemporaryDirectory() as folder:
        SampleTable(NGRAMS.rows, REAL_WIDTH, shards=4, files=4).write(Path(folder))
        table = samebits.Fp8Table(folder, PREFIX)
        for size, numbers in SIZES.items():
            for name, moved, call in calls(device, table, *numbers):
                measure = on_the_wall(call, device)
                first, later = measure(), statistics.median(measure() for _ in range(51 if size == "small" else 9))
                print(f"{size:6}{name:28}{first * 1e6:12,.0f}{later * 1e6:12,.0f}{moved / bandwidth * 1e6:10,.1f}")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu")
