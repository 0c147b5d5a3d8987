"""The claim `chunk-invariant`, on a running sum that keeps its state between calls."""

import torch
import torch.nn.functional as F

import samebits
from samebits import Argument, Case, Contract, Recipe, Subject, answers
from samebits.core.verdict import Status
from samebits.harness.scenario import Chunks


def draw(problem, rows, bits):
    starts = F.pad(bits.integers(30, 90, (rows,)).cumsum(0), (1, 0))
    x, sums = bits.uniform((int(starts[-1]), 4), torch.float32) / 3, torch.zeros(rows, 4)
    return Case((x, sums, bits.permutation(rows), starts), answers.Unchecked())


def cut(inputs, requests, tokens, first, stop):
    x, sums, slots, _ = inputs
    return x[tokens], sums, slots[requests], F.pad((stop - first).cumsum(0), (1, 0))


running_sum = Contract(
    "running_sum",
    ["x", Argument("sums", written=True, shared=True), "slots", "starts"],
    [Recipe("random", draw)],
    chunks=Chunks(lambda x, sums, slots, starts: starts, cut),
)


def token_by_token(x, sums, slots, starts):
    spans = zip(slots, starts[:-1], starts[1:], strict=True)
    return torch.stack([sums[slot].add_(token).clone() for slot, low, high in spans for token in x[low:high]])


def state_added_last(x, sums, slots, starts):
    outputs = []
    for slot, low, high in zip(slots, starts[:-1], starts[1:], strict=True):
        outputs.append(x[low:high].cumsum(0) + sums[slot])
        sums[slot] = outputs[-1][-1]
    return torch.cat(outputs)


def calls_counted_in_the_state(x, sums, slots, starts):
    sums[slots] += 1
    return x * 2


def outcome_of(subject):
    return samebits.check(subject, "cpu", case="chunk-invariant").checks["chunk-invariant"]


def test_a_sum_in_one_order_passes():
    assert outcome_of(running_sum(token_by_token, claims={"chunk-invariant"})).status is Status.PASS


def test_a_sum_whose_order_follows_the_chunks_fails():
    outcome = outcome_of(running_sum(state_added_last, claims={"chunk-invariant"}))
    assert outcome.status is Status.FAIL
    assert "one at a time, as in decode" in outcome.message


def test_the_final_state_is_compared():
    outcome = outcome_of(running_sum(calls_counted_in_the_state, claims={"chunk-invariant"}))
    assert outcome.status is Status.FAIL
    assert "sums: " in outcome.message


def test_a_subject_that_cannot_be_cut_does_not_pass():
    subject = Subject(
        lambda device: torch.neg,
        lambda rows, generator: (torch.randn(rows, 4, generator=generator),),
        torch.neg,
        claims={"chunk-invariant"},
    )
    assert outcome_of(subject).status is Status.NOT_RUN
