"""A formula's measured unit admits correct kernels, however they round, and no fault beyond rounding."""

import pytest
import torch
import torch.nn.functional as F

from subject_makers import judged

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
WEIGHT = (torch.randn(48, 2048, generator=torch.Generator().manual_seed(0)) / 45).bfloat16()
EXPERTS = (torch.randn(8, 64, generator=torch.Generator().manual_seed(1)) / 8).bfloat16()


def normal(width, dtype=BF16, gain=1):
    return lambda rows, generator: ((gain * torch.randn(rows, width, generator=generator)).to(dtype),)


def linear(x):
    return x @ WEIGHT.to(x).T


def norm(x, eps=1e-6):
    return x * (x.square().mean(dim=1, keepdim=True) + eps).rsqrt()


def in_float32(function):
    return lambda x, *others: function(x.float(), *others).to(x.dtype)


def rotary(x, positions, base=10000.0):
    wide = torch.float64 if x.dtype is torch.float64 else torch.float32
    angles = positions[:, None] * base ** -torch.linspace(0, 1, 32, dtype=wide)
    (left, right), cos, sin = x.chunk(2, dim=1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=1)


def with_positions(dtype):
    return lambda rows, g: (*normal(64, dtype)(rows, g), torch.randint(8192, (rows,), generator=g))


def route(x, k=2):
    top = (x @ EXPERTS.to(x).T).topk(k)
    return (EXPERTS.to(x)[top.indices] * top.values.softmax(dim=1)[..., None]).sum(dim=1), top.indices


def quantize(x, most=127, rounding=torch.round):
    scale = x.abs().amax(dim=1, keepdim=True) / most
    return rounding(x / scale), scale


def to_int8(**options):
    return lambda x: (lambda values, scale: (values.to(torch.int8), scale))(*quantize(x.float(), **options))


def to_fp8(most):
    return lambda x: quantize(x.float(), most, lambda values: values.to(FP8))


def masked(x, factor=1.0):
    return (x * factor).masked_fill(torch.arange(x.shape[1]) > 20, -1e9)


def with_an_outlier(rows, generator):
    (x,) = normal(1024)(rows, generator)
    return (x.index_fill(1, torch.tensor([7]), 2000),)


def gelu_by_tanh(x):
    return 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh())


def one_element_off(x):
    y = x * 2
    y[-1, y[-1].abs().argmax()] *= 1.05
    return y


def most_likely(x):
    return x.softmax(dim=1).topk(4).indices


def recurrence(x):
    state = x[:, :1]
    for step in x.split(1, dim=1):
        state = state * (1 - step * step) + step
    return state


CORRECT = {
    "a formula that overflows where the kernel does not": (
        lambda x: x.softmax(1),
        normal(1000, torch.float32),
        lambda x: x.exp() / x.exp().sum(1, True),
    ),
    "ties among probabilities that underflow": (lambda x: most_likely(x.float()), normal(64), most_likely),
    "a recurrence that scaling makes diverge": (recurrence, normal(12, gain=0.25), recurrence),
    "partial sums in bfloat16": (
        lambda x: sum(a @ b.T for a, b in zip(x.chunk(8, 1), WEIGHT.chunk(8, 1), strict=True)),
        normal(2048),
        linear,
    ),
    "float32 linear": (linear, normal(2048, torch.float32), linear),
    "a norm all in bfloat16": (norm, normal(256), norm),
    "a norm in float16": (in_float32(norm), normal(256, FP16), norm),
    "a softmax in bfloat16": (
        lambda x: (e := (x - x.amax(1, True)).exp()) / e.sum(1, True),
        normal(300, gain=4),
        lambda x: x.softmax(1),
    ),
    "gelu step by step": (gelu_by_tanh, normal(300, gain=2), lambda x: F.gelu(x, approximate="tanh")),
    "a product beyond float16": (lambda x: (x * x * x) / 4096, normal(64, FP16), lambda x: x * x * x / 4096),
    "rotary in bfloat16": (rotary, with_positions(BF16), rotary),
    "rotary with float32 angles": (rotary, with_positions(torch.float32), rotary),
    "routing with near-ties": (route, normal(64), route),
    "int8": (to_int8(), normal(128), quantize),
    "fp8": (to_fp8(448), normal(128), lambda x: quantize(x, 448, lambda values: values)),
    "a formula that returns fp8": (lambda x: x.to(FP8), normal(64), lambda x: x.to(FP8)),
    "a dict for a tuple": (lambda x: {"y": x * 2, "sum": x.sum(1)}, normal(64), lambda x: (x * 2, x.sum(1))),
    "complex": (torch.fft.rfft, normal(64, torch.float32), torch.fft.rfft),
}
BROKEN = {
    "a lost column": (lambda x: x[:, :-1] @ WEIGHT[:, :-1].T, normal(2048), linear),
    "float32 through float16": (lambda x: linear(x.half().float()), normal(2048, torch.float32), linear),
    "the epsilon outside the root": (
        in_float32(lambda x: x / (x.square().mean(1, True).sqrt() + 1e-6)),
        normal(256),
        norm,
    ),
    "squares in float16": (norm, normal(256, FP16), norm),
    "2% too large": (in_float32(lambda x: norm(x) * 1.02), normal(256), norm),
    "zeros for a softmax": (lambda x: x.softmax(1) * (len(x) < 5), normal(2048), lambda x: x.softmax(1)),
    "one element 5% off": (one_element_off, normal(512), lambda x: x * 2),
    "another base": (lambda x, at: rotary(x, at, 10001.0), with_positions(BF16), rotary),
    "one expert too many": (lambda x: (route(x, 3)[0], route(x)[1]), normal(64), route),
    "truncation": (to_int8(rounding=torch.trunc), normal(128), quantize),
    "another fp8 scale": (to_fp8(416), normal(128), lambda x: quantize(x, 448, lambda values: values)),
    "beside a mask": (lambda x: masked(x, 1.04), normal(64), masked),
    "beside an outlier": (
        lambda x: x * torch.where(torch.arange(1024) == 9, 1.1, 1).to(BF16),
        with_an_outlier,
        lambda x: x * 1,
    ),
    "another shape": (lambda x: x.sum(1, True), normal(64), lambda x: x.sum(1)),
    "low bits of a large integer": (
        lambda i: (i << 56) + 1,
        lambda rows, g: torch.randint(1, 99, (rows,), generator=g),
        lambda i: i << 56,
    ),
}


@pytest.mark.parametrize("name", [*CORRECT, *BROKEN])
def test_a_formula_tells_rounding_from_faults(name):
    function, inputs, formula = (CORRECT | BROKEN)[name]
    outcome = judged(function, inputs, formula=formula, case="formula").checks["formula"]
    assert outcome.status == ("pass" if name in CORRECT else "fail"), outcome
    assert outcome.facts["fault"] if name in BROKEN else outcome.facts["margin"]["share_of_limit"] <= 1


@pytest.mark.parametrize(
    ("function", "formula"),
    [(lambda x: (x * 1e5).sin(), lambda x: (x * 1e5).sin()), (lambda x: x * 2, lambda x: x * torch.nan)],
    ids=["chaotic", "NaN"],
)
def test_a_formula_that_would_pass_zeros_is_not_run(function, formula):
    result = judged(function, normal(64), formula=formula, case="formula")
    assert result.checks["formula"].status == "not-run"
    assert "zeros would pass" in str(result)
