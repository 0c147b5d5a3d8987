"""The answers of `router` and `experts`, held against plain loops in numpy, and what receipts and failures say."""

import math
import runpy
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

import samebits
from commands import ROOT
from samebits import InputError, contracts
from samebits.adapters.transformers import experts as transformers_adapters
from samebits.contracts._routing import TOKENS_FOR_ALL_EDGES, routed
from samebits.core.bits.seeded import Seeded
from samebits.harness.scenario import Purpose
from samebits.harness.user_scenario import scenarios_of

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
FAULTS = runpy.run_path(str(ROOT / "fixtures/faults/experts.py"))
SMALL = {"sizes": {"E": 5, "top_k": 3, "I": 20, "K": 36}, "max_rows": 17}


def reference_of(subject):
    return samebits.check(subject, "cpu", case="reference").checks["reference"]


def conventions_of(subject):
    outcome = reference_of(subject)
    assert outcome.status == "pass", outcome.message
    return {question: " or ".join(names) for question, names in outcome.facts.get("conventions", {}).items()}


def planned(subject):
    return [one.planned for one in scenarios_of(subject, Purpose.ANSWERS, 0, torch.device("cpu"))]


def route_in_a_loop(groups, tie_order, logits, bias, top_k):
    ids, weights = [], []
    for row in logits.tolist():
        if bias is None:
            scores, merit = [math.exp(logit - max(row)) for logit in row], row
        else:
            scores = [1 / (1 + math.exp(-logit)) for logit in row]
            merit = [score + offset for score, offset in zip(scores, bias.tolist(), strict=True)]
        candidates = range(len(row))
        if groups:
            members = np.split(np.arange(len(row)), groups[0])
            members.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-1 if bias is None else -2 :]))
            candidates = np.concatenate(members[: groups[1]]).tolist()
        ids.append(sorted(candidates, key=lambda e: (-merit[e], tie_order * e))[:top_k])
        weights.append([scores[e] / sum(scores[other] for other in ids[-1]) for e in ids[-1]])
    return torch.tensor(ids), torch.tensor(weights)


@pytest.mark.parametrize(
    ("scoring", "groups", "dtype", "tie_order", "ties"),
    [
        ("softmax", None, torch.float16, 1, "to the lowest id"),
        ("softmax", (4, 2), torch.float32, -1, "to the highest id"),
        ("sigmoid", None, torch.float32, -1, "to the highest id"),
        ("sigmoid", (4, 3), torch.bfloat16, 1, "to the lowest id"),
    ],
)
def test_a_router_in_a_loop_passes_and_its_ties_are_named(scoring, groups, dtype, tie_order, ties):
    route = partial(route_in_a_loop, groups, tie_order)
    found = conventions_of(contracts.router(route, scoring, groups, [dtype], sizes={"E": 16, "top_k": 4}, max_rows=64))
    assert (found["ties"], found["slots"], found["weights"]) == (ties, "best first", "float32")
    if scoring == "sigmoid":
        assert found["scores below 1e-20"] == found["scores that underflow"] == "weights that add up to 1"


def test_a_nan_where_all_scores_underflow_is_named():
    def route(logits, bias, top_k):
        scores = logits.float().sigmoid()
        weights = scores.gather(1, ids := (scores + bias).topk(top_k).indices)
        return ids, weights / weights.sum(dim=1, keepdim=True)

    found = conventions_of(contracts.router(route, "sigmoid", sizes={"E": 8, "top_k": 2}, max_rows=9))
    assert found["scores that underflow"] == "NaN"


def test_outputs_in_the_other_order_get_the_signature():
    subject = contracts.router(lambda logits, bias, top_k: logits.softmax(dim=1).topk(top_k))
    assert "it should give int32 or int64 ids, then weights" in reference_of(subject).message


