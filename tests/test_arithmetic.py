"""What a receipt says of a kernel's arithmetic, held against kernels whose arithmetic is known."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import samebits
from in_process import samebits as command
from samebits import Result, contracts
from samebits.core.verdict import Outcome
from samebits.jobs.card.job import arithmetic_by_kernel
from samebits.jobs.receipt.writer import ReceiptWriter

TINY = 2.0**-126


def narrowed(values, added=None):
    """Rounds float32 to bfloat16 by adding to its bits, as kernels do by hand."""
    if added is None:
        return values.bfloat16()
    return ((values.view(torch.int32) + added) >> 16).short().view(torch.bfloat16)


def norm(load, store, x, weight, eps):
    x = load(x)
    return store(x * (x.square().mean(dim=1, keepdim=True) + eps).rsqrt() * load(weight))


def activate(load, store, gate, up):
    return store(F.silu(load(gate)) * load(up))


def rotate(load, store, x, positions, cos, sin):
    c, s = load(cos)[positions, None], load(sin)[positions, None]
    first, second, rest = load(x).tensor_split([c.shape[2], 2 * c.shape[2]], dim=2)
    return store(torch.cat([first * c - second * s, second * c + first * s, rest], dim=2))


def flushed(values):
    return values.float().masked_fill(values.abs() < TINY, 0)


def measured(subject, case="reference"):
    result = samebits.check(subject, "cpu", case=case)
    assert result.checks["reference"].status == "pass", result
    return result.facts["arithmetic"]["subject"]


@pytest.mark.parametrize(
    ("contract", "kernel", "problem"),
    [
        (contracts.rms_norm, norm, "bf16-K128-rows"),
        (contracts.gated_activation, activate, "bf16-silu-K128-rows"),
        (contracts.rotary, rotate, "bf16-halves-H4-D32-partial"),
    ],
    ids=["norm", "activation", "rotary"],
)
@pytest.mark.parametrize(
    ("question", "answer", "load", "store"),
    [
        ("ties", "to even", torch.Tensor.float, narrowed),
        ("ties", "away from zero", torch.Tensor.float, partial(narrowed, added=0x8000)),
        ("ties", "toward zero", torch.Tensor.float, partial(narrowed, added=0x7FFF)),
        ("ties", "in no fixed way", torch.Tensor.float, lambda y: narrowed(y, 0x7FFF + (y > 0).int())),
        ("subnormals", "kept", torch.Tensor.float, narrowed),
        ("subnormals", "flushed in inputs", flushed, narrowed),
        ("subnormals", "flushed in results", torch.Tensor.float, lambda y: narrowed(flushed(y))),
        ("subnormals", "flushed in inputs and results", flushed, lambda y: narrowed(flushed(y))),
    ],
)
def test_ties_and_subnormals_are_named(contract, kernel, problem, question, answer, load, store):
    subject = contract(partial(kernel, load, store))
    assert measured(subject, f"reference/{problem}/{question}")[f"{question} in bfloat16"] == answer


def test_a_kernel_that_flushes_and_rounds_ties_away_is_correct():
    kernel = partial(activate, flushed, lambda y: narrowed(flushed(y), 0x8000))
    assert measured(contracts.gated_activation(kernel, sizes={"K": 8192}, max_rows=2)) == {
        "rounding": "once",
        "ties in bfloat16": "away from zero",
        "subnormals in bfloat16": "flushed in inputs and results",
    }


@pytest.mark.parametrize(
    ("dtype", "load"),
    [
        (torch.bfloat16, lambda x: x.float().where(x.abs() >= TINY, x.sign() * TINY)),
        (torch.float16, lambda x: x.float().masked_fill(x.abs() < 2.0**-14, 0)),
    ],
    ids=["raised-to-normal", "float16-flushed"],
)
def test_any_other_treatment_of_subnormals_fails(dtype, load):
    subject = contracts.rms_norm(partial(norm, load, lambda y: y.to(dtype)), dtypes=[dtype])
    case = f"reference/{'fp16' if dtype is torch.float16 else 'bf16'}-K128-rows/subnormals"
    assert samebits.check(subject, "cpu", case=case).verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kept", [19, 21])
def test_the_bits_of_a_sum_of_squares_are_found(kept, dtype):
    def with_a_short_sum(x, weight, eps):
        mantissa, exponent = x.double().square().sum(dim=1, keepdim=True).frexp()
        total = ((mantissa * 2**kept).round() / 2**kept).ldexp(exponent)
        return (x * (total / x.shape[1] + eps).rsqrt() * weight).to(dtype)

    found = measured(contracts.rms_norm(with_a_short_sum, dtypes=[dtype], sizes={"K": 100}, max_rows=33))
    assert found["sum of squares"] in [f"right to {bits} bits" for bits in (kept - 1, kept)]


def in_place(kernel, position):
    def call(*inputs):
        inputs[position].copy_(kernel(torch.Tensor.float, narrowed, *inputs))

    return call


def quantize_through_x(x):
    scales = x.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-10) / 127
    return x.copy_((x / scales).round()).to(torch.int8), scales


@pytest.mark.parametrize(
    "subject",
    [
        contracts.rms_norm(in_place(norm, 0), mutates=(0,), sizes={"K": 64}, max_rows=33),
        contracts.gated_activation(in_place(activate, 1), mutates=(1,), sizes={"K": 8192}, max_rows=2),
        contracts.rotary(in_place(rotate, 0), mutates=(0,), sizes={"H": 1, "D": 8}, max_rows=3),
        contracts.quantize(quantize_through_x, "int8-row", mutates=(0,), sizes={"K": 8192}, max_rows=2),
    ],
    ids=["norm", "activation", "rotary", "quantizer"],
)
def test_a_kernel_that_works_in_place_is_measured_too(subject):
    assert "to even" in measured(subject).values()


def test_check_shows_the_arithmetic_and_compare_its_change(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, samebits\n"
        "def normalize(x, weight, eps):\n"
        "    return torch.rms_norm(x, weight.shape, weight, eps)\n"
        "norm = samebits.contracts.rms_norm(normalize, sizes={'K': 64}, max_rows=33)\n"
    )
    run = command(tmp_path, "check", "mine.py", "--device", "cpu", "--case", "reference")
    assert "\n  rounding: once\n  ties in bfloat16: to even\n  subnormals in bfloat16: kept\n" in run.output
    receipt = run.receipt
    assert receipt["arithmetic"]["norm"]["rounding"] == "once"
    assert "rounding: <b>once</b>" in (run.folder / "report.html").read_text()

    run.folder.rename(tmp_path / "before")
    receipt["arithmetic"]["norm"]["rounding"] = "stepwise"
    for name, processor in (("after", receipt["machine"]["processor"]), ("elsewhere", "another")):
        receipt["machine"]["processor"] = processor
        (tmp_path / name).mkdir()
        (tmp_path / name / "receipt.json").write_text(json.dumps(receipt))
    changed = command(tmp_path, "compare", "before", "after").output
    assert "FAIL comparison: norm: same arithmetic" in changed
    assert "rounding is 'once': before\n  rounding is 'stepwise': after" in changed
    unlike = command(tmp_path, "compare", "before", "elsewhere").output
    assert "PASS comparison: norm: same arithmetic" in unlike
    assert "its arithmetic differs between unlike devices" in unlike


def test_card_keeps_the_last_word_on_each_kernel_of_a_library(tmp_path):
    def outcome(rules, **facts):
        return Outcome("subjects", str(rules), "pass", facts={"conventions": {"scale": rules}, **facts})

    outcomes = [
        outcome(["amax / 127", "amax / 127.5"], kernel="vllm:int8 on cuda"),
        outcome(["amax / 127"], kernel="vllm:int8 on cuda"),
        outcome(["floor"]),
    ]
    ReceiptWriter(tmp_path).end(Result("card", "gpu", outcomes, facts={"arithmetic": arithmetic_by_kernel(outcomes)}))
    stored = json.loads((tmp_path / "receipt.json").read_text())
    assert stored["arithmetic"] == {"vllm:int8 on cuda": {"scale": "amax / 127"}}
