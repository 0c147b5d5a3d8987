"""Captures of a Markov chain, whose exact figures can be worked out."""

import torch

from samebits.core.bits.seeded import Seeded
from samebits.jobs.capture.records import (
    CaptureManifest,
    SequenceData,
    SequenceInfo,
    Target,
    tapped_positions,
    tokens_digest,
)
from samebits.jobs.capture.store import write_capture


def chain(size, label, sharpness=2):
    """Row t is the distribution of the token after t."""
    return Seeded("chain", label).uniform((size, size), torch.float64, bound=sharpness).softmax(dim=1)


def recorded(p, tokens, gen_start, top_ids, taps=False):
    tokens = torch.as_tensor(tokens)
    rows = p[tokens[gen_start - 1 : -1]]
    top = rows.topk(top_ids)
    positions = torch.tensor(tapped_positions(gen_start, len(tokens)), dtype=torch.int32)
    return SequenceData(
        tokens.int(), rows.gather(1, tokens[gen_start:, None])[:, 0].log().float(), top.indices.int(),
        top.values.log().float(), rows.scatter(1, top.indices, 0).sum(dim=1).float(),
        *([tokens[positions, None, None].bfloat16(), positions] if taps else []),
    )  # fmt: skip


def sampled(p, number, generated, gen_start=3, top_ids=4, taps=False, **labels):
    running, tokens = p.cumsum(dim=1).numpy(), [1] * gen_start
    for uniform in torch.rand(generated, generator=torch.Generator().manual_seed(number)).tolist():
        tokens.append(min(int(running[tokens[-1]].searchsorted(uniform)), len(p) - 1))
    data = recorded(p, tokens, gen_start, top_ids, taps)
    labels = {"split": "test", "family": f"family {number % 2}", "sources": (f"source {number}",)} | labels
    digest = tokens_digest(data.tokens)
    return SequenceInfo(id=number, gen_start=gen_start, length=len(tokens), tokens_sha256=digest, **labels), data


def write(folder, size, sequences, shard_bytes=1, top_ids=4, taps=False):
    target = Target(name="chain", revision=None, dtype="float64", vocab_size=size, tokenizer=None)
    manifest = CaptureManifest(
        target=target, temperature=1.0, seed=0, top_ids=top_ids, tap_layers=(0,) * taps, shards=()
    )
    write_capture(folder, manifest, sequences, shard_bytes)
    return folder
