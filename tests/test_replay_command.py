import itertools
import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import toy_captures
from commands import COMMAND, environment
from in_process import samebits
from samebits import InputError, Result, draft_distribution
from samebits.core import workers
from samebits.core.errors import DamagedData
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay import job
from samebits.jobs.replay.drafters import FunctionDrafter
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.regression import ratio_interval
from samebits.jobs.replay.run import Replay
from samebits.jobs.replay.scoring import Policy

SIZE = 40
P, LOGITS = toy_captures.chain(SIZE, "target", 4), toy_captures.chain(SIZE, "target", 3).log()
DRAFTERS = """
import ctypes, os, time, toy_captures
def close(anchors): return toy_captures.chain(40, "target", 3).log()[anchors.previous]
def far(anchors): return toy_captures.chain(40, "target", 1).log()[anchors.previous]
def wide(anchors): return toy_captures.chain(41, "target").log()[anchors.previous]
def moves(anchors): return (os.chdir("/"), close(anchors))[1]
def leaks(anchors): raise KeyError(f"secret {anchors.tokens}")
def in_sequence_2(end): return lambda anchors: (anchors.sequence == 2 and end(), close(anchors))[1]
exits, segfaults = in_sequence_2(lambda: os._exit(0)), in_sequence_2(lambda: ctypes.string_at(0))
hangs, is_killed = in_sequence_2(lambda: time.sleep(999)), in_sequence_2(lambda: os.kill(os.getpid(), 9))
runs_out = in_sequence_2(lambda: bytes(1 << 60))
def is_nice(anchors): os.nice(1), time.sleep(999)
"""


def sequences(count=6, generated=60, **options):
    return [toy_captures.sampled(P, number, generated, **options) for number in range(count)]


def close(anchors):
    return LOGITS[anchors.previous]


def replayed(folder, drafter=close, batch_size=128, stride=1, split=None, **options):
    capture, result = Capture(folder), Result("replay", "toy")
    drafter = FunctionDrafter(drafter, capture.manifest.target, {})
    population = Population.of(capture.sequences, split, stride, 3)
    replay = Replay(capture, population, split, Policy(stride, 3, 8, 1.0), drafter)
    return replay.run(result, "cpu", batch_size, **options), result


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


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


@pytest.mark.parametrize("options", [{"split": "test"}, {"limit": 1}, {"split": "short"}], ids=str)
def test_a_shard_that_is_not_scored_must_be_intact_too(tmp_path, options):
    others = [toy_captures.sampled(P, 1, 2, split="short"), toy_captures.sampled(P, 2, 9, split="other")]
    shard = toy_captures.write(tmp_path, SIZE, sequences(1) + others) / "shard-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(DamagedData, match=shard.name):
        replayed(tmp_path, **options)


def test_any_flipped_bit_in_a_shard_is_found(tmp_path):
    toy_captures.write(tmp_path, SIZE, sequences(1))
    for file in tmp_path.glob("shard-*"):
        content = file.read_bytes()
        for at in range(0, len(content), len(content) // 9):
            file.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
            with pytest.raises(DamagedData, match=file.name):
                list(Capture(tmp_path).read({0}))
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("part", "spoil", "cause"),
    [
        ("tokens", lambda tokens: tokens.flip(0), "SHA-256"),
        ("logprobs", lambda values: values.roll(1), "line up"),
        ("logprobs", lambda values: values[1:], "logprobs should be"),
        ("residuals", lambda values: values + 0.01, "add up"),
        ("top_ids", lambda ids: ids * 0, "repeat"),
        ("top_ids", lambda ids: ids + SIZE, "vocabulary"),
        ("taps", lambda taps: taps / 0, "not finite"),
        ("taps", lambda taps: None, "taps should be"),
        ("tap_positions", lambda positions: positions + 1, "positions"),
    ],
)
def test_a_sequence_that_contradicts_itself_is_refused(tmp_path, part, spoil, cause):
    ((info, data),) = sequences(1, taps=True)
    with pytest.raises(DamagedData, match=cause):
        toy_captures.write(tmp_path, SIZE, [(info, replace(data, **{part: spoil(getattr(data, part))}))], taps=True)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda manifest: manifest.update(schema="samebits.capture/2"), InputError, "schema"),
        (lambda manifest: manifest.pop("schema"), InputError, "schema"),
        (lambda manifest: manifest["shards"][0]["tensors"].update(name="../x"), InputError, "name"),
        (lambda manifest: manifest["shards"].append(manifest["shards"][0]), DamagedData, "2 times"),
        (lambda manifest: manifest["target"].update(vocab_size=3), DamagedData, "vocabulary"),
    ],
)
def test_an_edited_manifest_is_refused(tmp_path, change, error, cause):
    edit_manifest(toy_captures.write(tmp_path, SIZE, sequences(1)), change)
    with pytest.raises(error, match=cause):
        list(Capture(tmp_path).read({0}))


