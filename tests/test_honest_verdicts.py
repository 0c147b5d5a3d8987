"""No pass that was not earned, and no failure that is not the subject's."""

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import samebits
from samebits import Benchmark, InputError, KnownFailure, Subject
from samebits.core.verdict import Outcome
from samebits.harness import fences
from samebits.harness.discovery import benchmarks_in, subjects_in
from subject_makers import floats, judged, statuses, subject


def double(x):
    return x * 2


def test_values_that_nothing_was_held_against_are_incomplete():
    result = judged(lambda x: x.argmin(dim=1), behaviour_only=False)
    assert (result.verdict, statuses(result)) == ("incomplete", {"reference": "not-run"})
    assert "formula=lambda x: ..." in str(result)
    assert "behaviour_only=True" in str(result)


def test_behaviour_only_passes_and_says_so():
    result = judged(lambda x: x.argmin(dim=1), behaviour_only=True)
    assert result
    assert "values were not checked" in result.headline
    assert "passed: stays-in-bounds, repeatable," in str(result)
    with pytest.raises(InputError, match="contradicts"):
        subject(double, reference=double, behaviour_only=True)


def fixed_inputs(rows, generator):
    return (torch.arange(rows * 8.0).view(rows, 8),)


def ragged(rows, generator):
    return (torch.randn(int(torch.randint(1, 9, (), generator=generator)) * rows, generator=generator),)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda x: torch.full_like(x, torch.nan), {}, "NaN"),
        (lambda x: x / 0, {}, "infinite"),
        (lambda x: (-x.abs()).sqrt() * 3, {"reference": lambda x: (-x.abs()).sqrt() * 3}, "NaN"),
        (torch.zeros_like, {"claims": {"batch-invariant"}}, "same output"),
        (lambda x: x * 0, {"formula": lambda x: x * 0}, "same output"),
        (lambda x: torch.arange(24).repeat(len(x), 1), {}, "same output"),
        (torch.zeros_like, {"inputs": fixed_inputs}, "same output"),
        (torch.zeros_like, {"inputs": ragged}, "same output"),
        (lambda x: (x * torch.nan, x), {}, "all NaN"),
        (lambda x: x * (2 if len(x) < 3 else torch.nan), {}, "at 17 rows"),
        (lambda x: x.index_fill_(0, torch.tensor([0]), torch.nan), {"mutates": (0,)}, "NaN"),
        (lambda x: x.index_fill_(0, torch.tensor([0]), 0), {"mutates": (0,)}, "same output"),
        (lambda x: x[:, :0].clone(), {}, "empty"),
        (lambda x: f"error: {float(x.sum())}", {}, "no tensor"),
        (lambda x: None, {}, "mutates="),
        (lambda x: None, {"mutates": (0,)}, "changes no argument"),
        (lambda x: object(), {}, "cannot be compared"),
    ],
)
def test_outputs_that_show_nothing_never_pass(function, options, words):
    result = judged(function, **options)
    assert (result.verdict, words in str(result)) == ("incomplete", True), result
    assert "0 checks passed" in result.headline


def test_inputs_that_ignore_the_generator_can_still_pass():
    assert judged(double, fixed_inputs, reference=double)


def test_fencing_that_had_to_switch_off_is_not_a_pass():
    def shy(x):
        assert _get_current_dispatch_mode() is None
        return x * 2

    result = judged(shy, reference=double)
    assert statuses(result) == {"stays-in-bounds": "not-run"}
    assert "could not be watched" in str(result)


def test_guards_do_not_run_out_with_the_memory(monkeypatch):
    def overruns_a_temporary(x):
        ctypes.memset((first := x.clone()).data_ptr() + x.nbytes, 0, 1)
        del first
        return sum(x.clone() for _ in range(8))

    monkeypatch.setattr(fences, "_BYTES_BETWEEN_RELEASES", 1)
    assert statuses(judged(overruns_a_temporary, case="stays-in-bounds")) == {"stays-in-bounds": "fail"}


def test_subjects_are_found_in_containers_and_benchmarks():
    first, second, third, fourth = (subject(double) for _ in range(4))
    cycle = [first]
    cycle += [cycle, {"a:b": (second,)}]
    names = {
        "cycle": cycle,
        "timed": Benchmark(third, rows=[2]),
        "own": fourth,
        "again": [fourth],
        "__hidden": [subject(double)],
    }
    assert subjects_in(names) == {"cycle[0]": first, "cycle[2][a:b][0]": second, "timed": third, "own": fourth}
    assert {name.partition("-")[0] for name, _, _ in benchmarks_in(names, "cpu")} == subjects_in(names).keys()


