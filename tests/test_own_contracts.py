"""samebits.Contract, its planner and its answers, and adapters."""

import re
from fractions import Fraction

import pytest
import torch

import samebits
from commands import ROOT
from samebits import (
    Adapter,
    Argument,
    Axis,
    Benchmark,
    Case,
    Contract,
    InputError,
    Recipe,
    UpstreamFailure,
    answers,
    contracts,
)
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers.exact import rounded_once
from samebits.harness.benchmark import Setup
from samebits.harness.scenario import Purpose
from samebits.harness.user_scenario import scenarios_of
from samebits.harness.values import Fault
from subject_makers import statuses, subject

CPU = torch.device("cpu")


def contract_with(answer_of, arguments=("x",)):
    def draw(problem, rows, bits):
        x = bits.uniform((rows, problem.K), torch.bfloat16)
        return Case((x,), answer_of(x))

    return Contract("toy", arguments, [Recipe("random", draw)], axes={"K": Axis(16, 64)})


def checked(contract, kernel, case=None, **options):
    return samebits.check(contract(kernel, max_rows=17, **options), "cpu", case=case)


def test_the_docs_show_the_example_that_ci_runs():
    example = (ROOT / "examples/own_contract.py").read_text()
    assert example[example.index("import torch") :] in (ROOT / "docs/writing-a-contract.md").read_text()
    assert len(example.splitlines()) < 60


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_rounding_once_is_that_of_rational_arithmetic(dtype):
    step = torch.finfo(dtype).eps
    ties = (1 + step * (torch.arange(6, dtype=torch.float64) + 0.5))[:, None]
    values = (ties + torch.tensor([-(2.0**-40), 0, 2.0**-40], dtype=torch.float64)).flatten()
    expected = [float(round(Fraction(value) / Fraction(step)) * Fraction(step)) for value in values.tolist()]
    assert rounded_once(values, dtype).tolist() == expected
    assert rounded_once(-values, dtype).tolist() == [-value for value in expected]


@pytest.mark.parametrize(
    ("hair", "error", "verdict"), [(0, 0, "pass"), (2**-12, 2**-13, "pass"), (2**-12, 2**-10, "fail")]
)
def test_correctly_rounded_allows_either_neighbour_only_near_a_tie(hair, error, verdict):
    third = contract_with(lambda x: answers.CorrectlyRounded(x.double() / 3.1, hair=hair))
    result = checked(third, lambda x: rounded_once(x.double() / 3.1 * (1 + error), torch.bfloat16), "reference")
    assert result.checks["reference"].status == verdict


def once(x):
    return (x.float() * 1.25 * 1.75).bfloat16()


def stepwise(x):
    return x * 1.25 * 1.75


def test_one_of_several_conventions_must_be_kept_and_is_named():
    either = contract_with(
        lambda x: answers.OneOf("rounding", {"once": answers.Exact(once(x)), "stepwise": answers.Exact(stepwise(x))})
    )
    result = checked(either, stepwise)
    assert result
    assert "rounding: stepwise" in str(result)
    assert "in earlier cases" in str(checked(either, lambda x: (once if len(x) < 16 else stepwise)(x), "reference"))
    assert "no rounding fits" in str(checked(either, lambda x: x * 2, "reference"))


def test_wrong_values_are_one_failure():
    result = checked(contract_with(lambda x: answers.Exact(x * 2)), lambda x: x * 3, claims={"batch-invariant"})
    assert statuses(result) == {"reference": "fail"}


def test_every_check_uses_the_answers():
    doubling = contract_with(lambda x: answers.Exact(x * 2))
    for check in ("repeatable", "history-independent", "outputs-survive", "sliced-inputs", "no-unwritten-reads"):
        assert "the answer is wrong" in str(checked(doubling, lambda x: x * 3, check))


def test_written_arguments():
    def silent(x):
        x.mul_(2)

    in_place = contract_with(lambda x: answers.Exact(written={"x": x * 2}), [Argument("x", written=True)])
    assert checked(in_place, silent)
    assert checked(in_place, lambda x: x * 2).verdict == "fail"
    returning = contract_with(lambda x: answers.Exact(x * 2))
    assert checked(returning, silent, mutates=(0,))
    assert checked(returning, lambda x: x.mul_(4) / 2, mutates=(0,))
    assert statuses(checked(returning, lambda x: x.mul_(2))) == {"inputs-unchanged": "fail"}


def test_a_formula_in_a_contract_lets_the_kernel_overwrite_what_it_says():
    assert checked(contract_with(lambda x: answers.Formula(lambda x: x * 2)), lambda x: x.mul_(4) / 2, mutates=(0,))


@pytest.mark.parametrize(
    ("answer_of", "arguments"),
    [
        (lambda x: answers.Satisfies(lambda y: torch.equal(y, x * 2)), ["x"]),
        (lambda x: answers.Exact(x * 2), [Argument("x", written=True)]),
    ],
    ids=["a rule that gives a bool", "a written argument with no answer"],
)
def test_an_answer_that_is_stated_wrongly_passes_nothing(answer_of, arguments):
    result = checked(contract_with(answer_of, arguments), lambda x: x * 2, "reference")
    assert result.checks["reference"].status == "not-run"


def test_a_short_list_of_sizes_is_tried_whole():
    listed = (896, 1536, 2048, 3072, 3584)
    assert {
        one.planned.K
        for one in scenarios_of(contracts.int4_linear(print, sizes={"K": listed}), Purpose.ANSWERS, 0, CPU)
    } == {*listed}


def test_a_contract_that_holds_nothing_against_the_kernel_passes_none():
    assert statuses(checked(contract_with(lambda x: answers.Unchecked()), lambda x: x * 2)) == {"reference": "not-run"}


