"""A subject that uses torch.compile is judged compiled at every size, and never by its eager fallback."""

import pytest
import torch

from subject_makers import judged

FOR_EACH_SIZE = {"dynamic": False, "backend": "eager"}


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def double(x):
    return x * 2


def miscompiling_12_rows(graph, example_inputs):
    return lambda *inputs: [output + (len(output) == 12) for output in graph(*inputs)]


def reference_check(function):
    return judged(function, case="reference", reference=lambda x: x + x, max_rows=12).checks["reference"]


def test_a_miscompiled_size_past_the_recompile_limit_is_caught():
    limit = torch.compiler.config.recompile_limit
    outcome = reference_check(torch.compile(double, dynamic=False, backend=miscompiling_12_rows))
    assert (outcome.status, outcome.facts["case"]) == ("fail", "reference/rows=12")
    assert torch.compiler.config.recompile_limit == limit < 12


def test_it_is_caught_after_a_warm_up_that_reached_the_limit():
    compiled = torch.compile(double, dynamic=False, backend=miscompiling_12_rows)
    for width in range(1, 10):
        compiled(torch.ones(2, width))
    assert reference_check(compiled).status == "fail"


def test_a_full_graph_is_not_accused_of_reaching_the_limit():
    assert reference_check(torch.compile(double, fullgraph=True, **FOR_EACH_SIZE)).status == "pass"


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_limit_that_the_subject_sets_itself_leaves_the_check_not_run(fullgraph):
    compiled = torch.compile(double, fullgraph=fullgraph, **FOR_EACH_SIZE)
    outcome = reference_check(torch.compiler.config.patch(recompile_limit=2)(compiled))
    assert outcome.status == "not-run"
    assert "reached a recompile limit" in outcome.message
