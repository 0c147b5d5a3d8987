import decimal
import heapq
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
from commands import ROOT, environment
from samebits import InputError, draft_distribution, draft_draw, merge_candidates, shard_candidates
from samebits.contracts._draft_selector import awkward_logits, distribution_by_definition
from samebits.contracts._rejection_sampler import BIAS
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers.distribution import alarm_level, samples_needed
from samebits.inference.draft.draw import tickets
from samebits.inference.draft.exponential import portable_exp
from samebits.jobs.suites.frozen import read_frozen


def in_decimal(row, top_k, temperature):
    """With 50 digits, so that no rounding of exp is in doubt."""
    ranked = heapq.nlargest(top_k, range(len(row)), key=row.__getitem__)  # stable, so ties go to the lower id
    with decimal.localcontext(prec=50, Emin=decimal.MIN_EMIN):
        weights = [
            round(decimal.Decimal((row[token] - row[ranked[0]]) / temperature).exp() * 2**38) for token in ranked
        ]
    counts = {token: 2**24 * weight // sum(weights) for token, weight in zip(ranked, weights, strict=True)}
    counts[ranked[0]] += 2**24 - sum(counts.values())
    return sorted(ranked), [counts[token] for token in sorted(ranked)]


def philox_ticket(seed, round_number, position):
    counter = [*reversed(divmod(round_number, 2**32)), position % 2**32, position // 2**32 ^ 0x50503301]
    key = list(reversed(divmod(seed, 2**32)))
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * counter[0], 2**32), divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter[0] % 2**24


def test_a_row_worked_out_on_paper():
    ids, counts = draft_distribution(torch.tensor([-0.0, -torch.inf, 0.0, -5.0, 0.0, 0.0]), top_k=3, temperature=1)
    assert (ids.tolist(), counts.tolist()) == ([0, 2, 4], [5592406, 5592405, 5592405])
    ids, counts = draft_distribution(torch.tensor([[-torch.inf, 1.0]]), bias=torch.tensor([5.0, 0.001]))
    assert (ids.tolist(), counts.tolist()) == ([[0, 1]], [[0, 1 << 24]])


@given(
    st.integers(1, 20_000), st.integers(1, 40), st.floats(0.01, 10), st.sampled_from([torch.float32, torch.bfloat16])
)
def test_the_library_and_the_contract_agree_with_decimal_arithmetic(size, top_k, temperature, dtype):
    top_k = min(size, top_k)
    logits = awkward_logits(Seeded(size), 18, size, top_k, dtype)
    ids, counts = draft_distribution(logits, top_k, temperature)
    for row, *emitted in zip(logits.bfloat16().double(), ids.tolist(), counts.tolist(), strict=True):
        expected = in_decimal(row.tolist(), top_k, temperature)
        assert tuple(emitted) == expected
        assert distribution_by_definition(row.numpy(), top_k, temperature) in (expected, None)


def test_the_frozen_digest_is_that_of_decimal_arithmetic():
    rows = awkward_logits(Seeded("logits"), 39, 129_280, 32, torch.bfloat16).double().tolist()
    ids, counts = torch.tensor([in_decimal(row, 32, 0.7) for row in rows]).unbind(dim=1)
    drawn = [ids[row][counts[row].cumsum(0) > philox_ticket(4102, row, 7 * row)][0] for row in range(39)]
    assert read_frozen()["draft distribution"] == oracles.digest(
        ids.contiguous(), counts.contiguous(), torch.stack(drawn)
    )


def test_the_exponential_is_within_two_ulps():
    x = -Seeded("exp").floats((2000,), torch.float64, (-30, 8)).abs()
    for argument, value in zip(x.tolist(), portable_exp(x).tolist(), strict=True):
        assert abs(decimal.Decimal(value) - decimal.Decimal(argument).exp()) <= 2 * math.ulp(value)


def test_the_known_tickets():
    assert tickets(4102, torch.tensor([0, 1]), torch.tensor([0, 127])).tolist() == [956746, 41380]
    ids = torch.tensor([3, 5, 8])
    assert draft_draw(ids, torch.tensor([956746, 0, 2**24 - 956746]), 4102, 0, 0) == 8
    assert draft_draw(ids, torch.tensor([956747, 0, 2**24 - 956747]), 4102, 0, 0) == 3


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1))
def test_tickets_use_the_high_words_too(seed, round_number, position):
    assert tickets(seed, torch.tensor(round_number), torch.tensor(position)) == philox_ticket(
        seed, round_number, position
    )


@pytest.mark.parametrize("options", [{"temperature": t} for t in (0, -1, math.inf, math.nan)] + [{"top_k": 0}], ids=str)
def test_a_bad_policy_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        draft_distribution(torch.zeros(2, 40), **options)


def test_an_empty_batch_and_overlapping_ranks():
    assert draft_distribution(torch.zeros(0, 5, 40_000))[1].shape == (0, 5, 32)
    with pytest.raises(InputError, match="overlap"):
        merge_candidates([shard_candidates(torch.zeros(1, 8), 0), shard_candidates(torch.zeros(1, 8), 4)])


def test_the_sampler_contract_has_its_stated_power():
    """Simulated at the edge: a bias of exactly 0.01, spread thinly over every cell."""
    cells, generator = 50, np.random.default_rng(0)
    samples, fair = samples_needed(cells, BIAS), np.full(cells, 1 / cells)
    for truth, alarms in ((fair, 0), (fair + np.resize([1, -1], cells) * 2 * BIAS / cells, 5000)):
        distances = np.abs(generator.multinomial(samples, truth, 5000) / samples - fair).sum(axis=1) / 2
        assert (distances > alarm_level(cells, samples)).sum() == alarms


INTERPRETED = """
import torch, toy_captures
from samebits import assert_same_bits
from samebits.core.bits.seeded import Seeded
from samebits.contracts._draft_selector import awkward_logits
from samebits.inference.draft import draw
from samebits.inference.draft import draw_kernel
from samebits.inference.draft import kernels
from samebits.inference.draft import reference
from samebits.jobs.replay import score_kernel, scores
from samebits.jobs.replay.drafters import select_from
from samebits.jobs.replay.figures import TargetRows

for size, top_k in [(1, 1), (700, 3)]:
    logits = awkward_logits(Seeded(size), 18, size, top_k, torch.bfloat16)
    for actual, expected in zip(kernels.select(logits, top_k, 0.7), reference.select(logits, top_k, 0.7)):
        assert_same_bits(actual, expected)

ids, counts, _ = reference.select(Seeded("flat").uniform((9, 40), torch.bfloat16), 33, 0.7)
rounds, positions = Seeded("keys").words((2, 9), torch.int64)
for seed in (1, 2**31, 2**64 - 5):
    expected = draw.reference_draw(ids, counts, seed, rounds, positions)
    assert_same_bits(draw_kernel.draw(ids, counts, seed, rounds, positions, draw.DRAFT_STREAM), expected)

p = toy_captures.chain(50, "p", 6)
target = TargetRows.of(toy_captures.sampled(p, 0, 12, top_ids=5)[1], "cpu")
rows = torch.arange(1, 10)[:, None] + torch.arange(3)
selection = select_from((p.log() + toy_captures.chain(50, "noise", 3).log())[target.tokens[rows - 1]], 7, 1.0)
assert_same_bits(score_kernel.score(selection, target, rows), scores.reference_score(selection, target, rows))
"""


def test_the_triton_kernels_in_the_interpreter():
    subprocess.run(
        [sys.executable, "-c", INTERPRETED], env=environment(TRITON_INTERPRET="1"), cwd=ROOT / "tests", check=True
    )
