"""The contract of attention: its answers against a plain loop, its domain, and what its failures say."""

import math
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch

import samebits
from samebits import InputError, answers, contracts
from samebits.contracts._attention.batch import as_batch, formula
from samebits.core import paths
from samebits.core.verdict import Status
from samebits.harness.scenario import Purpose
from samebits.jobs.suites.shipped import Control

SOUND = runpy.run_path(str(paths.FIXTURES / "subjects/attention.py"))
PLAIN = SOUND["per_request"](SOUND["plain"])
EVERY_FEATURE = ("window", "softcap", "sinks", "fp8-cache", "latent")
SMALL = {"head_sizes": (32,), "heads": [(4, 2)], "max_rows": 3, "max_query_length": 20, "max_kv_length": 130}


def by_loops(batch):
    """Attention in float64, one query and head at a time, straight from the pages."""
    q, k, v = (tensor.double().numpy() for tensor in (batch.q, batch.k_cache, batch.v_cache))
    k, v = (k, v) if batch.k_scale is None else (k * float(batch.k_scale), v * float(batch.v_scale))
    starts, table, page_size = batch.query_starts.tolist(), batch.page_table.numpy(), k.shape[1]
    output = np.zeros((*q.shape[:2], v.shape[3]))
    for request, length in enumerate(batch.kv_lengths.tolist()):
        for token in range(starts[request], starts[request + 1]):
            own = length - (starts[request + 1] - token)
            seen = np.arange(max(0, own + 1 - (batch.window or length)), own + 1)
            for head in range(q.shape[1]):
                where = table[request, seen // page_size], seen % page_size, head * k.shape[2] // q.shape[1]
                scores = k[where] @ q[token, head] * batch.scale
                scores = batch.softcap * np.tanh(scores / batch.softcap) if batch.softcap else scores
                sink = -math.inf if batch.sinks is None else float(batch.sinks[head])
                top = max(scores.max(), sink)
                weights = np.exp(scores - top)
                output[token, head] = weights @ v[where] / (weights.sum() + math.exp(sink - top))
    return torch.from_numpy(output)


def scenarios(subject, device="cpu", purpose=Purpose.ANSWERS):
    return list(subject.contract.scenarios(subject, purpose, 0, torch.device(device)))


def outcome_of(subject, case="reference"):
    return samebits.check(subject, "cpu", case=case).checks[case.partition("/")[0]]


@pytest.mark.parametrize(("dtype", "size", "page"), [(torch.bfloat16, 32, 16), (torch.float16, 80, 1)])
def test_the_answers_are_those_of_a_plain_loop(dtype, size, page):
    subject = contracts.attention(
        PLAIN,
        (size,),
        (page,),
        EVERY_FEATURE,
        dtypes=[dtype],
        heads=[(4, 2), (2, 1)],
        max_query_length=5,
        max_kv_length=600,
    )
    wanted = {"rows=2", "page-edges", "window16-mixed", "empty-splits", "drawn-1", "falling-pages-decode"}
    wanted |= {"loose-bound-mixed", "ramp-mixed-gentle", "ramp-decode-plateau", "formula-mixed"}
    special = "long-sinks long-queries small-keys large-keys near-minus-the-cap scores-at-86 few-lead steep"
    wanted |= {f"{name}-drafts" for name in [*special.split(), "after-a-window"]}
    compared = 0
    for scenario in scenarios(subject):
        for case in (make() for name, make in scenario.cases() if name in wanted):
            answer, right = case.answer, by_loops(as_batch(*case.inputs))
            answer = next(iter(answer.conventions.values())) if isinstance(answer, answers.OneOf) else answer
            if isinstance(answer, answers.Formula):
                wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in case.inputs]
                torch.testing.assert_close(formula(*wide), right)
            elif isinstance(answer, answers.CorrectlyRounded):
                torch.testing.assert_close(answer.returned, right, rtol=1e-9, atol=1e-12)
            else:
                assert torch.equal(answer.returned, right.to(dtype)), scenario.name
            compared += 1
    assert compared > 100


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("kernel", ["plain", "eager"])
def test_other_dtypes_and_page_sizes_accuse_no_correct_kernel(kernel, dtype):
    attend = SOUND["per_request"](SOUND[kernel])
    subject = contracts.attention(attend, page_sizes=(5,), dtypes=[dtype], **SMALL | {"max_kv_length": 2049})
    assert outcome_of(subject).status is Status.PASS


