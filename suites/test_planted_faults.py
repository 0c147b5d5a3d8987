"""Negative controls: each planted fault must be caught, on this device and in this run."""

import pytest
import torch

from samebits.jobs.check.isolation import judge_in_turn, with_dynamo
from samebits.jobs.check.launch import start_server
from samebits.jobs.suites.shipped import controls, is_caught

CASES = [
    pytest.param(
        device, control, marks=[marker, pytest.mark.spread("faults", control.topic)],
        id=f"{device}-{control.topic}-{control.name}",
    )
    for device, marker in (("cpu", pytest.mark.cpu), ("cuda", pytest.mark.gpu))
    for control in controls()
    if device == "cuda" or not control.needs_gpu
]  # fmt: skip


@pytest.fixture(scope="session")
def server():
    with start_server() as bare, with_dynamo(bare, controls()[0].assignment("cpu")) as warm:
        yield warm


@pytest.fixture(scope="module")
def judgements(request, server):
    """The selected faults of a topic share one worker, which runs ahead while their tests collect its reports."""
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]
    assignments = [case["control"].assignment(case["device"]) for case in selected if is_present(case["device"])]
    workers, received = {}, {}

    def of(wanted):
        if (topic := wanted.file) not in workers:
            workers[topic] = judge_in_turn(server, [one for one in assignments if one.file == topic], timeout=300)
        while wanted not in received:
            judgement = next(workers[topic])
            received[judgement.assignment] = judgement
        if received.keys() >= {one for one in assignments if one.file == topic}:
            workers[topic].close()
        return received[wanted]

    yield of
    for worker in workers.values():
        worker.close()


def is_present(device):
    return device == "cpu" or torch.cuda.is_available()


@pytest.mark.parametrize(("device", "control"), CASES)
def test_caught(device, control, judgements, record):
    (outcome,) = judgements(control.assignment(device)).outcomes
    assert is_caught(outcome), f"{control.name} was not caught by {control.check}:\n{outcome}"
    record(fault=f"{control.topic}.{control.name}", caught_by=control.check, case=outcome.facts["case"])
