"""Negative controls: each planted fault must be caught, on this device and in this run."""

import pytest
import torch

from samebits.jobs.check.isolation import judge_apart
from samebits.jobs.suites.shipped import controls, is_caught

CASES = [
    pytest.param(device, control, marks=marker, id=f"{device}-{control.topic}-{control.name}")
    for device, marker in (("cpu", pytest.mark.cpu), ("cuda", pytest.mark.gpu))
    for control in controls()
    if device == "cuda" or not control.needs_gpu
]


@pytest.fixture(scope="module")
def judgements(request):
    """All the selected faults share one worker, which runs ahead while their tests collect its reports."""
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]
    assignments = [case["control"].assignment(case["device"]) for case in selected if is_present(case["device"])]
    pending, received = judge_apart(assignments, timeout=300, shared=True), {}

    def of(assignment):
        while assignment not in received:
            judgement = next(pending)
            received[judgement.assignment] = judgement
        return received[assignment]

    yield of
    pending.close()


def is_present(device):
    return device == "cpu" or torch.cuda.is_available()


@pytest.mark.parametrize(("device", "control"), CASES)
def test_caught(device, control, judgements, record):
    (outcome,) = judgements(control.assignment(device)).outcomes
    assert is_caught(outcome), f"{control.name} was not caught by {control.check}:\n{outcome}"
    record(fault=f"{control.topic}.{control.name}", caught_by=control.check, case=outcome.facts["case"])
