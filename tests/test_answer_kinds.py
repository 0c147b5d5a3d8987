"""An answer between two others, a formula's explanation, and what a contract passes on to its subject."""

import pytest
import torch

import samebits
from samebits import Axis, Case, Contract, Recipe, answers
from samebits.harness.scenario import Purpose
from samebits.harness.user_scenario import scenarios_of


def contract_with(answer_of, shows_order=False, **fields):
    def draw(problem, rows, bits):
        x = bits.integers(1, 50, (rows, problem.K)).bfloat16()
        return Case((x,), answer_of(x))

    return Contract("toy", ["x"], [Recipe("any", draw, shows_order=shows_order)], axes={"K": Axis(2, 3)}, **fields)


@pytest.mark.parametrize(("shift", "is_right"), [(-3, False), (-2, True), (-1, True), (0, True), (1, False)])
def test_between_admits_both_ends_and_nothing_beyond(shift, is_right):
    contract = contract_with(lambda x: answers.Between(x, other=answers.Exact(x - 2)))
    result = samebits.check(contract(lambda x: x + shift, max_rows=2), "cpu", case="reference")
    assert result.checks["reference"].status == ("pass" if is_right else "fail")


def test_a_formula_explains_the_first_far_element():
    contract = contract_with(
        lambda x: answers.Formula(torch.clone, explain=lambda far, y: f"at {far.samples[0].index}")
    )
    (failure,) = samebits.check(contract(torch.neg, max_rows=2), "cpu", case="reference").failures
    assert "at (0, 0)" in failure.message


def test_padding_and_the_largest_sizes_reach_the_subject():
    subject = contract_with(lambda x: answers.Unchecked(), shows_order=True, padding_index=-1)(torch.clone)
    scenarios = scenarios_of(subject, Purpose.ORDER, 0, torch.device("cpu"))
    assert (subject.padding_index, max(one.draw(1).inputs[0].shape[1] for one in scenarios)) == (-1, 3)


@pytest.mark.parametrize(("below", "status"), [(20, "pass"), (99, "not-run")])
def test_masking_in_place_shows_something_unless_all_is_masked(below, status):
    contract = contract_with(lambda x: answers.Exact(x.masked_fill(x < below, -torch.inf)))
    subject = contract(lambda x: x.masked_fill_(x < below, -torch.inf), mutates=(0,), max_rows=17)
    assert samebits.check(subject, "cpu", case="reference").checks["reference"].status == status
