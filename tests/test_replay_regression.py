"""Acceptance is held to a frozen run."""

import numpy as np
import pytest
import torch
from scipy import stats

import toy_captures
from samebits.jobs.replay.regression import ratio_interval
from toy_replays import SIZE, close, replayed, sequences


def wrong_in(share):
    """Drafts the least likely token at this share of the anchors."""
    return lambda a: close(a) * torch.where((a.rounds * 0.618 % 1 < share)[:, None, None], -30, 1)


def wrong_in_sequence_0(anchors):
    return close(anchors) * (1 if anchors.sequence else -30)


@pytest.mark.parametrize(
    ("count", "before", "now", "allowed_drop", "verdict", "words"),
    [
        (24, close, close, 0, "pass", ""),
        (1, close, close, 5, "pass", ""),
        (24, close, wrong_in(0.005), 5, "pass", ""),
        (24, wrong_in(0.5), close, 5, "pass", ""),
        (24, wrong_in(1), wrong_in(0.9), 5, "pass", ""),
        (24, close, wrong_in(0.2), 5, "fail", "--allow-drop is 5%"),
        (24, close, wrong_in(0.2), 50, "pass", ""),
        (24, close, wrong_in(0.05), 5, "incomplete", "neither shown nor ruled out"),
        (2, close, wrong_in(1), 5, "fail", "by -100.0%"),
        (2, close, wrong_in_sequence_0, 5, "incomplete", "neither shown nor ruled out"),
        (1, close, wrong_in(1), 5, "incomplete", "one cluster"),
        (1, wrong_in(0.5), close, 5, "incomplete", "one cluster"),
        (1, close, wrong_in(1), 100, "pass", ""),
    ],
)
def test_acceptance_is_held_to_the_frozen_run(tmp_path, count, before, now, allowed_drop, verdict, words):
    frozen, _ = replayed(toy_captures.write(tmp_path, SIZE, sequences(count), 1 << 20), before)
    _, result = replayed(tmp_path, now, against=frozen, allowed_drop=allowed_drop)
    assert (result.verdict, words in str(result)) == (verdict, True), result


def test_a_drop_in_the_greedy_arm_alone_fails(tmp_path):
    def argmax_on_the_runner_up(anchors):
        logits = close(anchors)
        best = logits.topk(8)
        return logits.scatter(2, best.indices[..., -1:], best.values[..., :1] + 0.1)

    frozen, _ = replayed(toy_captures.write(tmp_path, SIZE, sequences(24), 1 << 20))
    _, result = replayed(tmp_path, argmax_on_the_runner_up, against=frozen, allowed_drop=40)
    assert [failure.name for failure in result.failures] == ["greedy acceptance has not fallen"]


def test_the_interval_of_a_ratio_is_students_over_clusters():
    sums = np.array([0.7, 1.1, 0.8, 0.95])
    _, *interval = ratio_interval(np.repeat(sums, 3), np.ones(12), np.arange(12) // 3)
    assert interval == pytest.approx(stats.ttest_1samp(sums, 1).confidence_interval())