def wrong_at(*sizes):
    return lambda x: x * (3 if len(x) in sizes else 2)


def refuses_17(x):
    if len(x) == 17:
        raise NotImplementedError("no tile for 17 rows")
    return x * 2


@pytest.mark.parametrize(
    ("function", "known", "status"),
    [
        (wrong_at(17), {"reference": "a tile's edge"}, "known-failure"),
        (wrong_at(17), {"reference/rows=17": "a tile's edge"}, "known-failure"),
        (wrong_at(15, 17), {"reference/rows=1?": "a tile's edge"}, "known-failure"),
        (wrong_at(17, 33), {"reference/rows=17": "a tile's edge"}, "fail"),
        (wrong_at(17), {"reference/rows=17": "a tile's edge", "reference/rows=33": "stale"}, "fail"),
        (wrong_at(*range(99)), {"reference": "1 ULP off at 17 rows"}, "not-run"),
        (refuses_17, {"reference": "it rounds"}, "fail"),
        (refuses_17, {"reference": KnownFailure("x", raises=RuntimeError)}, "fail"),
        (refuses_17, {"reference": KnownFailure("x", raises="NotImplementedError: no tile for 33")}, "fail"),
        (refuses_17, {"reference": KnownFailure("x", raises="NotImplementedError: no tile")}, "known-failure"),
        (refuses_17, {"*/rows=17": KnownFailure("x", raises=NotImplementedError)}, "known-failure"),
        (wrong_at(17), {"reference": KnownFailure("x", raises=NotImplementedError)}, "fail"),
        (
            lambda x: ctypes.string_at(8) if len(x) == 9 else x * 2,
            {"*/rows=9": KnownFailure("x", crash="SIGSEGV")},
            "known-failure",
        ),
    ],
)
def test_a_known_failure_excuses_only_what_it_names(function, known, status):
    assert (
        judged(function, reference=double, known_failures=known, case="reference").checks["reference"].status == status
    )


def test_a_typo_is_neither_a_refusal_nor_excused():
    result = judged(
        lambda x: x * 2 if x.is_contiguous() else undefined(x),  # noqa: F821
        reference=double, claims={"layout-invariant"}, known_failures={"layout-invariant": "it rounds differently"},
    )  # fmt: skip
    assert statuses(result) == {"sliced-inputs": "fail"}


def test_a_run_in_which_no_check_passed_is_incomplete():
    known = samebits.Result("check", "", [Outcome("a", "b", "known-failure")])
    assert known.verdict == "incomplete"


def needs_a_library(x):
    import absent_library

    return absent_library.run(x)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"function": lambda x: torch.empty(1 << 46)}, "out of memory"),
        ({"function": needs_a_library}, "absent_library"),
        ({"function": double, "reference": lambda x: x @ x}, "the reference gave no answer"),
        ({"function": double, "formula": lambda x: x @ torch.ones(24)}, "the formula gave no answer"),
        ({"function": double, "inputs": lambda rows, generator: 1 / 0}, "ZeroDivisionError"),
        ({"function": double, "mutates": (1,)}, "argument 1"),
        ({"function": lambda x: x > 0, "formula": torch.sigmoid}, "fractions"),
        (
            {"function": lambda x, out: out.copy_(x), "inputs": lambda rows, g: floats(rows, g) * 2, "mutates": (1,)},
            "share memory",
        ),
        ({"function": lambda x: x.to_dense(), "inputs": lambda rows, g: floats(rows, g)[0].to_sparse()}, "sparse"),
        ({"function": lambda x, it: x, "inputs": lambda rows, g: (*floats(rows, g), iter([1]))}, "iterator"),
        ({"function": lambda x: x.mul_(2), "reference": double, "mutates": (0,)}, "must write it"),
    ],
)
def test_what_is_not_the_subjects_fault_is_incomplete(options, words):
    result = judged(**options)
    assert (result.verdict, words in str(result)) == ("incomplete", True), result


class Tagged(torch.Tensor):
    pass


