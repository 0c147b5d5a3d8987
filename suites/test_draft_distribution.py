"""The draft distribution is the same from Triton, from plain torch, and from a vocabulary split over ranks."""

import pytest
import torch

from samebits import InputError, assert_same_bits, draft_distribution, draft_draw, merge_candidates, shard_candidates
from samebits.contracts._draft_selector import awkward_logits
from samebits.core.bits.seeded import Seeded
from samebits.harness.graphs.capture import CapturedStep
from samebits.inference.draft import reference
from samebits.inference.draft.reference import top_ranked

VOCABULARY, ROWS = 129_280, 39


@pytest.fixture(scope="module")
def logits(device):
    return awkward_logits(Seeded("logits"), ROWS, VOCABULARY, 32, torch.bfloat16).to(device)


def test_frozen_distribution_and_draws(logits, frozen):
    ids, counts = draft_distribution(logits)
    rounds = torch.arange(ROWS, device=logits.device)
    frozen("draft distribution", ids, counts, draft_draw(ids, counts, 4102, rounds, 7 * rounds))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "top_k"), [(1, 1), (33, 32), (4099, 5), (49_152, 32), (262_145, 100), (9000, 500)])
def test_the_kernels_equal_the_plain_reference(size, top_k):
    rows = awkward_logits(Seeded("kernels"), 520 if size < 50_000 else ROWS, size, top_k, torch.bfloat16).cuda()
    for temperature in (0.7, 1e-3, 50.0):
        ids, counts = draft_distribution(rows, top_k, temperature)
        assert_same_bits(ids, reference.top_ids(rows + 0.0, top_k), what="ids")
        assert_same_bits(counts, reference.counts_of(rows.gather(1, ids).cpu(), temperature), what="counts")


@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
@pytest.mark.parametrize("cuts", [[64_640], [32_320, 64_640, 96_960], [16, 100_001]], ids=["2", "4", "uneven"])
def test_ranks_select_what_the_whole_vocabulary_gives(logits, cuts, biased):
    bits, device = Seeded("bias"), logits.device
    by_previous_token = bits.uniform((4, VOCABULARY), torch.float32, bound=2, device=device)
    bias = by_previous_token[bits.integers(0, 3, (ROWS,))] if biased else None
    ids, counts = draft_distribution(logits, bias=bias)
    candidates = [
        shard_candidates(logits[:, start:end], start, bias=None if bias is None else bias[:, start:end])
        for start, end in zip([0, *cuts], [*cuts, VOCABULARY], strict=True)
    ]
    whole, rounds = logits if bias is None else (logits.float() + bias).bfloat16(), torch.arange(ROWS, device=device)
    for rank in range(len(candidates)):  # each has its own first, and the others as they arrive
        merged = merge_candidates(candidates[rank:] + candidates[:rank])
        assert_same_bits(torch.stack(merged), torch.stack([ids, counts]), what=f"rank {rank}")
        assert_same_bits(top_ranked(merged[0], whole.gather(1, merged[0])), whole.cpu().float().argmax(dim=1))
        assert_same_bits(draft_draw(*merged, 9, rounds, 3), draft_draw(ids, counts, 9, rounds, 3))


def test_a_draw_lies_in_the_positive_support(logits):
    ids, counts = (part.expand(4096, -1, -1) for part in draft_distribution(logits))
    assert (counts == 0).any()
    drawn = draft_draw(
        ids, counts, 1, torch.arange(4096, device=ids.device)[:, None], torch.arange(ROWS, device=ids.device)
    )
    assert ((counts * (ids == drawn[..., None])).sum(dim=2) > 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [1, 33, 1024])
def test_the_draw_equals_the_cpus_also_in_a_graph_replay(top_k):
    ids, counts = draft_distribution(Seeded("flat").uniform((300, 2000), torch.bfloat16), top_k)
    keys, on_gpu = Seeded("keys").words((2, 300), torch.int64), (ids.cuda(), counts.cuda())
    for seed in (1, 2**31, 2**64 - 5):
        assert_same_bits(draft_draw(*on_gpu, seed, *keys.cuda()), draft_draw(ids, counts, seed, *keys))
    positions = keys[0].cuda()
    step = CapturedStep(lambda: draft_draw(*on_gpu, 7, 3, positions))
    positions += 1
    on_gpu[1][5, 0] += 1
    assert_same_bits(step.replay(), draft_draw(ids, counts, 7, 3, keys[0] + 1).index_fill(0, torch.tensor(5), -1))
    with pytest.raises(InputError, match="add up"):
        draft_draw(*on_gpu, 7, 3, positions)


@pytest.mark.parametrize("bits", [0x7FC0, -0x40, 0x7F80, None], ids=["nan", "negative-nan", "infinity", "all-masked"])
def test_a_row_that_is_no_distribution_is_refused(logits, bits):
    rows = logits[:3].clone()
    if bits is None:
        rows[2] = -torch.inf
    else:
        rows.view(torch.int16)[2, 100_000] = bits
    with pytest.raises(InputError, match=r"row \[2\]"):
        draft_distribution(rows)
