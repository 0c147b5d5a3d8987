"""The figures, held against exact enumeration and against the whole vocabulary."""

import itertools
import json
import math
import runpy
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toy_captures
from commands import ROOT, environment
from samebits.jobs.replay.chaining import free_running
from samebits.jobs.replay.drafters import select_from
from samebits.jobs.replay.figures import METRICS, ONE, TargetRows
from samebits.jobs.replay.intervals import estimates
from samebits.jobs.replay.population import Population, clusters_of
from samebits.jobs.replay.scores import score

SIZE, DEPTH = 3, 2
P = toy_captures.chain(SIZE, "target")
SELECTION = select_from(toy_captures.chain(SIZE, "drafter", 1).log(), top_k=2, temperature=1.0)
Q = {
    "sampled": torch.zeros(SIZE, SIZE).double().scatter(1, SELECTION.ids, SELECTION.counts.double() / 2**24),
    "greedy": torch.eye(SIZE).double()[SELECTION.argmax],
}


def survival_of(tokens, arm):
    """[anchors, DEPTH] at stride 1, for a prompt of one token."""
    tokens = torch.tensor(tokens)
    rows = torch.arange(1, len(tokens) - DEPTH)[:, None] + torch.arange(DEPTH)
    selection = type(SELECTION)(*(part[tokens[rows]] for part in vars(SELECTION).values()))
    figures = score(selection, TargetRows.of(toy_captures.recorded(P, tokens, 1, 2), "cpu"), rows)
    return figures[:, :, METRICS.index(f"{arm}.survival")].numpy() / ONE


def every_sequence(generated):
    for rest in itertools.product(range(SIZE), repeat=generated):
        yield (0, *rest), math.prod(float(P[a, b]) for a, b in itertools.pairwise((0, *rest)))


def outcomes_of_a_round(last, q, accepted=0):
    """Textbook speculative decoding, branch by branch: (chance, accepted drafts, last emitted token)."""
    for token in range(SIZE):
        if accepted == DEPTH:
            yield float(P[last, token]), accepted, token
            continue
        yield float((P[last, token] - q[last, token]).clamp(min=0)), accepted, token
        for chance, *rest in outcomes_of_a_round(token, q, accepted + 1):
            yield float(min(P[last, token], q[last, token])) * chance, *rest


@pytest.mark.parametrize("arm", Q)
def test_acceptance_per_anchor_equals_exact_enumeration(arm):
    exact = sum(
        float(P[0, t]) * chance * count for t in range(SIZE) for chance, count, _ in outcomes_of_a_round(t, Q[arm])
    )
    predicted = sum(chance * survival_of(tokens, arm).sum() for tokens, chance in every_sequence(DEPTH + 1))
    assert predicted == pytest.approx(exact, abs=1e-6)

    verify, generator = (
        runpy.run_path(ROOT / "fixtures/subjects/speculation.py")["verify"],
        torch.Generator().manual_seed(0),
    )
    path = [torch.multinomial(P[0], 100_000, True, generator=generator)]
    for _ in range(DEPTH):
        path.append(torch.multinomial(Q[arm][path[-1]], 1, generator=generator)[:, 0])
    path = torch.stack(path, dim=1)
    really = ((verify(path[:, 1:], Q[arm][path[:, :-1]], P[path], generator) >= 0).sum(dim=1) - 1).double()
    assert abs(really.mean() - exact) < 4 * really.std() / len(really) ** 0.5


@pytest.mark.parametrize("arm", Q)
def test_the_free_running_figure_equals_exact_enumeration(arm):
    anchors = 4

    @cache
    def engine(last, anchor):
        """The expected accepted drafts and rounds from here on."""
        if anchor >= anchors:
            return np.zeros(2)
        outcomes = outcomes_of_a_round(last, Q[arm])
        return sum(
            chance * (engine(token, anchor + count + 1) + np.array([count, 1])) for chance, count, token in outcomes
        )

    exact = sum(float(P[0, token]) * engine(token, 0) for token in range(SIZE))
    chained = sum(chance * np.array(free_running(survival_of(t, arm))) for t, chance in every_sequence(anchors + DEPTH))
    assert chained == pytest.approx(exact, abs=1e-6)


def test_accepts_after_a_rejection_and_the_bonus_token_do_not_count():
    assert free_running(np.array([[1, 0, 1, 1]]).cumprod(axis=1)) == (1, 1)
    assert free_running(np.ones((10, 4))) == (8, 2)


@given(st.integers(2, 300), st.integers(1, 40), st.integers(1, 40), st.floats(0.1, 12), st.booleans())
def test_the_bounds_contain_the_whole_vocabularys_value(size, top_ids, top_k, sharpness, alike):
    p = toy_captures.chain(size, "p", sharpness)
    selection = select_from(toy_captures.chain(size, "p" if alike else "q", sharpness).log()[:, None], top_k, 1.0)
    data = toy_captures.recorded(p, [*range(size), 0], 1, min(size, top_ids))
    figures = dict(
        zip(
            METRICS,
            score(selection, TargetRows.of(data, "cpu"), torch.arange(size)[:, None])[:, 0].T.double() / ONE,
            strict=True,
        )
    )
    q = torch.zeros_like(p).scatter(1, selection.ids[:, 0], selection.counts[:, 0].double() / 2**24)
    of_argmax = p.gather(1, selection.argmax)[:, 0]
    for name, value in {
        "sampled.overlap": p.minimum(q).sum(1),
        "greedy.overlap": of_argmax,
        "argmax_probability": of_argmax,
    }.items():
        low, high = figures[f"{name}_low"], figures[f"{name}_high"]
        assert ((low <= value) & (value <= high + 2**-50)).all()
        assert (high - low <= data.residuals + 2**-18).all()


def test_anchors_follow_their_definition():
    infos = [
        toy_captures.sampled(P, n, generated, gen_start=7, top_ids=2)[0] for n, generated in enumerate([5, 6, 133, 134])
    ]
    population = Population.of(infos, None, 128, 5)
    assert [(list(request.anchors), request.first_round) for request in population.requests] == [
        ([6], 0),
        ([6], 1),
        ([6, 134], 2),
    ]
    assert population.too_short == 1


def test_sequences_linked_through_others_are_one_cluster():
    sources = [("a",), ("b",), ("c",), ("b", "d"), ("d", "a")]
    clusters = clusters_of([toy_captures.sampled(P, n, 1, top_ids=2, sources=own)[0] for n, own in enumerate(sources)])
    assert clusters[0] == clusters[1] == clusters[3] == clusters[4] != clusters[2]


def test_intervals_resample_whole_clusters():
    levels = np.random.default_rng(0).normal(size=200)
    sums, weights = np.repeat(levels, 10)[:, None], np.ones(2000)
    (estimate,) = estimates(sums, weights, np.arange(2000) // 10)
    assert estimate["high"] - estimate["low"] == pytest.approx(2 * 1.96 * levels.std() / 200**0.5, rel=0.1)
    assert estimates(sums, weights, np.zeros(2000))[0]["low"] is None


def test_the_prediction_agrees_with_real_rejection_sampling_on_the_real_pair():
    command = [sys.executable, ROOT / "benchmarks/real_acceptance.py", "--every", "4"]
    keeping_freed_memory = environment(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 30))
    found = json.loads(subprocess.check_output(command, env=keeping_freed_memory))
    assert abs(found["difference"]) < 4 * found["standard_error"] < 0.6
