"""The answers of cache_write and delta_rule, held against plain loops in numpy, and what their failures say."""

import ml_dtypes
import numpy as np
import pytest
import torch

import samebits
from samebits import InputError, contracts
from samebits.contracts import _pools
from samebits.contracts._delta_formula import precise_answer
from samebits.harness.planner import Planner
from samebits.jobs.suites.shipped import Control

SMALL = {"sizes": {"H": 2, "Dk": 8, "Dv": 5}, "max_rows": 5, "max_length": 130}


def token_by_token(*inputs):
    q, k, v, log_decay, beta, states = (tensor.double().numpy() for tensor in inputs[:6])
    slots, starts, outputs = inputs[6].tolist(), inputs[7].tolist(), np.zeros_like(v)
    for slot, start, end in zip(slots, starts, starts[1:], strict=False):
        for head in range(v.shape[1]) if slot >= 0 else ():
            state = states[slot, head]
            for t in range(start, end):
                state *= np.exp(log_decay[t, head])
                state += np.outer(k[t, head], beta[t, head] * (v[t, head] - k[t, head] @ state))
                outputs[t, head] = q[t, head] @ state
    return torch.from_numpy(outputs), torch.from_numpy(states)


def numpy_step(*inputs):
    outputs, states = token_by_token(*inputs)
    inputs[5].copy_(states)
    return outputs.to(inputs[2].dtype)


def numpy_write(k, v, k_cache, v_cache, slots, k_scale=None, v_scale=None):
    for tokens, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if scale is not None:
            with np.errstate(over="ignore"):
                codes = (tokens.float().numpy() / scale.numpy()).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
            tokens = torch.from_numpy(codes.view(np.uint8)).view(cache.dtype)
        for token, slot in zip(tokens, slots.tolist(), strict=True):
            if slot != -1:
                cache[divmod(slot, cache.shape[1])] = token


def answers_of(subject):
    return samebits.check(subject, "cpu", case="reference").checks["reference"]


@pytest.mark.parametrize("features", [(), ("fp8-cache",)])
def test_a_writer_in_numpy_gives_the_answers(features):
    options = {"sizes": {"H": 3, "D": 200}, "max_rows": 110, "multiple_of": {"rows": 55}}
    outcome = answers_of(contracts.cache_write(numpy_write, (5,), features, [torch.float16], **options))
    assert (outcome.status, outcome.facts.get("refused")) == ("pass", None)
    assert outcome.facts.get("conventions") == ({"rounding": ["once"]} if features else None)


def test_a_stated_rounding_is_demanded():
    subject = contracts.cache_write(numpy_write, features="fp8-cache", rounding="stepwise", sizes={"H": 2, "D": 32})
    assert answers_of(subject).status == "fail"


def test_the_recurrence_in_numpy_gives_the_answers():
    def step(*inputs):
        for ours, theirs in zip(precise_answer(inputs), token_by_token(*inputs), strict=True):
            size = float(theirs.nan_to_num().abs().max()) if theirs.numel() else 0
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10 * size, equal_nan=True)
        return numpy_step(*inputs)

    outcome = answers_of(contracts.delta_rule(step, **SMALL))
    assert (outcome.status, outcome.facts.get("refused")) == ("pass", None)


def test_a_delta_rule_may_write_its_outputs_over_the_values():
    def step(*inputs):
        live = (inputs[6] >= 0).repeat_interleave(inputs[7].diff())
        inputs[2][live] = numpy_step(*inputs)[live]

    assert answers_of(contracts.delta_rule(step, mutates=(2,), **SMALL | {"max_length": 1})).status == "pass"


def test_a_failure_names_the_slot_that_was_resumed_from():
    def step(*inputs):
        inputs[5][inputs[6]] = inputs[5][1].nan_to_num()
        return numpy_step(*inputs)

    message = answers_of(contracts.delta_rule(step, **SMALL)).message
    assert "request 0 (slot 0), token 0 of its 2, head 1: it is what the state in slot 1 would give" in message


@pytest.mark.parametrize(
    ("topic", "fault", "words"),
    [
        ("cache", "padding_writes_the_last_slot", "is no token's, and must not change, but holds the key of head 0"),
        ("cache", "slot_0_taken_for_padding", "slot 0 (page 0, offset 0), head 0 should hold the key of token 1, but"),
        ("state", "prefill_ignores_the_stored_state", "it is what an empty state would give"),
        ("state", "state_of_the_last_whole_chunk", "length 70), head 0, is wrong"),
    ],
)
def test_a_failure_speaks_of_slots_and_requests(topic, fault, words):
    assert words in answers_of(Control(topic, fault, "reference").subject).message


@pytest.mark.parametrize("offsets", [1 << 40, 1 << 16])
def test_a_huge_pool_shows_an_offset_that_wraps(offsets, monkeypatch):
    """As on a GPU, but past 2^16 elements."""
    monkeypatch.setattr(_pools, "_ELEMENTS_BEFORE", 1 << 16)
    monkeypatch.setattr(Planner, "_on_gpu", True)

    def write(k, v, k_cache, v_cache, slots):
        numpy_write(k, v, k_cache, v_cache, slots.where(slots < 0, slots % (offsets // 64)))

    case = "reference/bf16-page16-past-2^31-elements-H1-D64-scattered"
    result = samebits.check(contracts.cache_write(write), "cpu", case=case)
    assert result.checks["reference"].status == ("pass" if offsets > 1 << 16 else "fail")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: contracts.cache_write(numpy_write, features=["fp8"]), "fp8-cache"),
        (lambda: contracts.cache_write(numpy_write, page_sizes=(0,)), "page_sizes"),
        (lambda: contracts.cache_write(numpy_write, rounding="twice"), "stepwise"),
        (lambda: contracts.delta_rule(numpy_step, max_length=0), "max_length"),
        (lambda: contracts.delta_rule(numpy_step, dtypes=[torch.int8]), "dtypes"),
    ],
)
def test_bad_options_are_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()
