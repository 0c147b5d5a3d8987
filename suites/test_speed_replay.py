"""Selection plus scoring at vocabulary 129,280, beside batched torch and beside one plain read of the logits."""

import pytest
import torch

from samebits import assert_same_bits
from samebits.core.bits.seeded import Seeded
from samebits.core.timing import on_the_wall
from samebits.inference.draft import reference
from samebits.inference.draft.reference import top_ranked
from samebits.jobs.capture.records import SequenceData
from samebits.jobs.replay.drafters import select_from
from samebits.jobs.replay.figures import Selection, TargetRows
from samebits.jobs.replay.scores import reference_score, score

VOCABULARY, DEPTH, TOP_K, TEMPERATURE = 129_280, 5, 32, 0.7


def select_with_topk(logits):
    """torch.topk breaks ties as it likes, so the ids go into its keys."""
    bits = (logits + 0.0).view(torch.int16).int()
    keys = torch.where(bits < 0, bits ^ 0x7FFF, bits).long() << 32 | torch.arange(VOCABULARY, 0, -1, device="cuda")
    ids = keys.topk(TOP_K, sorted=False).indices.sort().values
    values = logits.gather(2, ids)
    return Selection(
        ids, reference.counts_of(values.flatten(0, 1), TEMPERATURE).view(ids.shape), top_ranked(ids, values)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("anchors", [128, 1024])
def test_selection_and_scoring(anchors, race):
    noise = Seeded("speed").uniform((2, 64, VOCABULARY), torch.float32, device="cuda")
    logits = (12 * noise[0] * noise[1] ** 3).bfloat16().repeat(anchors * DEPTH // 64, 1).view(anchors, DEPTH, -1)
    top = (logits[:, 0].float() / TEMPERATURE).log_softmax(dim=1).topk(32)
    data = SequenceData(top.indices[:, 1], top.values[:, 1], top.indices, top.values, 1 - top.values.exp().sum(dim=1))
    target, rows = (
        TargetRows.of(data, "cuda"),
        torch.arange(anchors * DEPTH, device="cuda").view(anchors, DEPTH) % anchors,
    )

    def ours():
        return score(select_from(logits, TOP_K, TEMPERATURE), target, rows)

    def peer():
        return reference_score(select_with_topk(logits), target, rows)

    assert_same_bits(ours(), peer())
    half, other_half = logits.clone().chunk(2)
    peers = {"batched torch": peer, "reading the logits at copy bandwidth": lambda: half.copy_(other_half)}
    timed = {name: on_the_wall(work, "cuda", 3) for name, work in peers.items()}
    race(f"selection plus scoring, {anchors:,} anchors", on_the_wall(ours, "cuda", 3), timed)
