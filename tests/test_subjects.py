import ctypes
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits import InputError, Subject
from samebits.harness.checks.catalogue import CHECKS
from samebits.harness.judge import Judge
from samebits.jobs.check.targets import subjects_of
from samebits.jobs.suites.shipped import FAULTS, controls, is_caught


def floats(rows, generator):
    return (torch.randn(rows, 24, generator=generator),)


def subject(function, inputs=floats, **options):
    unchecked = not options.keys() & {"reference", "formula"}
    return Subject(lambda device: function, inputs, **{"max_rows": 129, "behaviour_only": unchecked} | options)


def failed(subject, **options):
    return {outcome.name for outcome in samebits.check(subject, "cpu", **options).failures}


def test_every_check_and_every_planted_fault_has_a_control():
    assert {control.check for control in controls()} == {check.name for check in CHECKS}
    planted = {(file.stem, name) for file in FAULTS.glob("*.py") for name in subjects_of(str(file))}
    assert planted == {(control.topic, control.name) for control in controls()}


@pytest.mark.parametrize("seed", [1, 2])
def test_the_planted_faults_are_caught_under_other_seeds(seed):
    for control in controls():
        if not control.needs_gpu:
            (outcome,) = Judge(control.subject, control.assignment("cpu", seed)).outcomes()
            assert is_caught(outcome), outcome


def test_a_pass_is_true_and_lists_its_checks():
    result = samebits.check(subject(torch.tanh, reference=torch.tanh, claims={"graph"}), "cpu")
    assert result
    assert result.verdict == "pass"
    assert len(result.checks) == 8
    assert "leaves out any graph claim" in result.headline


def test_a_failure_names_the_smallest_case_and_that_case_fails_alone():
    wrong_from_17 = subject(lambda x: x * (2 if len(x) < 17 else 2.0000002), reference=lambda x: x * 2)
    result = samebits.check(wrong_from_17, "cpu")
    (failure,) = result.failures
    assert not result
    assert failure.facts["case"] == "reference/rows=17"
    assert "ULP apart" in failure.message
    assert "case='reference/rows=17'" in failure.rerun
    assert failed(wrong_from_17, case="reference/rows=17") == {"reference"}
    assert samebits.check(wrong_from_17, "cpu", case="reference/rows=1").verdict == "incomplete"


def test_a_failure_that_needs_earlier_calls_reruns_them():
    def build(device):
        calls = itertools.count()
        return lambda x: x + (next(calls) == 5)

    late = Subject(build, floats, reference=lambda x: x + 0)
    (failure,) = samebits.check(late, "cpu", case="reference").failures
    assert "case='reference')" in failure.rerun


@pytest.mark.parametrize(
    ("known", "verdict", "words"),
    [
        ({"reference": "rounds twice"}, "pass", "1 known to fail"),
        ({"reference": "rounds twice", "repeatable": "races"}, "fail", "stale"),
        ({"reference": "rounds twice", "repeatible": "races"}, "fail", "not among"),
        ({"reference": "rounds twice", "compile": "not claimed"}, "fail", "not among"),
    ],
)
def test_known_failures(known, verdict, words):
    result = samebits.check(subject(lambda x: x.sin() + (len(x) > 8), reference=torch.sin, known_failures=known), "cpu")
    assert result.verdict == verdict
    assert words in str(result)


def overrun(tensor, at):
    ctypes.memset(tensor.data_ptr() + at, 0, 1)
    return tensor


@torch.library.custom_op("samebits_tests::overruns", mutates_args=())
def overruns_in_an_op(x: torch.Tensor) -> torch.Tensor:
    return overrun(torch.empty_like(x).copy_(x), x.nbytes)


def with_numpy_garbage(x):
    out = np.empty((len(x), 4096), np.float32)
    out[:, 1:] = 0
    return out