@pytest.fixture
def replay(tmp_path):
    toy_captures.write(tmp_path / "capture", SIZE, [*sequences(), toy_captures.sampled(P, 6, 2, split="short")])
    (tmp_path / "drafters.py").write_text(DRAFTERS)
    (tmp_path / "toy_captures.py").symlink_to(toy_captures.__file__)
    common = ["replay", "capture", "--device", "cpu", "--stride", "1"]
    return lambda name, *arguments: samebits(tmp_path, *common, "--drafter", f"drafters.py:{name}", *arguments)


def test_freezing_and_comparing(tmp_path, replay):
    first = replay("close", "--freeze", "frozen.json")
    first.assert_verdict("pass")
    for words in (
        "330 anchors in 6 sequences; 1 too short",
        "position 5",
        "family family 1",
        "context below",
        "free-running",
    ):
        assert words in first.output
    assert "source 0" not in json.dumps(first.receipt) + (tmp_path / "frozen.json").read_text()
    before = first.receipt["replay"]["scores"]["overall"]["sampled"]["mean"]

    worse = replay("far", "--against", "frozen.json")
    worse.assert_verdict("fail")
    facts = worse.receipt["replay"]
    difference = facts["against"]["difference"]["sampled"]
    assert difference["mean"] == pytest.approx(facts["scores"]["overall"]["sampled"]["mean"] - before)
    assert difference["low"] < difference["high"] < 0
    assert "changed: drafter's name: close -> far" in worse.output

    replay("far", "--against", "frozen.json", "--allow-drop", "90").assert_verdict("pass")
    replay("far", "--against", "frozen.json", "--allow-drop", "nan").assert_refused("from 0 to 100")

    other = replay("close", "--against", "frozen.json", "--depth", "4")
    other.assert_verdict("fail")
    assert "anchors: 330 -> 336" in other.output
    assert "depth: 5 -> 4" in other.output
    replay("close", "--freeze", "frozen.json").assert_refused("never overwrites")


def test_part_of_the_population_or_none_is_incomplete(replay):
    limited = replay("moves", "--limit", "70")
    limited.assert_verdict("incomplete")
    assert limited.receipt["replay"]["scores"]["overall"]["anchors"] == 70
    replay("close", "--split", "short").assert_verdict("incomplete")


def test_refusals_and_failures(tmp_path, replay):
    replay("wide").assert_refused("another vocabulary")
    replay("close", "--split", "train").assert_refused("it has short, test")
    crashed = replay("leaks")
    crashed.assert_verdict("fail")
    assert "secret" in crashed.output
    assert "secret" not in json.dumps(crashed.receipt)
    (tmp_path / "capture/shard-00006.safetensors").unlink()
    damaged = replay("close", "--split", "test")
    damaged.assert_verdict("fail")
    assert "FAIL replay: the capture is intact" in damaged.output


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("exits", "fail", "after 110 of 330 anchors: the process exited early, with status 0"),
        ("segfaults", "fail", "after 110 of 330 anchors: crashed with SIGSEGV"),
        ("is_killed", "incomplete", "SIGKILL"),
        ("runs_out", "incomplete", "out of memory"),
    ],
)
def test_a_drafter_that_ends_its_process_gets_a_verdict(tmp_path, replay, name, verdict, words):
    run = replay(name, "--freeze", "frozen.json")
    run.assert_verdict(verdict)
    assert words in json.dumps(run.receipt)
    assert not (tmp_path / "frozen.json").exists()


def test_a_drafter_that_exits_as_it_loads_fails(tmp_path, replay):
    (tmp_path / "drafters.py").write_text("import os; os._exit(0)")
    replay("close").assert_verdict("fail")


def test_a_drafter_that_hangs_fails(replay, monkeypatch):
    def follow(worker, on_tick):
        for step in workers.follow(worker, on_tick=on_tick):
            if step[1].get("done") == 110:
                worker.timeout = 0.5  # not sooner, since a busy machine may take any time to start
            yield step

    monkeypatch.setattr(job, "follow", follow)
    run = replay("hangs")
    run.assert_verdict("fail")
    assert "after 110 of 330 anchors: hung" in run.output


def test_the_guard_watches_the_drafters_process(tmp_path, replay):
    (tmp_path / "samebits.toml").write_text(f"[guard]\nnice = {os.nice(0)}")
    run = replay("is_nice")
    run.assert_verdict("incomplete")
    assert "nice level" in run.output


def test_memory_stays_flat_when_the_capture_grows_tenfold(tmp_path):
    (tmp_path / "flat.py").write_text(
        "import torch\ndef drafter(a): return torch.zeros(len(a.positions), a.depth, 600)"
    )
    info, data = toy_captures.sampled(toy_captures.chain(600, "wide"), 0, 2000, top_ids=256)  # 4 MiB

    def peak_mib(count):
        copies = ((replace(info, id=number), data) for number in range(count))
        folder = toy_captures.write(tmp_path / str(count), 600, copies, top_ids=256)
        child = subprocess.Popen(
            [*COMMAND, "replay", folder, "--drafter", "flat.py", "--device", "cpu"], cwd=tmp_path, env=environment()
        )
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        return usage.ru_maxrss >> 10

    small, large = peak_mib(8), peak_mib(80)
    print(f"peak resident memory: {small} MiB, then {large} MiB")
    assert large < small + 64