def test_planned_sizes_go_together():
    problems = planned(contracts.router(abs, "sigmoid", (8, 2), multiple_of={"E": 12}))
    assert all(one.E % 24 == 0 and one.top_k <= one.E // 4 for one in problems)
    assert {one.top_k for one in planned(contracts.router(abs, sizes={"E": 4}))} == {1, 2, 3, 4}
    assert {one.E for one in planned(contracts.experts(abs))} >= {1, 257, 512}
    listed = planned(contracts.experts(abs, sizes={"E": (8, 200, 300)}, multiple_of={"I": 128, "K": 128}))
    assert {one.E for one in listed} == {8, 200, 300}
    assert max(one.E for one in planned(contracts.experts(abs, sizes={"I": 2048, "K": 7168}))) <= 16


@pytest.mark.parametrize(
    "make",
    [
        lambda: contracts.router(abs, "tanh"),
        lambda: contracts.router(abs, groups=8),
        lambda: contracts.router(abs, groups=(2, 4)),
        lambda: contracts.router(abs, sizes={"E": 4, "top_k": 8}),
        lambda: contracts.router(abs, groups=(8, 4), sizes={"E": 60}),
        lambda: contracts.experts(abs, "fp6"),
        lambda: contracts.experts(abs, sizes={"E": 256, "I": 2048, "K": 7168}),
        lambda: contracts.experts(abs, accumulate="fp8"),
        lambda: contracts.experts(abs, sizes={"E": 4, "top_k": 8}),
    ],
)
def test_options_that_make_no_sense_are_refused(make):
    with pytest.raises(InputError):
        make()


@pytest.mark.parametrize("pattern", ["spread", "skewed", "same", "edges"])
def test_a_tokens_experts_are_different(pattern):
    for experts, top_k in [(1, 1), (2, 1), (2, 2), (3, 2), (5, 4), (8, 8), (9, 8), (64, 6)]:
        ids = routed(pattern, 70, experts, top_k, Seeded(experts, top_k))
        assert all(len(set(row) & set(range(experts))) == top_k for row in ids.tolist())


def test_experts_get_no_token_one_and_all_and_counts_around_each_block_size():
    def counts(pattern, tokens):
        return set(routed(pattern, tokens, 32, 4, Seeded()).flatten().bincount(minlength=32).tolist())

    assert counts("skewed", 100) >= {0, 1, 100}
    assert counts("edges", TOKENS_FOR_ALL_EDGES) >= {n + step for n in (16, 32, 64, 128, 256) for step in (-1, 0, 1)}


def in_float64(matrices):
    if isinstance(matrices, torch.Tensor):
        return matrices.double().numpy()
    codes = matrices.values.view(torch.uint8).numpy()
    numbers = codes.view({torch.uint8: E2M1, torch.int8: np.int8}.get(matrices.values.dtype, E4M3)).astype(np.float64)
    scales = matrices.scales.double().numpy().repeat(matrices.block[0], 1).repeat(matrices.block[1], 2)
    return numbers * scales[:, : codes.shape[1], : codes.shape[2]] * matrices.global_scale.numpy()[:, None, None]


def prepare_in_a_loop(gate_up, down, rounded=(), quantized=lambda rows: rows):
    def step(name, values):
        return np.asarray(values).astype(BF16).astype(np.float64) if name in rounded else values

    gate_up, down = (step("dequantized weights", in_float64(matrices)) for matrices in (gate_up, down))

    @np.errstate(over="ignore")
    def layer(x, ids, weights):
        rows, pairs = quantized(x.double().numpy()), list(np.ndenumerate(ids.numpy()))
        gate, up = np.split(step("gate and up", np.stack([gate_up[e] @ rows[t] for (t, _), e in pairs])), 2, axis=1)
        activations, y = quantized(step("activation", step("SiLU", gate / (1 + np.exp(-gate))) * up)), 0 * rows
        for ((token, slot), expert), activation in zip(pairs, activations, strict=True):
            weight = step("routing weight", float(weights[token, slot]))
            y[token] = step("sum", y[token] + step("sum", step("expert's output", down[expert] @ activation) * weight))
        return torch.from_numpy(y).to(x.dtype)

    return layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [{"E": 1, "top_k": 1, "I": 1, "K": 1}, {"E": 17, "top_k": 16, "I": 65, "K": 131}])
