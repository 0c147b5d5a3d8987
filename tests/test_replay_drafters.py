"""What a drafter is given, what it may emit, and how one that reads ahead is found."""

import itertools

import pytest
import torch

import toy_captures
from samebits import draft_distribution
from toy_replays import LOGITS, SIZE, P, close, edit_manifest, replayed, sequences


def test_batch_size_and_shard_order_change_nothing(tmp_path):
    first, _ = replayed(toy_captures.write(tmp_path, SIZE, sequences()))
    edit_manifest(tmp_path, lambda manifest: manifest["shards"].reverse())
    assert replayed(tmp_path, batch_size=7)[0] == first


def test_a_drafter_may_emit_its_own_selection(tmp_path):
    from_logits, _ = replayed(toy_captures.write(tmp_path, SIZE, sequences()))
    assert replayed(tmp_path, lambda anchors: draft_distribution(LOGITS[anchors.previous], 8, 1.0))[0] == from_logits


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda ids, counts: (ids.flip(2), counts), "do not ascend"),
        (lambda ids, counts: (ids + SIZE, counts), "outside the vocabulary"),
        (lambda ids, counts: (ids, counts + 1), "add up"),
        (lambda ids, counts: (ids, -counts), "negative"),
        (lambda ids, counts: (ids, counts / 2**24), "int64"),
        (lambda ids, counts: (ids[:, :1], counts[:, :1]), "must return"),
        (lambda ids, counts: torch.full((*ids.shape[:2], SIZE), torch.nan), "NaN"),
    ],
)
def test_what_a_drafter_emits_is_checked(tmp_path, spoil, cause):
    toy_captures.write(tmp_path, SIZE, sequences(1))
    frozen, result = replayed(tmp_path, lambda anchors: spoil(*draft_distribution(LOGITS[anchors.previous], 8, 1.0)))
    assert frozen is None
    assert cause in result.failures[0].message


def test_a_drafter_gets_rounds_and_tap_windows(tmp_path):
    toy_captures.write(tmp_path, SIZE, sequences(2, 200, taps=True), taps=True)  # a position's tap is its token
    rounds = []

    def drafter(anchors):
        if len(rounds) == 2 * 197:  # it is being probed with changed tokens
            return close(anchors)
        rounds.extend(anchors.rounds.tolist())
        assert torch.equal(anchors.tap_positions[:, -1], anchors.positions)
        assert torch.equal(
            anchors.taps[..., 0, 0].long(), anchors.tokens[anchors.tap_positions] * (anchors.tap_positions >= 0)
        )
        assert len(anchors.tokens) == anchors.positions[-1] + 4
        return LOGITS[anchors.previous]

    assert replayed(tmp_path, drafter, batch_size=50)[1]
    assert rounds == list(range(2 * 197))


def next_tokens(anchors):
    """The very tokens that the drafts predict, where the anchors show them."""
    places = anchors.positions[:, None] + 2 + torch.arange(anchors.depth)
    return anchors.tokens[places.clamp(max=len(anchors.tokens) - 1)]


def favouring(tokens, strength=30):
    return strength * torch.eye(SIZE)[tokens]


def noise(anchors, seed):
    return torch.randn(*anchors.previous.shape, SIZE, generator=torch.Generator().manual_seed(seed))


def caching(drafter):
    """Keeps the tokens that it has seen of each sequence, as a key-value cache does, and trusts them."""
    seen = {}

    def cached(anchors):
        known = seen.get(anchors.sequence, anchors.tokens) if anchors.sequence in list(seen)[-1:] else anchors.tokens
        seen.clear()
        seen[anchors.sequence] = torch.cat([known, anchors.tokens[len(known) :]])
        vars(anchors)["tokens"] = seen[anchors.sequence]
        return drafter(anchors)

    return cached


CALLS = itertools.count()
PEEKERS = {
    "next token": lambda a: favouring(next_tokens(a)),
    "previous, shifted": lambda a: favouring(a.previous.roll(-1, dims=1)),
    "at one position": lambda a: close(a) + favouring(next_tokens(a)) * torch.tensor([0, 1, 0])[:, None],
    "slightly": lambda a: close(a) + favouring(next_tokens(a), 0.2),
    "under noise": lambda a: noise(a, next(CALLS)) + favouring(next_tokens(a), 4),
    "to no gain": lambda a: LOGITS[next_tokens(a)],
    "a later anchor's taps": lambda a: LOGITS[a.taps[-1, -1, 0, 0].long().expand_as(a.previous)],
}
SOUND = {
    "bigrams": close,
    "the target": lambda a: P.log()[a.previous],
    "all of its prefix": lambda a: LOGITS[a.tokens.cumsum(0)[a.positions[:, None] + 1 + torch.arange(3)] % SIZE],
    "its own taps": lambda a: close(a) + LOGITS[a.taps[:, -1, 0].long()],
    "with a cache": caching(close),
    "random": lambda a: close(a) + 3 * noise(a, next(CALLS)),
    "rounding by the batch": lambda a: close(a) + 0.05 * noise(a, int(a.tokens.sum())),
}


@pytest.fixture(scope="module")
def tapped(tmp_path_factory):
    return toy_captures.write(tmp_path_factory.mktemp("tapped"), SIZE, sequences(taps=True), 1 << 20, taps=True)


@pytest.mark.parametrize("stride", [1, 16])
@pytest.mark.parametrize("name", PEEKERS | SOUND)
def test_a_drafter_that_reads_later_tokens_fails_and_no_other(tapped, name, stride):
    _, result = replayed(tapped, (PEEKERS | SOUND)[name], stride=stride)
    status = result.checks["the drafter reads no later token"].status
    if stride == 16 and name == "at one position":  # 24 anchors are too few to be sure
        assert status != "pass"
    else:
        assert status == ("fail" if name in PEEKERS else "pass"), result


@pytest.mark.parametrize("stride", [1, 16])
def test_a_drafter_that_knows_the_answers_in_another_way_earns_no_pass(tapped, stride):
    answers = {info.id: data.tokens.long() for info, data in sequences()}
    for drafter in (
        caching(lambda a: favouring(next_tokens(a))),
        lambda a: favouring(answers[a.sequence][a.positions[:, None] + 2 + torch.arange(3)]),
    ):
        _, result = replayed(tapped, drafter, stride=stride)
        assert (result.verdict, "it knows the capture's tokens" in str(result)) == ("incomplete", True)


def test_a_drafter_that_cannot_be_asked_twice_is_incomplete(tapped):
    unused = set(range(6 * 57))
    _, result = replayed(tapped, lambda anchors: (unused.remove(int(anchors.rounds[0])), close(anchors))[1], 1)
    assert (result.verdict, "asked again" in str(result)) == ("incomplete", True)