@pytest.mark.parametrize(("chance", "status"), [(0.25, "pass"), (0.31, "fail")])
def test_a_distribution(chance, status):
    def draw(problem, rows, bits):
        def sample(call):
            return (Seeded(call).uniform((4096,), torch.float32),), lambda heads: heads.long()

        return Case(sample(-1)[0], answers.Distribution(torch.tensor([0.75, 0.25]), sample, bias=0.05))

    coin = Contract("coin", ["uniforms"], [Recipe("", draw)], variants=[{"rows": 2}])
    assert checked(coin, lambda uniforms: uniforms.abs() < chance, "reference").checks["reference"].status == status


@pytest.mark.parametrize(
    ("make", "axis"),
    [
        (contracts.int4_linear, "K"), (contracts.int4_dequantize, "K"), (contracts.fused_shards, "K"),
        (contracts.fp8_lookup, "width"), (contracts.draft_selector, "V"), (contracts.rejection_sampler, "V"),
    ],
)  # fmt: skip
def test_every_contract_keeps_to_the_sizes_that_a_kernel_supports(make, axis):
    told = make(print, multiple_of={axis: 128, "rows": 8}, max_rows=100)
    listed = make(print, sizes={axis: range(256, 1025, 256)})
    for purpose in Purpose:
        for scenario in scenarios_of(told, purpose, 0, CPU):
            assert scenario.planned.fields[axis] % 128 == 0
            assert all(
                rows % 8 == 0 and rows <= 96 for rows in [*scenario.planned.rows, *scenario.within([1, 17, 999])]
            )
        assert {one.planned.fields[axis] for one in scenarios_of(listed, purpose, 0, CPU)} <= {256, 512, 768, 1024}


def test_a_decoder_that_takes_only_whole_tiles_passes():
    def decode(weight):
        assert (weight.shape[0] % 16, weight.shape[1] % 64) == (0, 0)
        return weight.dequantize()

    options = {"group_sizes": [32], "dtypes": [torch.bfloat16], "max_rows": 64, "claims": {"batch-invariant"}}
    result = samebits.check(contracts.int4_dequantize(decode, multiple_of=(16, 64), **options), "cpu")
    assert result, result


def test_settings_that_a_kernel_lacks_are_left_out():
    hashes = contracts.ngram_ids(print, sizes={"order": 3})
    assert {one.planned.order for one in scenarios_of(hashes, Purpose.ANSWERS, 0, CPU)} == {3}
    with pytest.raises(InputError, match="no problem"):
        contracts.ngram_ids(print, sizes={"order": 9})
    with pytest.raises(InputError, match="among rows, N, K"):
        contracts.int4_linear(print, sizes={"M": 3})


def test_the_planner_meets_both_sides_of_the_tile_and_the_largest_sizes():
    planned = [one.planned for one in scenarios_of(contracts.int4_linear(print, (64,)), Purpose.ANSWERS, 0, CPU)]
    assert {1, 63, 64, 65, 191, 4095, 4096, 4097, 28672} <= {problem.K for problem in planned}
    assert {1, 511, 513, 65537} <= {problem.N for problem in planned}
    assert {*range(1, 67), 8191, 8193} <= {rows for problem in planned for rows in problem.rows}


@pytest.mark.parametrize(
    ("options", "is_right"),
    [
        ({"formula": lambda x: x.mul_(2)}, True),
        ({"formula": lambda x: x.mul_(2.1)}, False),
        ({"reference": lambda x: x.mul_(2)}, True),
    ],
)
def test_a_benchmark_uses_the_answers_of_an_in_place_kernel(options, is_right):
    setup = Setup(Benchmark(subject(lambda x: x.mul_(2), mutates=(0,), **options)), 4, CPU)
    setup.subject(), setup.subject()
    try:
        setup.require_right_output()
    except Fault:
        assert not is_right
    else:
        assert is_right


def test_an_adapter_knows_its_scope_and_its_failures_by_release():
    doubling = contract_with(lambda x: answers.Exact(x * 2))
    failures = [
        UpstreamFailure("reference", "torch>=2", "today's"),
        UpstreamFailure("repeatable", "torch<2", "long mended"),
        UpstreamFailure("sliced-inputs", "torch>=2", "only there", devices=["cuda"]),
    ]
    adapter = Adapter(doubling, print, requires=["torch>=2"], supports={"max_rows": 9}, known_failures=failures)
    assert adapter.why_outside_scope("cpu") is None
    assert adapter.subject_on("cpu").max_rows == 9
    ((key, known),) = adapter.subject_on("cpu").known_failures.items()
    assert key == "reference"
    assert re.fullmatch(r"torch 2\S+: today's", known.reason)
    for options, reason in (
        ({"requires": "absent-library"}, "absent-library is not installed"),
        ({"requires": ["torch<2"]}, "it needs torch<2"),
        ({"devices": ["cuda"]}, "it needs a GPU"),
    ):
        assert Adapter(doubling, print, **options).why_outside_scope("cpu").startswith(reason)


def test_a_contract_fits_sizes_that_do_not_go_together():
    contract = Contract(
        "toy",
        ["x"],
        [Recipe("none", lambda problem, rows, bits: None)],
        axes={"k": Axis(2, 65), "E": Axis(4, 65)},
        fitted=lambda fields, nearest: fields | {"E": nearest("E", max(fields["E"], fields["k"]))},
    )
    planned = [one.planned for one in scenarios_of(contract(abs, multiple_of={"E": 4}), Purpose.ANSWERS, 0, CPU)]
    assert {problem.k for problem in planned} >= {1, 65}
    assert all(problem.k <= problem.E and problem.E % 4 == 0 for problem in planned)