def test_experts_in_a_loop_pass(dtype, sizes):
    conventions_of(contracts.experts(prepare_in_a_loop, dtypes=[dtype], sizes=sizes, max_rows=7))


@pytest.mark.parametrize(
    ("weights", "rounded", "added"),
    [
        (None, [], "in float32"),
        (None, ["gate and up", "activation", "routing weight"], "in float32"),
        (None, ["SiLU", "expert's output", "sum"], "in the dtype, slot by slot"),
        ("int4-group", ["dequantized weights", "activation"], "in float32"),
    ],
)
def test_the_receipt_finds_where_a_layer_rounds(weights, rounded, added):
    prepare = partial(prepare_in_a_loop, rounded=rounded)
    found = conventions_of(contracts.experts(prepare, weights, **SMALL | {"max_rows": 96}))
    assert found["rounded steps"] == (", ".join(step for step in rounded if step != "sum") or "nothing")
    assert (found["sum of the slots"], found["subnormal results"]) == (added, "kept")


def quantizer(narrow, limit, block, scale_of, rows):
    """`block` is a number of columns, or None for one scale in all."""
    rows, width = rows.astype(np.float32), rows.shape[1]
    largest = np.maximum.reduceat(abs(rows), np.arange(0, width, block), 1) if block else abs(rows).max(keepdims=True)
    scales = scale_of(np.maximum(largest, np.float32(1e-6)) / np.float32(limit)).repeat(block or width, 1)[:, :width]
    numbers = np.clip(rows / scales, -limit, limit)
    return (numbers.round() if narrow is np.int8 else numbers).astype(narrow).astype(np.float64) * scales


def rounded_down(limit):
    return lambda scales: 2 ** (np.floor(np.log2(scales * limit)) - np.floor(np.log2(limit)))


def in_e4m3(scales):
    return np.clip(scales, 2**-9, 448).astype(E4M3).astype(np.float32)


def under_a_global_scale(scales):
    return in_e4m3(scales / scales.max() * 448) * (scales.max() / 448)


NARROW = "rounded to a narrow format"
QUANTIZERS = {
    "by-tensor": ("fp8-tensor", (E4M3, 448, None, abs), NARROW),
    "by-token": ("fp8-row", (E4M3, 448, 4096, abs), "kept"),
    "by-group": ("fp8-group", (E4M3, 448, 128, abs), "kept"),
    "power-of-two": ("fp8-block", (E4M3, 448, 128, lambda scales: 2 ** np.ceil(np.log2(scales))), NARROW),
    "int8": ("int8-row", (np.int8, 127, 4096, abs), None),
    "w4a8": ("int4-group", (np.int8, 127, 4096, abs), "kept"),
    "mxfp8": ("mxfp8", (E4M3, 448, 32, rounded_down(448)), NARROW),
    "mxfp4": ("mxfp4", (E2M1, 6, 32, rounded_down(6)), NARROW),
    "nvfp4": ("nvfp4", (E2M1, 6, 16, under_a_global_scale), NARROW),
}


@pytest.mark.parametrize(("weights", "settings", "largest"), QUANTIZERS.values(), ids=QUANTIZERS)
def test_a_layer_that_quantizes_its_activations_passes(weights, settings, largest):
    prepare = partial(prepare_in_a_loop, rounded=["gate and up", "activation"], quantized=partial(quantizer, *settings))
    subject = contracts.experts(prepare, weights, sizes={"E": 4, "top_k": 3, "I": 130, "K": 260}, max_rows=9)
    assert conventions_of(subject).get("largest activation of a token") == largest


def test_rounded_partial_sums_pass_only_if_that_is_stated():
    prepare = partial(FAULTS["prepare"], "narrow sums")
    assert 'state accumulate="bf16"' in reference_of(contracts.experts(prepare, **SMALL)).message
    conventions_of(contracts.experts(prepare, accumulate="bf16", **SMALL))


