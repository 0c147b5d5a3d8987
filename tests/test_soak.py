"""The soak counts what goes wrong, and says where."""

import pytest

from commands import samebits
from samebits.jobs.card.soak import Soak


@pytest.fixture
def soak():
    return Soak("cpu", most_bytes=48 << 20)


def test_a_byte_that_stays_wrong_is_counted_in_every_pass(soak):
    soak.tiles[2]["the lookup"].held[0][1000, 3:5] ^= 16
    wrong, totals = soak.run(0.3)
    assert wrong.nonzero().tolist() == [[2, soak.kinds.index("the lookup")]]
    assert totals["wrong_bytes"] == 2 * totals["passes"]


def test_a_tile_that_holds_another_tiles_bytes_shows_in_every_kind_of_work(soak):
    assert soak.kinds == ["the dense GEMM", "the INT4 GEMM", "the FP8 GEMM", "attention", "the lookup"]
    for kind in soak.kinds:
        soak.tiles[1][kind].held[0].copy_(soak.tiles[0][kind].held[0])
    assert soak.run(0)[0].nonzero().tolist() == [[1, kind] for kind in range(5)]


def test_the_command(tmp_path):
    run = samebits(tmp_path, "card", "--device", "cpu", "-m", "soak", "--soak", 0.02)
    run.assert_verdict("pass")
    assert run.receipt["scope"] == "a soak of 0.02 min"
    assert "soak: 0 wrong bytes" in run.output
    assert run.receipt["checks"][1]["facts"]["soak"]["bytes_checked"] > 1 << 26
    samebits(tmp_path, "card", "-m", "soak").assert_refused("--soak MINUTES")