def tagged(rows, generator):
    x = floats(rows, generator)[0].as_subclass(Tagged)
    x.factor = 2
    return (x,)


def test_tensors_in_a_plain_object_count():
    def inputs(rows, generator):
        return *floats(rows, generator), SimpleNamespace(lengths=torch.rand(rows, generator=generator))

    assert statuses(judged(doubles_both, inputs)) == {"inputs-unchanged": "fail"}
    assert judged(doubles_both, inputs, formula=doubles_both, mutates=(1,))


def test_a_parameter_keeps_its_attributes():
    def inputs(rows, generator):
        weight = torch.nn.Parameter(floats(rows, generator)[0], requires_grad=False)
        weight.factor = 2
        return (weight,)

    assert judged(lambda x: x * x.factor, inputs, reference=double)


def test_a_tensor_subclass_is_judged():
    def scale(x):
        assert isinstance(x, Tagged)
        return x * x.factor

    assert judged(scale, tagged, reference=double)
    assert judged(scale, tagged, reference=lambda x: x * 3).verdict == "fail"


@pytest.mark.parametrize(
    ("make", "noise"),
    [
        (lambda: torch.Generator().manual_seed(1), lambda x, source: torch.rand(x.shape, generator=source)),
        (lambda: np.random.default_rng(1), lambda x, source: torch.tensor(source.random(x.shape))),
    ],
)
def test_a_generator_among_the_inputs_starts_every_call_alike(make, noise):
    result = judged(lambda x, source: x + noise(x, source), lambda rows, g: (*floats(rows, g), make()))
    assert result, result


def test_one_cause_is_one_failure():
    def raises(x):
        raise ValueError("not built")

    for result in (judged(raises), judged(lambda x: x + torch.rand(x.shape))):
        assert len(result.failures) == 1
        assert str(result).count("FAIL") == 1
        assert "the same cause stopped" in str(result)


def test_refused_inputs_are_named():
    def contiguous_only(x):
        assert x.is_contiguous(), "make it contiguous"
        return x * 2

    result = judged(contiguous_only, reference=double)
    assert result
    assert "refused, as it may: sliced-inputs/rows=1-input0-every-second-column and" in str(result)
    assert "make it contiguous" in result.checks["sliced-inputs"].facts["refusals"][0]["error"]


def test_a_view_that_is_misread_without_touching_a_gap_fails():
    def reads_columns_as_rows(x):
        is_transposed = x.t().is_contiguous() and x.storage_offset() == 0
        return 2 * (x.t().reshape(x.shape) if is_transposed else x)

    assert statuses(judged(reads_columns_as_rows, reference=double)) == {"sliced-inputs": "fail"}


@dataclass(frozen=True)
class Metadata:
    lengths: torch.Tensor


def with_metadata(rows, generator):
    return *floats(rows, generator), Metadata(torch.rand(rows, generator=generator))


def doubles_both(x, metadata):
    metadata.lengths.mul_(2)
    return x * 2


@pytest.mark.parametrize(
    ("options", "failing"),
    [
        ({"reference": lambda x, metadata: x * 2}, {"inputs-unchanged"}),
        ({"reference": doubles_both, "mutates": (1,)}, set()),
        ({"formula": doubles_both, "mutates": 1}, set()),
        ({"reference": lambda x, metadata: (metadata.lengths.mul_(3), x * 2)[1], "mutates": (1,)}, {"reference"}),
        ({"reference": doubles_both, "mutates": (0,)}, {"inputs-unchanged"}),
    ],
)
def test_tensors_in_a_dataclass_count(options, failing):
    assert statuses(judged(doubles_both, with_metadata, **options)).keys() == failing


def test_an_in_place_kernel_may_return_its_argument_or_nothing():
    def silent(x):
        x.mul_(2)

    for function, reference in ((silent, lambda x: x.add_(x)), (lambda x: x.mul_(2), silent)):
        assert judged(function, reference=reference, mutates=(0,), claims={"batch-invariant", "layout-invariant"})


def test_asking_pytest_for_a_gpu_that_is_not_there_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    test = samebits.tests_for(Subject(lambda device: double, floats, double), "cuda")
    (parameters,) = (mark.args[1] for mark in test.pytestmark if mark.name == "parametrize")
    assert parameters == ["device"]
    with pytest.raises(pytest.fail.Exception, match="no GPU"):
        test("device")
