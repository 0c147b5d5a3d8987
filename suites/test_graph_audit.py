"""The audit of a live worker, on a drafter that is served from a real CUDA graph."""

import pytest
import torch

from samebits import AuditFailure, GraphAudit, assert_same_bits
from samebits.models.drafter import DraftWorker

pytestmark = pytest.mark.gpu
ROUNDS = 12


def audit_of(worker, rounds):
    return GraphAudit(
        worker, "draft", eager=worker.draft_eagerly, rounds=rounds, module=worker.model, attributes=["rounds_served"]
    )


def serve(worker, rounds=ROUNDS):
    return [worker.draft(torch.tensor([17 * turn % 256], device="cuda"))["logits"].clone() for turn in range(rounds)]


def test_a_correct_drafter_passes_and_is_not_disturbed():
    unaudited, worker = serve(DraftWorker("cuda")), DraftWorker("cuda")
    with audit_of(worker, [1, 2, 7]) as audit:
        audited = serve(worker)
    assert audit.result
    assert worker.rounds_served == ROUNDS
    assert_same_bits(torch.stack(audited), torch.stack(unaudited))


def test_a_stale_buffer_is_caught():
    worker = DraftWorker("cuda")
    still_read_by_the_graph = worker.model.head.bias
    with audit_of(worker, [2, 4]) as audit:
        serve(worker, 3)
        worker.model.head.bias = torch.nn.Parameter(still_read_by_the_graph + 0.01, requires_grad=False)
        with pytest.raises(AuditFailure, match=r"round 4[\s\S]*first in reply\."):
            serve(worker, 1)
    assert [outcome.status for outcome in audit.result.outcomes] == ["pass", "fail"]
