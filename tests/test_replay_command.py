import json
import os
import subprocess
from dataclasses import replace

import pytest
import torch

import toy_captures
from commands import COMMAND, environment, samebits
from samebits import InputError, Result, draft_distribution
from samebits.core.errors import DamagedData
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay.drafters import FunctionDrafter
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.run import Replay
from samebits.jobs.replay.scoring import Policy

SIZE = 40
P, LOGITS = toy_captures.chain(SIZE, "target", 4), toy_captures.chain(SIZE, "target", 3).log()
DRAFTERS = """
import toy_captures
def close(anchors): return toy_captures.chain(40, "target", 3).log()[anchors.previous]
def far(anchors): return toy_captures.chain(40, "target", 1).log()[anchors.previous]
def wide(anchors): return toy_captures.chain(41, "target").log()[anchors.previous]
def leaks(anchors): raise KeyError(f"secret {anchors.tokens}")
"""


def sequences(count=6, generated=60, **options):
    return [toy_captures.sampled(P, number, generated, **options) for number in range(count)]


def replayed(folder, drafter=lambda anchors: LOGITS[anchors.previous], batch_size=128):
    capture, result = Capture(folder), Result("replay", "toy")
    drafter = FunctionDrafter(drafter, capture.manifest.target, {})
    replay = Replay(capture, Population.of(capture.sequences, None, 1, 3), None, Policy(1, 3, 8, 1.0), drafter)
    return replay.run(result, "cpu", batch_size), result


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
        rounds.extend(anchors.rounds.tolist())
        assert torch.equal(anchors.tap_positions[:, -1], anchors.positions)
        assert torch.equal(
            anchors.taps[..., 0, 0].long(), anchors.tokens[anchors.tap_positions] * (anchors.tap_positions >= 0)
        )
        assert len(anchors.tokens) == anchors.positions[-1] + 4
        return LOGITS[anchors.previous]

    assert replayed(tmp_path, drafter, batch_size=50)[1]
    assert rounds == list(range(2 * 197))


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
    worse.assert_verdict("pass")
    facts = worse.receipt["replay"]
    difference = facts["against"]["difference"]["sampled"]
    assert difference["mean"] == pytest.approx(facts["scores"]["overall"]["sampled"]["mean"] - before)
    assert difference["low"] < difference["high"] < 0
    assert "changed: drafter's name: close -> far" in worse.output

    other = replay("close", "--against", "frozen.json", "--depth", "4")
    other.assert_verdict("fail")
    assert "anchors: 330 -> 336" in other.output
    assert "depth: 5 -> 4" in other.output
    replay("close", "--freeze", "frozen.json").assert_refused("never overwrites")


def test_part_of_the_population_or_none_is_incomplete(replay):
    limited = replay("close", "--limit", "70")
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
    (tmp_path / "capture/shard-00002.json").unlink()
    replay("close").assert_verdict("fail")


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
