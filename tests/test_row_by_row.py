"""The answers of the row-by-row contracts, held against kernels in numpy, and what their receipts find."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

import samebits
from samebits import InputError, contracts
from samebits.adapters import torch as torch_adapters
from samebits.adapters import transformers as transformers_adapters

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def in_numpy(kernel, dtype=torch.bfloat16):
    """Returns the kernel on float64 arrays as one on tensors."""

    def call(*inputs):
        arrays = [one.double().numpy() if isinstance(one, torch.Tensor) else one for one in inputs]
        with np.errstate(all="ignore"):
            results = kernel(*arrays)
        tensors = [torch.from_numpy(one).to(dtype) for one in (results if isinstance(results, tuple) else [results])]
        return tuple(tensors) if isinstance(results, tuple) else tensors[0]

    return call


def step(rounding, values):
    return values.astype(BF16).astype(np.float64) if rounding == "stepwise" else values


def answers_of(subject):
    outcome = samebits.check(subject, "cpu", case="reference").checks["reference"]
    assert outcome.status == "pass", outcome.message
    return outcome.facts


def norm(rounding, x, weight, eps):
    return step(rounding, x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps)) * weight


@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@pytest.mark.parametrize("sum_is", ["rounded", "unrounded"])
def test_a_fused_norm_is_named_by_both_its_roundings(rounding, sum_is):
    def fused(x, residual, weight, eps):
        return norm(rounding, step("stepwise" * (sum_is == "rounded"), x + residual), weight, eps), x + residual

    facts = answers_of(contracts.rms_norm(in_numpy(fused), residual=True, sizes={"K": 100}, max_rows=17))
    assert facts["conventions"]["rounding"] == [f"{rounding}, from the {sum_is} sum"]


@pytest.mark.parametrize(
    ("adapter", "rounding"),
    [
        (torch_adapters.rms_norm, "once"),
        (transformers_adapters.rms_norm, "stepwise"),
        (transformers_adapters.silu, "stepwise"),
        (transformers_adapters.gelu, "stepwise"),
        (transformers_adapters.gelu_tanh, "stepwise"),
        (transformers_adapters.rotary_halves, "stepwise"),
        (transformers_adapters.rotary_adjacent, "stepwise"),
    ],
)
def test_the_receipt_finds_where_a_library_rounds(adapter, rounding):
    assert answers_of(adapter.subject_on("cpu"))["conventions"]["rounding"] == [rounding]


def test_transformers_filters_keep_ties():
    facts = answers_of(transformers_adapters.top_k_top_p.subject_on("cpu"))
    assert facts["rows that keep ties beyond top_k"] > 0
    assert facts["conventions"]["ties at top_k in float32"] == ["all stay"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("kind", "activate"),
    [
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("gelu", np.vectorize(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2)),
        ("gelu-tanh", lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    ],
    ids=["silu", "gelu", "gelu-tanh"],
)
def test_activations_in_float64_round_once(kind, activate, dtype):
    kernel = in_numpy(lambda gate, up: activate(gate) * up, dtype)
    answers_of(contracts.gated_activation(kernel, kind, "once", [dtype], sizes={"K": 32768}, max_rows=2))


@pytest.mark.parametrize("pairs", ["halves", "adjacent"])
def test_a_product_of_complex_numbers_is_the_rotation(pairs):
    def rotate(x, positions, cos, sin):
        half, at = cos.shape[1], positions.astype(int)
        first = np.arange(half) * (1 if pairs == "halves" else 2)
        second = first + (half if pairs == "halves" else 1)
        turned = (x[..., first] + 1j * x[..., second]) * (cos[at] + 1j * sin[at])[:, None]
        x[..., first], x[..., second] = turned.real, turned.imag
        return x

    facts = answers_of(contracts.rotary(in_numpy(rotate), pairs, sizes={"H": 3, "D": 24}, max_rows=9))
    assert facts["conventions"]["rounding"] == ["once"]


def quantize(block, scale_of, narrow, x):
    x, (rows, columns) = x.float().numpy(), (step or size for step, size in zip(block, x.shape, strict=True))
    starts = np.arange(0, x.shape[0], rows), np.arange(0, x.shape[1], columns)
    largest = np.maximum.reduceat(np.maximum.reduceat(abs(x), starts[0], 0), starts[1], 1)
    scales = scale_of(np.maximum(largest, 1e-12)).astype(np.float32)
    return narrow(x / scales.repeat(rows, 0).repeat(columns, 1)[: len(x), : x.shape[1]]), torch.from_numpy(scales)


def to_fp8(values):
    return torch.from_numpy(values.clip(-448, 448).astype(E4M3).view(np.uint8)).view(torch.float8_e4m3fn)


def to_fp4(values):
    return torch.from_numpy(values.clip(-6, 6).astype(E2M1).view(np.uint8))


def to_even(values):
    return torch.from_numpy(np.rint(values).clip(-128, 127).astype(np.int8))


def away_from_zero(values):
    return to_even(np.trunc(values + np.copysign(0.5, values.astype(np.float64))))


@pytest.mark.parametrize(
    ("to", "block", "scale_of", "narrow", "rule"),
    [
        ("fp8-tensor", (0, 0), lambda amax: amax / 448, to_fp8, "amax / 448"),
        ("fp8-row", (1, 0), lambda amax: amax / 448, to_fp8, "amax / 448"),
        ("fp8-group", (1, 128), lambda amax: amax / 448, to_fp8, "amax / 448"),
        ("fp8-block", (128, 128), lambda amax: amax / 448, to_fp8, "amax / 448"),
        ("int8-row", (1, 0), lambda amax: amax / 127, away_from_zero, "amax / 127"),
        ("int8-row", (1, 0), lambda amax: amax / 127.5, to_even, "amax / 127.5"),
        ("int4-group", (1, 128), lambda amax: amax / 7, to_even, "amax / 7"),
        ("mxfp8", (1, 32), lambda amax: 2 ** (np.floor(np.log2(amax)) - 8), to_fp8, "floor"),
        ("mxfp4", (1, 32), lambda amax: 2 ** np.ceil(np.log2(amax / 6)), to_fp4, "ceil"),
        ("mxfp4", (1, 32), lambda amax: 2 ** (np.ceil(np.log2(amax)) - 2), to_fp4, "ceil of amax"),
        ("mxfp4", (1, 32), lambda amax: 2 ** (np.floor(np.log2(amax / 1.75)) - 1), to_fp4, "even"),
        ("nvfp4", (1, 16), lambda amax: (amax / 6).clip(2**-9, 448).astype(E4M3), to_fp4, "amax / 6"),
    ],
)
def test_the_receipt_names_a_quantizers_rules(to, block, scale_of, narrow, rule):
    kernel = partial(quantize, block, scale_of, narrow)
    found = answers_of(contracts.quantize(kernel, to, sizes={"K": 300, "rows": (1, 3, 219)}))["conventions"]
    assert found["scale"] == [rule]
    assert rule.endswith(".5") or found["rounding of ties"] == [
        "away from zero" if narrow is away_from_zero else "to even"
    ]


def test_a_scale_that_is_a_power_of_two_passes_only_where_it_is_stated():
    kernel = partial(quantize, (1, 128), lambda amax: 2 ** np.ceil(np.log2(amax.astype(np.float64) / 448)), to_fp8)
    small = {"sizes": {"K": 4000}, "max_rows": 2}
    assert answers_of(contracts.quantize(kernel, scale="ceil", **small))["conventions"]["subnormal values"] == ["kept"]
    assert samebits.check(contracts.quantize(kernel, **small), "cpu", case="reference").verdict == "fail"


def test_a_global_scale_of_zero_fails():
    def forgets_it(x):
        return *quantize((1, 16), lambda amax: (amax / 6).clip(2**-6, 448).astype(E4M3), to_fp4, x), torch.zeros(())

    assert "global scale is 0" in str(samebits.check(contracts.quantize(forgets_it, "nvfp4"), "cpu", case="reference"))


def test_nvfp4_may_have_a_global_scale():
    def two_levels(x):
        overall = x.float().abs().max().clamp(min=1e-6) / (448 * 6)
        return *quantize(
            (1, 16), lambda amax: (amax / 6).clip(2**-6, 448).astype(E4M3), to_fp4, x.float() / overall
        ), overall

    answers_of(contracts.quantize(two_levels, "nvfp4", sizes={"K": 64}, max_rows=17))


def test_a_filter_that_walks_down_the_tokens_passes():
    def keep(logits, top_k, top_p):
        kept = np.full_like(logits, -np.inf)
        for row, k, p, result in zip(logits, top_k, top_p, kept, strict=True):
            best = sorted(range(len(row)), key=lambda token: -row[token])[: int(k)]
            weights = [math.exp(row[token] - row[best[0]]) for token in best]
            missing = p * math.fsum(weights)
            for token, weight in zip(best, weights, strict=True):
                if missing > 0:
                    result[token], missing = row[token], missing - weight
        return kept

    facts = answers_of(contracts.logit_filter(in_numpy(keep, torch.float32), sizes={"V": (7, 200)}, max_rows=33))
    assert facts["rows cut between equal logits"] > 0 == facts.get("rows that keep ties beyond top_k", 0)
    assert facts["conventions"] == {f"ties at {cut} in float32": ["the lowest ids stay"] for cut in ("top_k", "top_p")}


def test_what_a_kernel_leaves_in_an_argument_that_it_may_overwrite_is_not_its_result():
    def in_place_for_one_row(gate, up):
        result = torch.nn.functional.silu(gate) * up
        return gate.copy_(result) if len(gate) == 1 else result

    options = {"mutates": (0,), "claims": {"batch-invariant"}, "sizes": {"K": 8}, "max_rows": 3}
    subject = contracts.gated_activation(in_place_for_one_row, **options)
    outcome = samebits.check(subject, "cpu", case="batch-invariant").checks["batch-invariant"]
    assert outcome.status == "pass", outcome.message


@pytest.mark.parametrize(
    ("subject", "words"),
    [
        (contracts.quantize(lambda x: (x, x)), "should give float8_e4m3fn [1, 1] and float32 [1, 1]"),
        (contracts.logit_filter(lambda logits, k, p: logits.double()), "should give one tensor, float32"),
        (contracts.logit_filter(lambda logits, k, p: logits), "it kept too many tokens"),
        (contracts.rotary(lambda x, *_: x), "entry 0 of head 0 is in pair 0, with entry 1"),
    ],
)
def test_a_failure_says_what_was_wanted(subject, words):
    assert words in samebits.check(subject, "cpu", case="reference").checks["reference"].message


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: contracts.rms_norm(print, rounding="twice"), "stepwise"),
        (lambda: contracts.gated_activation(print, "relu"), "gelu-tanh"),
        (lambda: contracts.rotary(print, "neox"), "halves"),
        (lambda: contracts.rotary(print, multiple_of=8), "multiple_of"),
        (lambda: contracts.quantize(print, "fp8"), "fp8-group"),
        (lambda: contracts.quantize(print, "mxfp4", scale="nearest"), "floor"),
        (lambda: contracts.logit_filter(print, dtypes=[torch.int32]), "dtypes"),
    ],
)
def test_bad_options_are_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()
