"""Ragged batches, page tables and caches are taken apart rightly, or not at all."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from samebits.harness.checks.graph import cases_of_one_shape
from samebits.harness.checks.padding import require_inert_padding
from samebits.harness.layout_inference import find_layout
from samebits.harness.rig import Rig
from samebits.harness.user_scenario import UserScenario
from samebits.harness.values import Fault
from subject_makers import floats, judged, subject


def starts_of(rows, generator, shortest=1):
    return F.pad(torch.randint(shortest, 5, (rows,), generator=generator).cumsum(0), (1, 0)).int()


def tokens(rows, generator, shortest=1):
    starts = starts_of(rows, generator, shortest)
    return torch.randn(int(starts[-1]), 8, generator=generator), starts


def by_request(function):
    return lambda x, starts, *_: torch.cat([function(part) for part in x.split(starts.diff().tolist())])


running_maximum = by_request(lambda part: part.cummax(0).values)


def pages_by_offsets(rows, generator):
    """As FlashInfer has them: the cache has just as many pages as the requests list."""
    starts = starts_of(rows, generator)
    count = int(starts[-1])
    return starts, torch.randperm(count, generator=generator), torch.randn(count, 2, 8, generator=generator)


def best_of_pages(starts, pages, cache):
    return torch.stack([cache[own].amax(dim=(0, 1)) for own in pages.split(starts.diff().tolist())])


def slot_for_each_row(rows, generator):
    return (
        *floats(rows, generator),
        torch.randn(rows, 24, generator=generator),
        torch.randperm(rows, generator=generator),
    )


def three_requests(rows, generator):
    cuts = torch.randint(rows + 1, (2,), generator=generator).sort().values
    return *floats(rows, generator), torch.tensor([0, *cuts, rows]), torch.randn(3, 24, generator=generator)


def add_to_slots(x, cache, slots):
    cache[slots] += x


SOUND = {
    "ragged": (running_maximum, tokens, {}),
    "empty requests": (running_maximum, lambda rows, g: tokens(rows, g, 0), {}),
    "a token each": (lambda x, starts: x * 2, lambda rows, g: (*floats(rows, g), torch.arange(rows + 1)), {}),
    "counts as ints": (
        lambda x, starts, n, t: x.view(t, 8) * len(starts.view(n + 1).shape),
        lambda rows, g: (*(both := tokens(rows, g)), rows, len(both[0])),
        {},
    ),
    "pages by offsets": (best_of_pages, pages_by_offsets, {}),
    "a slot for each row": (lambda x, cache, slots: x + cache[slots], slot_for_each_row, {}),
    "said to be shared": (lambda x, cache, slots: x + cache[slots], slot_for_each_row, {"shared": (1,)}),
    "a written cache": (add_to_slots, slot_for_each_row, {"mutates": (1,)}),
    "rows are tokens": (lambda x, starts, bias: x + bias.repeat_interleave(starts.diff(), dim=0), three_requests, {}),
}


@pytest.mark.parametrize("name", SOUND)
def test_an_invariant_kernel_passes_and_one_that_is_a_bit_off_fails(name):
    function, inputs, options = SOUND[name]

    def off_in_a_batch(*given):
        in_a_batch = min(len(one) for one in given if isinstance(one, torch.Tensor)) > 2

        def nudged(number, one):
            is_read = torch.is_tensor(one) and one.is_floating_point() and number != 1
            return one * (1 + 2**-20) if in_a_batch and is_read else one

        return function(*(nudged(*item) for item in enumerate(given)))

    for kernel, status in ((function, "pass"), (off_in_a_batch, "fail")):
        result = judged(kernel, inputs, claims={"batch-invariant"}, case="batch-invariant", **options)
        assert result.checks["batch-invariant"].status == status, result


def with_the_longest(rows, generator):
    x, starts = tokens(rows, generator)
    return x, starts, int(starts.diff().max()), torch.tensor([len(x)])


def clears_a_slot_in_a_batch(x, cache, slots):
    cache[slots] += x
    cache[-1] *= len(x) < 5


def with_a_spare_slot(rows, generator):
    x, cache, slots = slot_for_each_row(rows, generator)
    return x, F.pad(cache, (0, 0, 0, 1), value=1), slots


def with_each_tokens_request(rows, generator):
    x, starts = tokens(rows, generator)
    return x, starts, torch.arange(rows).repeat_interleave(starts.diff())


@pytest.mark.parametrize(
    ("function", "inputs", "options", "status"),
    [
        (lambda x, starts, longest, count: x.view(int(count), 8) * 2, with_the_longest, {}, "pass"),
        (lambda x, starts, longest, count: x * (2 if longest > 1 else 2.001), with_the_longest, {}, "fail"),
        (clears_a_slot_in_a_batch, with_a_spare_slot, {"mutates": (1,)}, "fail"),
        (lambda x, starts, request: x - x[starts[request]], with_each_tokens_request, {"shared": ()}, "not-run"),
    ],
    ids=["counts", "a path for decoding", "a stray write", "an index that follows from the offsets"],
)
def test_what_follows_from_the_batch(function, inputs, options, status):
    result = judged(function, inputs, claims={"batch-invariant"}, case="batch-invariant", **options)
    assert result.checks["batch-invariant"].status == status, result


def test_a_reference_tells_the_layout_even_of_a_kernel_that_ignores_its_table():
    result = judged(
        lambda x, cache, slots: x + cache[: len(x)], slot_for_each_row,
        reference=lambda x, cache, slots: x + cache[slots], claims={"batch-invariant"}, case="batch-invariant",
    )  # fmt: skip
    assert result.verdict == "fail"


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x, mask: mask @ x, lambda rows, g: (*floats(rows, g), torch.eye(rows))),
        (lambda x: x[2:] - x[:-2], lambda rows, g: floats(rows + 2, g)),
        (lambda x, lengths: x * 2, lambda rows, g: (*floats(rows, g), [1] * rows)),
    ],
    ids=["square", "halo", "list"],
)
def test_rows_that_cannot_be_taken_apart_accuse_nobody(function, inputs):
    result = judged(function, inputs, claims={"batch-invariant"}, case="batch-invariant")
    assert result.checks["batch-invariant"].status == "not-run", result


def pad_eagerly(function, inputs, **options):
    """The padding's part of the graph claim, with eager calls in place of a graph's."""
    described = subject(function, inputs, **options)
    rig = Rig(described, UserScenario(described, 0), torch.device("cpu"), True)
    layout = find_layout(rig)
    require_inert_padding(rig, layout, [case.inputs for case in cases_of_one_shape(rig, 8, lambda: layout)], rig.run, 3)
    return +rig.findings.counts


def masked_by_multiplying(x, starts):
    request = torch.searchsorted(starts[1:].contiguous(), torch.arange(len(x)), right=True)
    return (request[:, None] == request).float() @ x


def test_padding_of_a_ragged_batch():
    assert pad_eagerly(running_maximum, tokens) == Counter()
    assert pad_eagerly(best_of_pages, pages_by_offsets) == Counter()
    for options in ({}, {"padding_index": -1}):
        with pytest.raises(Fault, match="padding after 3 live row"):
            pad_eagerly(masked_by_multiplying, tokens, **options)


def test_padding_must_not_write_a_cache():
    with pytest.raises(Fault, match="argument 1"):
        pad_eagerly(add_to_slots, slot_for_each_row, mutates=(1,), padding_index=-1)
