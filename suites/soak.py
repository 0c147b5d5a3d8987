"""The soak of `samebits card --soak`, which alone collects this file."""

import math

import pytest
import torch

from samebits.jobs.card.soak import Soak

SECONDS_A_STRETCH = 120


def pytest_generate_tests(metafunc):
    minutes, device = metafunc.config.getoption("samebits_soak")
    scope = pytest.mark.cpu if device == "cpu" else pytest.mark.gpu
    metafunc.parametrize("target", [pytest.param(device, marks=scope)], scope="module")
    if "seconds" in metafunc.fixturenames:
        count = math.ceil(60 * float(minutes) / SECONDS_A_STRETCH)
        metafunc.parametrize(
            "seconds", [60 * float(minutes) / count] * count, ids=[f"{n + 1:04}" for n in range(count)]
        )


@pytest.fixture(scope="module")
def soak(target):
    return Soak(target)


def test_planted_bits_are_counted(soak, record):
    def flip():
        for part in soak.tiles[-1].values():
            part.held[0].view(torch.uint8).view(-1)[1001] ^= 0x40

    flip()
    wrong, _ = soak.run(0)
    flip()
    assert wrong[-1].min() > 0
    assert wrong[-1, soak.kinds.index("the lookup")] == 1
    record(fault="soak.flipped_bits", caught_by="soak", case=f"tile {len(soak.tiles) - 1}")


def test_no_wrong_byte(soak, seconds, record):
    wrong, totals = soak.run(seconds)
    record(soak=totals, work=soak.kinds)
    if totals["wrong_bytes"]:
        places = [
            f"{int(wrong[tile, work]):,} from {soak.kinds[work]} in tile {tile}"
            for tile, work in wrong.nonzero()[:8].tolist()
        ]
        tiles = f"{int(wrong.any(dim=1).sum()):,} of {len(wrong):,} tiles"
        pytest.fail(
            "\n".join([f"{totals['wrong_bytes']:,} wrong bytes in {totals['passes']:,} passes, in {tiles}", *places]),
            False,
        )
