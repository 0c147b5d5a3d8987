"""The contracts of quantized linear layers: their answers against rational arithmetic, and what they measure."""

from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits import InputError, Scaled, contracts
from samebits.contracts._quantized_formats import FORMATS
from samebits.harness.findings import Findings
from samebits.harness.rig import Rig
from samebits.harness.scenario import Purpose
from samebits.harness.user_scenario import scenarios_of

CPU = torch.device("cpu")
BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
PAIRS = [
    ("fp8-block", "fp8-group"),
    ("fp8-tensor", "fp8-tensor"),
    ("fp8-row", "fp8-row"),
    ("int8-row", "int8-row"),
    ("int4-group", "fp8-row"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    ("nvfp4", None),
    ("int8-row", None),
]
SMALL = {"sizes": {"N": 64, "K": 300}, "max_rows": 9}
fraction = cache(Fraction)


def rational_rows(matrix):
    """Returns each row as a dict of its nonzero elements."""
    if isinstance(matrix, torch.Tensor):
        return [{k: fraction(value) for k, value in enumerate(row) if value} for row in matrix.tolist()]
    kind = {FP8: ml_dtypes.float8_e4m3fn, torch.uint8: ml_dtypes.float4_e2m1fn, torch.int8: np.int8}
    numbers = matrix.values.view(torch.uint8).numpy().view(kind[matrix.values.dtype]).astype(np.float64).tolist()
    scales = [[Fraction(one) * Fraction(float(matrix.global_scale)) for one in row] for row in matrix.scales.tolist()]
    height, width = matrix.block
    return [
        {k: fraction(value) * scales[n // height][k // width] for k, value in enumerate(row) if value}
        for n, row in enumerate(numbers)
    ]


def nearest_even(value, dtype):
    limits, size = torch.finfo(dtype), abs(value)
    binade = Fraction(2) ** (size.numerator.bit_length() - size.denominator.bit_length())
    step = max(binade if binade <= size else binade / 2, Fraction(limits.tiny)) * Fraction(limits.eps)
    rounded = float(round(value / step) * step)
    return rounded if abs(rounded) <= limits.max else rounded * np.inf


def rational_layer(weight, dtype):
    rows = rational_rows(weight)
    return lambda x: torch.tensor(
        [
            [nearest_even(sum((value * w[k] for k, value in row.items() if k in w), Fraction()), dtype) for w in rows]
            for row in rational_rows(x)
        ],
        dtype=dtype,
    )


def dense(matrix, dtype=FP32):
    return (matrix.dequantize(dtype) if isinstance(matrix, Scaled) else matrix).float()


def int4_weight(codes, scales, group_size, zeros=None):
    offsets = 0 if zeros is None else zeros.repeat_interleave(group_size, dim=1)[:, : codes.shape[1]]
    return Scaled(codes - offsets, scales.float(), (1, group_size))


def judged(subject):
    return samebits.check(subject, "cpu", case="reference").checks["reference"]


def arithmetic_of(subject):
    outcome = judged(subject)
    assert outcome.status == "pass", outcome.message
    return {question: " or ".join(names) for question, names in outcome.facts["conventions"].items()}


def require_right_and_discerning(subject):
    """The subject's outputs meet every recipe's answer, and outputs that are a quarter larger do not."""
    for scenario in scenarios_of(subject, Purpose.ANSWERS, 3, CPU):
        rig, case = Rig(subject, scenario, CPU, True, Findings()), scenario.draw(4)
        outputs = rig.run(case.inputs)
        assert not case.answer.objections(outputs, case, rig), scenario.name
        assert case.answer.objections({"output": outputs["output"] * 1.25}, case, rig), scenario.name


@pytest.mark.parametrize(("weights", "activations"), PAIRS)
def test_the_answers_are_those_of_rational_arithmetic(weights, activations):
    sizes = {"N": 9, "K": 161}
    require_right_and_discerning(
        contracts.scaled_linear(rational_layer, weights, activations, dtypes=(BF16, FP16, FP32), sizes=sizes)
    )


@pytest.mark.parametrize("options", [{}, {"zero_points": True}, {"zero_points": True, "quantizes_to": "fp8-group"}])
def test_the_int4_answers_are_those_of_rational_arithmetic(options):
    def prepare(codes, scales, *rest):
        assert -8 <= codes.min() <= codes.max() <= 7
        return rational_layer(int4_weight(codes, scales, *rest), scales.dtype)

    sizes = {"N": 9, "K": 161}
    require_right_and_discerning(contracts.int4_linear(prepare, (32,), (BF16, FP16, FP32), sizes=sizes, **options))


@pytest.mark.parametrize("name", FORMATS)
def test_both_operands_have_every_code_and_only_scales_of_their_format(name):
    form, weights, activations = FORMATS[name], set(), set()
    subject = contracts.scaled_linear(lambda weight, dtype: lambda: weight, name, name, sizes={"N": 130, "K": 300})
    for scenario in [one for purpose in Purpose for one in scenarios_of(subject, purpose, 0, CPU)]:
        pairs = (weights, scenario.build(CPU, lambda tensor: tensor)()), (activations, scenario.draw(257).inputs[0])
        for seen, matrix in pairs:
            seen.update(matrix.values.view(torch.uint8).unique().tolist())
            assert form.can_store(matrix.scales.double()).all()
            assert matrix.scales.min() >= 0
            assert matrix.global_scale == 1 or name == "nvfp4"
    codes = {"int8-row": 256, "int4-group": 16, "mxfp4": 16, "nvfp4": 16}.get(name, 254)
    assert (len(weights), len(activations)) == (codes, codes)


@pytest.mark.parametrize(("weights", "activations"), [*PAIRS[:3], *PAIRS[4:8]])
def test_long_sums_fit_14_bits_in_any_order(weights, activations):
    subject = contracts.scaled_linear(lambda weight, _: lambda: weight, weights, activations, sizes={"N": 9, "K": 8192})
    scenario = next(one for one in scenarios_of(subject, Purpose.ANSWERS, 0, CPU) if one.name.endswith("sums"))
    weight, x = dense(scenario.build(CPU, lambda tensor: tensor)()).abs(), dense(scenario.draw(4).inputs[0]).abs()
    w_unit, x_unit = (side.where(side > 0, torch.inf).amin(dim=1, keepdim=True) for side in (weight, x))
    assert 2**11 < ((x / x_unit) @ (weight / w_unit).T).max() <= 2**14


def with_narrow_sums(bits, span):
    """Adds 32 columns at a time, cuts each sum to `bits`, and moves it to float32 after every `span` columns."""

    def prepare(weight, dtype):
        def layer(x):
            total = 0
            for a, b in zip(x.values.double().split(span, 1), weight.values.double().split(span, 1), strict=True):
                running = 0
                for step in zip(a.split(32, 1), b.split(32, 1), strict=True):
                    running = ((running + F.linear(*step)).view(torch.int64) & -1 << (53 - bits)).view(torch.float64)
                total = total + running.float()
            return (total * x.scales * weight.scales.T).to(dtype)

        return layer

    return prepare


@pytest.mark.parametrize(
    ("bits", "span", "width", "found"),
    [(14, 128, 1024, "128 columns"), (17, 512, 1024, "512 columns"), (14, 8192, 8192, "all of K")],
)
def test_the_accumulator_is_measured(bits, span, width, found):
    sizes = {"N": 2, "K": width, "rows": 129}
    measured = arithmetic_of(contracts.scaled_linear(with_narrow_sums(bits, span), "fp8-row", "fp8-row", sizes=sizes))
    assert (measured["accumulator"], measured["span of the accumulator"]) == (f"{bits} bits", found)


def test_13_bits_are_too_few():
    assert judged(contracts.scaled_linear(with_narrow_sums(13, 128), "fp8-row", "fp8-row", **SMALL)).status == "fail"


SCALINGS = {
    "after the sum": lambda x, w: F.linear(x.values.float(), w.values.float()) * x.scales * w.scales.T,
    "after the sum is rounded": lambda x, w: (
        F.linear(x.values.float(), w.values.float()).bfloat16() * x.scales * w.scales.T
    ),
    "after the sum, rounding between the two scales": lambda x, w: (
        F.linear(dense(x), w.values.float()).bfloat16() * w.scales.T
    ),
    "before the sum, rounding the weight": lambda x, w: F.linear(dense(x), dense(w, BF16)),
    "before the sum, rounding both operands": lambda x, w: F.linear(dense(x, BF16), dense(w, BF16)),
    "in another way": lambda x, w: F.linear(dense(x, BF16), dense(w)),
    "in ways that change with the sizes": lambda x, w: F.linear(
        dense(x), dense(w, BF16 if len(x.values) > 4 else FP32)
    ),
}


@pytest.mark.parametrize("way", SCALINGS)
def test_where_the_scales_go_in_is_measured(way):
    def prepare(weight, dtype):
        return lambda x: SCALINGS[way](x, weight).to(dtype)

    measured = arithmetic_of(contracts.scaled_linear(prepare, "fp8-row", "fp8-row", **SMALL))
    assert (measured["scaling"], measured["accumulator"]) == (way, "at least 24 bits")
    assert "span of the accumulator" not in measured


@pytest.mark.parametrize("flushed", ["results", "activations"])
@pytest.mark.parametrize(("weights", "activations"), [("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), ("int4-group", None)])
def test_what_becomes_of_subnormals_is_measured(flushed, weights, activations):
    def flush(what, values):
        return values * (values.abs() >= 2.0**-126) if what == flushed else values

    def prepare(weight, dtype):
        return lambda x: flush("results", F.linear(flush("activations", dense(x)), dense(weight))).to(dtype)

    measured = arithmetic_of(contracts.scaled_linear(prepare, weights, activations, **SMALL))
    for what in ("results", "activations"):
        assert measured[f"subnormal {what}"] == ("flushed to zero" if what == flushed else "kept")


def requantized(x, name):
    """Returns x after a round trip through a format, with scales from each block's largest magnitude."""
    form = FORMATS[name]
    scales = form.spread(next(iter(form.scale_rules.values()))(form.largest_in_blocks(x).clamp(min=1e-4)), x.shape)
    return (form.nearest(x / scales, "to even") * scales).float()


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-row", "fp8-group", "int8-row", "mxfp4"])
def test_a_layer_that_quantizes_x_passes_once_it_says_so(name):
    def prepare(*weight):
        return lambda x: F.linear(requantized(x, name), dense(int4_weight(*weight))).to(x.dtype)

    assert arithmetic_of(contracts.int4_linear(prepare, (128,), (BF16, FP16), quantizes_to=name, **SMALL))
    unstated = judged(contracts.int4_linear(prepare, (128,), **SMALL))
    assert unstated.status == "fail"
    assert "quantizes_to" in unstated.message or name == "mxfp4"  # whose errors are not small


@pytest.mark.parametrize(
    ("scale_dtype", "weights"),
    [(BF16, "fp8-block"), (FP16, "int8-row"), (BF16, "nvfp4"), (FP16, "nvfp4"), (FP8, "int4-group")],
)
def test_narrow_scales_pass_once_they_are_stated(scale_dtype, weights):
    def prepare(weight, dtype):
        narrow = Scaled(weight.values, (weight.scales * weight.global_scale).to(scale_dtype).float(), weight.block)
        rounded = dense(narrow).to(FP8 if scale_dtype is FP8 else FP32).float()
        return lambda x: F.linear(dense(x), rounded).to(dtype)

    assert arithmetic_of(contracts.scaled_linear(prepare, weights, "fp8-row", scale_dtype=scale_dtype, **SMALL))
    unstated = judged(contracts.scaled_linear(prepare, weights, "fp8-row", **SMALL))
    assert unstated.status == "fail"
    assert "scale_dtype" in unstated.message or scale_dtype is not BF16


@pytest.mark.parametrize(("weights", "activations"), [PAIRS[0], PAIRS[3], PAIRS[6]])
def test_rounded_partial_sums_pass_once_they_are_stated(weights, activations):
    def prepare(weight, dtype):
        parts = dense(weight).split(64, 1)
        return lambda x: sum(F.linear(*pair).to(dtype) for pair in zip(dense(x).split(64, 1), parts, strict=True))

    measured = arithmetic_of(contracts.scaled_linear(prepare, weights, activations, accumulate="bf16", **SMALL))
    assert measured.get("accumulator") == (None if weights == "int8-row" else "at most 8 bits")
    assert 'accumulate="bf16"' in judged(contracts.scaled_linear(prepare, weights, activations, **SMALL)).message


@pytest.mark.parametrize(("weights", "activations"), [PAIRS[0], PAIRS[1], PAIRS[5], PAIRS[7]])
@pytest.mark.parametrize(("sums", "status"), [(torch.float64, "pass"), (FP32, "fail")])
def test_an_order_of_summation_that_follows_the_batch_shows(weights, activations, sums, status):
    def prepare(weight, dtype):
        def layer(x):
            parts = (side.dequantize(sums).chunk(len(x.values), 1) for side in (x, weight))
            return sum(F.linear(*pair) for pair in zip(*parts, strict=True)).to(dtype)

        return layer

    options = {"sizes": {"N": 64, "K": 1024}, "max_rows": 9, "claims": {"batch-invariant"}}
    result = samebits.check(
        contracts.scaled_linear(prepare, weights, activations, **options), "cpu", case="batch-invariant"
    )
    assert result.checks["batch-invariant"].status == status


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": "fp8"}, "weights must be 'fp8-tensor' or"),
        ({"activations": "bf16"}, "activations must be"),
        ({"quantizes_to": "fp8-row"}, "activations=None"),
        ({"activations": None, "quantizes_to": "nvfp4"}, "quantizes_to must be"),
        ({"scale_dtype": torch.int8}, "scale_dtype must be"),
        ({"scale_dtype": FP8}, "only for weights='int4-group'"),
        ({"weights": "nvfp4", "scale_dtype": torch.float8_e8m0fnu}, "cannot hold"),
        ({"accumulate": "fp8"}, "accumulate must be"),
        ({"dtypes": (FP8,)}, "dtypes must be"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        contracts.scaled_linear(print, **options)


def test_a_kernel_that_supports_only_huge_sizes_gets_few_rows():
    subject = contracts.scaled_linear(print, sizes={"N": 16384, "K": 4096})
    assert max(scenario.max_rows for scenario in scenarios_of(subject, Purpose.ANSWERS, 0, CPU)) == 8


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-block", "nvfp4"])
def test_a_batch_that_repeats_rows_to_spare_the_oracle_has_the_right_answer(name, monkeypatch):
    monkeypatch.setattr("samebits.contracts._gemm.recipes._PRODUCTS_PER_ANSWER", 1)
    subject = contracts.scaled_linear(lambda weight, _: lambda: weight, name, name, sizes={"N": 9, "K": 161})
    scenario = next(scenarios_of(subject, Purpose.ANSWERS, 0, CPU))
    weight, case = scenario.build(CPU, lambda tensor: tensor)(), scenario.draw(130)
    assert case.answer.returned.equal(F.linear(dense(*case.inputs), dense(weight)).bfloat16())


@pytest.mark.parametrize("scale_dtype", [BF16, FP16, torch.float8_e8m0fnu], ids=str)
def test_the_stated_scale_dtype_holds_every_scale(scale_dtype):
    for name in ["fp8-group", "int8-row", "mxfp4", *["nvfp4"] * (scale_dtype.itemsize == 2)]:
        subject = contracts.scaled_linear(
            lambda weight, _: lambda: weight, name, name, scale_dtype=scale_dtype, **SMALL
        )
        for scenario in [one for purpose in Purpose for one in scenarios_of(subject, purpose, 0, CPU)]:
            for matrix in (scenario.build(CPU, lambda tensor: tensor)(), *scenario.draw(9).inputs):
                scales = matrix.scales * matrix.global_scale
                assert scales.to(scale_dtype).float().equal(scales), (name, scenario.name)


@pytest.mark.parametrize("make", [contracts.scaled_linear, contracts.int4_linear])
def test_some_problem_has_many_tiles_both_ways(make):
    planned = [one.planned for one in scenarios_of(make(print), Purpose.ANSWERS, 0, CPU)]
    assert any(problem.N > 3 * 256 and problem.rows[-1] > 16 * 128 for problem in planned)
