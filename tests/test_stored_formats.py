"""Files that the release 0.1.0 wrote must open whole for ever. Never write them again with later code."""

import hashlib
import itertools
import math

import pytest
import safetensors.torch
import torch

import oracles
from commands import ROOT
from samebits import Result, assert_same_bits, load_bundle, write_bundle
from samebits.inference.bundles.component import parse_component
from samebits.jobs.bench.baselines import read_baseline
from samebits.jobs.capture.store import Capture
from samebits.jobs.compare.receipts import parse_receipt
from samebits.jobs.diff import diff
from samebits.jobs.replay.drafters import FunctionDrafter
from samebits.jobs.replay.freezing import read_frozen
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.run import Replay
from samebits.jobs.replay.scoring import Policy
from samebits.jobs.suites import frozen as frozen_digests
from samebits.models.parity.trace import trace_from_bytes

STORED = ROOT / "tests/stored"
MODEL, BUNDLE = STORED / "packed-1/model", STORED / "packed-1/bundle"
TOKENS = [[0, 1, 2, 3, 0, 1], [3, 1, 2, 0, 1, 2, 3]]  # of the capture; each prompt has two
CHANCE_OF_A_STEP = [1 / 8, 1 / 2, 1 / 4, 1 / 8]  # from token t to t + 0, 1, 2 or 3, modulo 4


def assert_packed_as_calibrated(bundle):
    dense = (torch.arange(36.0).view(3, 12) / 4 - 4).bfloat16()
    for loop, factor in enumerate([2.0, 4.0]):
        weight, scaling = load_bundle(bundle, MODEL).weights["mlp.down"].in_loop(loop)
        assert scaling.tolist() == [factor] * 12
        assert_same_bits(weight.dequantize(), oracles.pack(dense / factor, 8)[2])


def test_bundle():
    assert_packed_as_calibrated(BUNDLE)


def test_component(tmp_path):
    path = BUNDLE / "component.safetensors"
    component = parse_component(path, memoryview(bytearray(path.read_bytes())))
    assert (component.model, component.full_run, component.loops) == ("model", True, 2)
    scalings = {loop: scaling.tolist() for (_, loop), scaling in component.scalings.items()}
    assert scalings == {None: [1] * 12, 0: [2] * 12, 1: [4] * 12}
    write_bundle(MODEL, tmp_path / "again", component=path, group_size=8)
    assert_packed_as_calibrated(tmp_path / "again")


def test_capture():
    capture = Capture(STORED / "capture-1")
    assert (capture.manifest.target.vocab_size, capture.manifest.temperature) == (4, 1)
    for number, (tokens, (info, data)) in enumerate(zip(TOKENS, capture.read({0, 1}), strict=True)):
        assert (info.split, info.family, info.sources) == ("test", "ab"[number], (f"source {number}",))
        assert (info.gen_start, data.tokens.tolist(), data.taps.flatten().tolist()) == (2, tokens, tokens[:-1])
        steps = list(itertools.pairwise(tokens[1:]))
        assert data.logprobs.exp().tolist() == pytest.approx([CHANCE_OF_A_STEP[(b - a) % 4] for a, b in steps])
        assert data.top_ids.tolist() == [[(a + 1) % 4, (a + 2) % 4] for a, _ in steps]
        assert data.residuals.tolist() == [1 / 4] * len(steps)


def test_frozen_replay():
    """Its drafter gave a logit of 1 to the token after the previous one, and 0 to the other three."""
    frozen, capture = read_frozen(STORED / "replay-1.json"), Capture(STORED / "capture-1")
    accepted = math.e / (math.e + 3) / CHANCE_OF_A_STEP[1]
    assert frozen.requests[0].sampled == pytest.approx(accepted + accepted**2)
    assert [request.greedy for request in frozen.requests] == pytest.approx([2, 4 / 3])

    drafter = FunctionDrafter(lambda anchors: torch.eye(4)[(anchors.previous + 1) % 4], capture.manifest.target, {})
    population, result = Population.of(capture.sequences, None, 1, 2), Result("replay", "")
    now = Replay(capture, population, None, Policy(1, 2, 4, 1.0), drafter).run(result, "cpu", 8, against=frozen)
    assert result
    assert (now.identities.capture, now.q_digest) == (frozen.identities.capture, frozen.q_digest)
    assert now.scores == frozen.scores


def test_frozen_digests():
    assert frozen_digests.read_frozen(STORED / "frozen-1.json") == {"empty": hashlib.sha256().hexdigest()}


def test_baseline():
    baseline = read_baseline(STORED / "baseline-1.json", "AMD EPYC")
    assert baseline.libraries["torch"] == "2.13.0+cpu"
    assert list(baseline.entries) == ["double-rows=1", "double-rows=16", "double-rows=512"]
    entry = baseline.entries["double-rows=16"]
    figures = entry.ratio, entry.spread, entry.seconds, entry.yardstick_seconds
    assert figures == pytest.approx((0.043106, 0.042038, 7.2235e-6, 1.67213e-4), rel=1e-5)


@pytest.mark.parametrize(("command", "verdict", "passed"), [("card", "incomplete", 24), ("check", "pass", 8)])
def test_receipt(command, verdict, passed):
    path = STORED / f"{command}-receipt-1.json"
    receipt = parse_receipt(path.read_bytes(), path)
    assert (receipt.command, receipt.verdict, receipt.ended) == (command, verdict, True)
    assert [check.status for check in receipt.checks] == ["pass"] * passed
    assert (receipt.stack["processor"], receipt.stack["torch"]) == ("AMD EPYC", "2.13.0+cpu")


def test_dump(tmp_path):
    expected = {
        "input[0]": [1, 2],
        "graph.reply": [2, 3],
        "eager.reply": [2, 3],
        "trace.00000.activation.twice": [2, 4],
    }
    tensors = {name: torch.tensor(values) for name, values in expected.items()}
    tensors["identifier.request"] = torch.tensor(list(b"r7"), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, tmp_path / "expected")
    outcomes = diff(STORED / "dump-1.safetensors", tmp_path / "expected", lambda done, total: None)
    assert [outcome.status for outcome in outcomes] == ["pass"] * 5


def test_trace():
    trace = trace_from_bytes((STORED / "trace-1.safetensors").read_bytes())
    assert [(site, rows.places.tolist(), rows.values.tolist(), rows.values.dtype) for site, rows in trace.items()] == [
        ("norm", [[0, 0], [0, 1]], [[1, 2], [3, 4]], torch.bfloat16),
        ("logits", [[0, 1]], [[-0.5]], torch.float32),
    ]
