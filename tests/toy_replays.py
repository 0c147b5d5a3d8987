"""Replays of toy captures, in the tests' own process."""

import json

import toy_captures
from samebits import Result
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay.drafters import FunctionDrafter
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.run import Replay
from samebits.jobs.replay.scoring import Policy

SIZE = 40
P, LOGITS = toy_captures.chain(SIZE, "target", 4), toy_captures.chain(SIZE, "target", 3).log()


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
