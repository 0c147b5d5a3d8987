"""The comparator beside torch's own, on 1 GiB of bfloat16 on a GPU and 256 MiB on the CPU."""

import pytest
import torch

from samebits import assert_same_bits
from samebits.core.bits.seeded import Seeded
from samebits.core.timing import on_the_wall


@pytest.fixture
def pair(device):
    rows = 1 << (15 if device == "cuda" else 13)
    expected = Seeded("speed").uniform((64, 1 << 14), torch.bfloat16, device=device).repeat(rows // 64, 1)
    return expected.clone(), expected


def message_of(assertion, *arguments, **options):
    try:
        assertion(*arguments, **options)
    except AssertionError as error:
        return str(error)
    pytest.fail("the flipped bit went unnoticed")


def test_equal_tensors(device, pair, race):
    ours, peer = (
        on_the_wall(lambda: assert_same_bits(*pair), device, 3),
        on_the_wall(lambda: torch.equal(*pair), device, 3),
    )
    race(f"comparing equal tensors, {device}", ours, {"torch.equal": peer}, rounds=21 if device == "cuda" else 5)


def test_explaining_one_flipped_bit(device, pair, race, record):
    actual, expected = pair
    actual.view(torch.int16)[-2, 12345] ^= 1
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    assert f"[{len(actual) - 2}, 12345]" in message_of(assert_same_bits, actual, expected)
    if device == "cuda":
        record(extra_card_bytes=torch.cuda.max_memory_allocated() - before)
    ours = on_the_wall(lambda: message_of(assert_same_bits, actual, expected), device, 3)
    peer = on_the_wall(lambda: message_of(torch.testing.assert_close, actual, expected, rtol=0, atol=0), device)
    race(f"explaining one flipped bit, {device}", ours, {"assert_close": peer}, rounds=21 if device == "cuda" else 1)