def test_a_correct_kernel_passes_with_fp8_and_latent_caches_and_rounds_once():
    subject = contracts.attention(PLAIN, features=("fp8-cache", "latent"), **SMALL | {"heads": [(2, 1)]})
    outcome = outcome_of(subject)
    assert (outcome.status, outcome.facts["conventions"]) == (Status.PASS, {"rounding": ["once"], "queries": ["kept"]})


def test_rounding_on_the_way_is_named_and_can_be_refused():
    attend, case = SOUND["per_request"](SOUND["eager"]), "reference/bf16-D32-page16-graded"
    outcome = outcome_of(contracts.attention(attend, **SMALL), case)
    assert (outcome.status, outcome.facts["conventions"]) == (Status.PASS, {"rounding": ["on the way"]})
    assert outcome_of(contracts.attention(attend, rounding="once", **SMALL), case).status is Status.FAIL


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_value_scale_that_is_rounded_counts_as_rounding_on_the_way(dtype):
    def attend(batch):
        return PLAIN(batch if batch.v_scale is None else replace(batch, v_scale=batch.v_scale.to(dtype).float()))

    case = f"reference/{'bf16' if dtype is torch.bfloat16 else 'fp16'}-D32-page16-fp8-needle"
    options = SMALL | {"features": ["fp8-cache"], "dtypes": [dtype]}
    outcome = outcome_of(contracts.attention(attend, **options), case)
    assert (outcome.status, outcome.facts["conventions"]) == (Status.PASS, {"rounding": ["on the way"]})
    assert outcome_of(contracts.attention(attend, rounding="once", **options), case).status is Status.FAIL
    assert outcome_of(contracts.attention(PLAIN, rounding="once", **options), case).status is Status.PASS


@pytest.mark.parametrize(
    ("feature", "case", "narrowed", "convention"),
    [
        ("sinks", "sinks-needle/long-sinks-mixed", "sinks", {"sinks": ["rounded to bfloat16"]}),
        ("fp8-cache", "fp8-graded/long-queries-mixed", "q", {"queries": ["rounded to FP8"]}),
    ],
)
def test_an_argument_that_is_narrowed_is_named_and_can_be_refused(feature, case, narrowed, convention):
    def attend(batch):
        given = getattr(batch, narrowed)
        narrow = torch.float8_e4m3fn if narrowed == "q" else torch.bfloat16
        return PLAIN(batch if given is None else replace(batch, **{narrowed: given.to(narrow).to(given.dtype)}))

    case, options = f"reference/bf16-D32-page16-{case}", SMALL | {"features": [feature]}
    outcome = outcome_of(contracts.attention(attend, **options), case)
    assert (outcome.status, outcome.facts["conventions"]) == (Status.PASS, convention)
    assert outcome_of(contracts.attention(attend, rounding="once", **options), case).status is Status.FAIL
    assert outcome_of(contracts.attention(PLAIN, rounding="once", **options), case).status is Status.PASS