def ring_of_outputs(device):
    ring = itertools.cycle([torch.empty(129, 24) for _ in range(32)])
    return lambda x: next(ring)[: len(x)].copy_(x)


def latches_its_first_scale(device):
    scales = []
    return lambda x: x * (scales.append(x.abs().max()) or scales[0])


def unwritten_since_build(device):
    bias = torch.empty(24)
    return lambda x: x + bias


@pytest.mark.parametrize(
    ("broken", "check"),
    [
        (subject(lambda x: overrun(x, -1) * 2), "stays-in-bounds"),
        (subject(lambda x: overrun(x.clone(), x.nbytes + 100)), "stays-in-bounds"),
        (subject(overruns_in_an_op), "stays-in-bounds"),
        (subject(with_numpy_garbage), "no-unwritten-reads"),
        (Subject(unwritten_since_build, floats), "no-unwritten-reads"),
        (subject(lambda x: F.dropout(x, 0.5)), "repeatable"),
        (subject(lambda x: x.t_() * 2), "inputs-unchanged"),
        (Subject(ring_of_outputs, floats, max_rows=129), "outputs-survive"),
        (Subject(latches_its_first_scale, floats), "history-independent"),
        (subject(lambda x: x.as_strided(x.shape, x.stride(), 0) * 2), "sliced-inputs"),
        (subject(lambda x: x / x.abs().max(), claims={"batch-invariant"}), "batch-invariant"),
        (subject(lambda x: x.view(-1) * 2, claims={"layout-invariant"}), "layout-invariant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_beyond_the_planted_ones(broken, check):
    assert failed(broken, case=check) == {check}


def grows_its_scratch(device):
    scratch = torch.empty(8)
    return lambda x: torch.mul(x, 2, out=scratch.resize_(x.shape)).clone()


def refuses_views(x):
    assert x.is_contiguous()
    assert x.storage_offset() == 0
    return x.as_strided((x.numel(),), (1,), 0) * 2


def probabilities(rows, generator):
    return torch.rand(rows, 24, generator=generator)


def log_of_probabilities(p):
    assert p.max() <= 1
    return p.log()


def mixed_arguments(rows, generator):
    ids = torch.randint(5, 50, (2, rows), generator=generator)
    return ids, {"table": torch.randn(50, 8, generator=generator).t().contiguous().t()}, 3


@pytest.mark.parametrize(
    "sound",
    [
        subject(lambda x: x[:, :3]),
        subject(refuses_views),
        subject(log_of_probabilities, probabilities),
        subject(
            lambda ids, weights, by: {"rows": weights["table"][ids] * by}, mixed_arguments, claims="batch-invariant"
        ),
        subject(lambda x: (x.numpy().max(axis=1), len(x))),
        subject(lambda x: x.float(), lambda rows, generator: floats(rows, generator)[0].to(torch.float8_e4m3fn)),
        Subject(grows_its_scratch, floats, reference=lambda x: x * 2),
        Subject(lambda device: torch.tensor(np.random.default_rng().random(24)).mul, floats, behaviour_only=True),
    ],
    ids=["view", "refusal", "domain", "mixed", "numpy", "fp8", "resize", "unseeded"],
)
def test_unusual_but_correct_code_passes(sound):
    result = samebits.check(sound, "cpu")
    assert result, result


def test_a_claim_that_cannot_be_tested_is_not_passed():
    fixed = subject(torch.relu, lambda rows, generator: floats(4, generator), claims={"batch-invariant"})
    assert samebits.check(fixed, "cpu").verdict == "incomplete"


def test_checking_leaves_the_callers_generators_alone():
    before = torch.get_rng_state()
    samebits.check(Subject(lambda device: torch.nn.Linear(24, 4), floats), "cpu", case="repeatable")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"claims": {"fast"}}, "no claim 'fast'"), ({"reference": 3}, "function"), ({"known_failures": ["a"]}, "map")],
)
def test_a_bad_description_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        subject(torch.relu, **options)