def another_token(layer, x, ids, weights):
    return layer(x, ids, weights).flip(0)


@pytest.mark.parametrize(
    ("spoiled", "story"),
    [
        (lambda layer, x, ids, weights: layer(x, ids[:, :2], weights[:, :2]), "slot 2 (expert {2}) was lost"),
        (lambda layer, x, ids, weights: layer(x, ids, weights[:, [2, 1, 0]]), "weights of slots 0 and 2 were swapped"),
        (lambda layer, x, ids, weights: layer(x, ids[:, [0, 0, 2]], weights), "expert {0} in place of expert {1}"),
        (lambda layer, x, ids, weights: layer(x, ids, weights * 0 + 1), "its routing weights were ignored"),
        (another_token, "token 0 is wrong: it got the result of token 1"),
    ],
)
def test_a_failure_says_what_was_lost_or_swapped(spoiled, story):
    routings = []

    def prepare(gate_up, down):
        def layer(x, ids, weights):
            routings.append(ids)
            return spoiled(prepare_in_a_loop(gate_up, down), x, ids, weights)

        return layer

    message = reference_of(contracts.experts(prepare, **SMALL)).message
    token = int(message.partition("\ntoken ")[2].split()[0])
    assert story.format(*routings[-1][token].tolist()) in message


@pytest.mark.parametrize(
    ("fault", "story"), [("gate_and_up_swapped", "gate and up were swapped"), ("gelu_in_place_of_silu", "is GELU")]
)
def test_a_failure_names_another_activation(fault, story):
    assert story in reference_of(FAULTS[fault]).message


def test_transformers_layers_pass_and_are_measured():
    prepare = partial(transformers_adapters.prepare, "eager")
    found = conventions_of(contracts.experts(prepare, **SMALL | {"max_rows": 96}))
    assert found["rounded steps"] == "gate and up, SiLU, activation, expert's output"
    assert found["sum of the slots"] == "in the dtype, expert by expert"
    small = {"dtypes": [torch.bfloat16], "sizes": {"E": 16, "top_k": 4}, "max_rows": 9}
    assert conventions_of(contracts.router(transformers_adapters.route_as_mixtral, **small))["weights"] == "float32"
    assert conventions_of(contracts.router(transformers_adapters.route_as_qwen, **small))["weights"] == "bfloat16"
    found = conventions_of(contracts.router(transformers_adapters.route_as_deepseek, "sigmoid", (8, 4), **small))
    assert found["scores below 1e-20"] == "weights that shrink"


def test_the_receipt_says_whether_activations_are_quantized():
    quantizing = partial(prepare_in_a_loop, quantized=partial(quantizer, *QUANTIZERS["by-token"][1]))
    for prepare, activations in [(prepare_in_a_loop, "not quantized"), (quantizing, "quantized")]:
        found = conventions_of(contracts.experts(prepare, "fp8-row", **SMALL | {"max_rows": 96}))
        assert found["activations"] == activations


def test_the_static_scales_that_the_docs_give_pass():
    def with_static_scales(rows):
        scale = 1 if rows.shape[1] == SMALL["sizes"]["K"] else 16
        return np.clip(rows / scale, -448, 448).astype(E4M3).astype(np.float64) * scale

    conventions_of(contracts.experts(partial(prepare_in_a_loop, quantized=with_static_scales), "fp8-tensor", **SMALL))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_weight_only_kernel_may_not_quantize_its_activations(dtype):
    options = {"weights": "nvfp4", "weight_only": True, "dtypes": [dtype], **SMALL}
    conventions_of(contracts.experts(prepare_in_a_loop, **options))
    quantizing = partial(prepare_in_a_loop, quantized=partial(quantizer, *QUANTIZERS["by-token"][1]))
    assert reference_of(contracts.experts(quantizing, **options)).status == "fail"