def test_a_run_of_pages_that_is_guessed_from_its_ends_is_caught():
    def attend(batch):
        table = batch.page_table.clone()
        for row, pages in zip(table, -(-batch.kv_lengths // 16), strict=True):
            run = row[0] + torch.arange(pages, dtype=row.dtype)
            if pages > 4 and torch.equal(run[[1, -2, -1]], row[:pages][[1, -2, -1]]):
                row[:pages] = run
        return PLAIN(replace(batch, page_table=table))

    outcome = outcome_of(contracts.attention(attend, (32,)), "reference/bf16-D32-page16-census/rising-pages-decode")
    assert outcome.status is Status.FAIL


def test_a_plan_that_is_kept_while_the_totals_stay_is_caught_by_one_case_alone():
    plans = {}

    def attend(batch):
        plan = plans.setdefault((len(batch.q), int(batch.kv_lengths.sum())), batch.page_table.clone())
        return PLAIN(replace(batch, page_table=plan))

    case = "reference/bf16-D32-page16-needle/after-other-pages-decode"
    assert outcome_of(contracts.attention(attend, **SMALL), case).status is Status.FAIL
    assert outcome_of(contracts.attention(PLAIN, **SMALL), case).status is Status.PASS


def test_page_numbers_of_16_bits_are_caught_on_a_cpu():
    def attend(batch):
        return PLAIN(replace(batch, page_table=batch.page_table.short().int() % len(batch.k_cache)))

    outcome = outcome_of(contracts.attention(attend, **SMALL), "reference/bf16-D32-page16-huge-cache-needle")
    assert outcome.status is Status.FAIL


def test_a_kernel_that_takes_each_query_alone_keeps_both_claims():
    subject = contracts.attention(
        lambda batch: by_loops(batch).to(batch.q.dtype), claims={"batch-invariant", "chunk-invariant"}, **SMALL
    )
    assert [outcome_of(subject, claim).status for claim in subject.claims] == [Status.PASS] * 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("one_key_of_32768_lost", "key 20,479 was lost"),
        ("key_counted_in_two_splits", "key 64 was counted twice"),
        ("window_one_too_wide_in_decode", "it is outside the window"),
        ("drafts_see_each_other", "it is in the future"),
        ("stale_slots_read_in_decode", "a stale slot past the end of request 1"),
        ("heads_interleaved", "from key head 1 in place of 0"),
        ("scale_one_percent_off", "look at the scale"),
    ],
)
def test_a_failure_names_the_query_and_the_key(fault, words):
    message = outcome_of(Control("attention", fault, "reference").subject).message
    assert words in message
    assert all(part in message for part in ("request ", ", head ", "the query at position "))


def test_the_draws_of_one_size_fit_one_graph_and_differ_in_lengths_and_pages():
    scenario = scenarios(contracts.attention(PLAIN), purpose=Purpose.BEHAVIOUR)[0]
    for rows in (1, 8, 16):
        first, second = (as_batch(*scenario.draw(rows, label).inputs) for label in ("first", "second"))
        for name, value in vars(first).items():
            other = getattr(second, name)
            assert value.shape == other.shape if torch.is_tensor(value) else value == other
        assert not torch.equal(first.kv_lengths, second.kv_lengths)
        assert not torch.equal(first.page_table, second.page_table)


def test_requests_share_pages_and_a_decoder_gets_one_query_for_each():
    batch = as_batch(*scenarios(contracts.attention(PLAIN, max_query_length=1))[0].draw(65).inputs)
    assert batch.query_starts.tolist() == list(range(66))
    assert len(batch.page_table[:, 0].unique()) < 65


def test_a_fault_that_needs_a_feature_a_layout_of_heads_and_long_drafts_is_caught():
    def attend(batch):
        is_rare = batch.q.shape[1] == 14 and batch.max_query_length > 1 and batch.max_kv_length > 2048
        return PLAIN(replace(batch, sinks=None) if is_rare else batch)

    subject = contracts.attention(attend, (32,), features=["sinks"], heads=[(4, 2), (14, 2)], max_query_length=4)
    assert outcome_of(subject, "reference/bf16-D32-page16-sinks-needle").status is Status.FAIL


def test_a_gpu_gets_the_longest_context_and_the_huge_cache():
    names = [f"{one.name}/{name}" for one in scenarios(contracts.attention(PLAIN), "cuda") for name, _ in one.cases()]
    assert "bf16-D64-page16-census/decode-around-131072" in names
    assert "bf16-D128-page16-huge-cache-needle/rows=2" in names


@pytest.mark.parametrize(
    "options",
    [
        {"features": ["alibi"]}, {"head_sizes": (16,)}, {"head_sizes": ()}, {"page_sizes": (0,)}, {"heads": (32, 8)},
        {"heads": [(6, 4)]}, {"windows": ()}, {"max_query_length": 0}, {"rounding": "twice"}, {"dtypes": [torch.int8]},
    ],
)  # fmt: skip
def test_bad_options_are_refused(options):
    with pytest.raises(InputError):
        contracts.attention(PLAIN, **options)
