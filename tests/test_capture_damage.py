"""A capture that is damaged, edited or at odds with itself is refused."""

from dataclasses import replace

import pytest

import toy_captures
from samebits import InputError
from samebits.core.errors import DamagedData
from samebits.jobs.capture.store import Capture
from toy_replays import SIZE, P, edit_manifest, replayed, sequences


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
