"""The audit's own logic. The suites show it on a real CUDA graph."""

import itertools
import json
import stat
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from commands import environment, samebits
from samebits import AuditFailure, GraphAudit, InputError, assert_same_bits, current_trace
from samebits.models.drafter import DEPTH, DraftWorker


def audit_of(worker, rounds, **options):
    options = {"eager": worker.draft_eagerly, "module": worker.model, "attributes": ["rounds_served"]} | options
    return GraphAudit(worker, "draft", rounds=rounds, **options)


def serve(worker, rounds, first=0):
    return torch.stack([worker.draft(torch.tensor([first + turn]))["logits"] for turn in range(rounds)])


def test_later_rounds_are_undisturbed_and_nothing_is_left_behind():
    worker = DraftWorker("cpu")
    attributes = set(vars(worker))
    with audit_of(worker, [1, 3]) as audit:
        assert_same_bits(serve(worker, 6), serve(DraftWorker("cpu"), 6))
    assert (audit.result.verdict, worker.rounds_served, set(vars(worker))) == ("pass", 6, attributes)
    assert not any(part._forward_hooks for part in worker.model.modules())
    assert current_trace() is None


class Sampler:
    """Random, in-place, with one reply buffer and a list of its own."""

    def __init__(self, drift=0):
        self.reply, self.total, self.log, self.drift = torch.zeros(3), torch.zeros(1), [], drift

    def step(self, x, drift=0):
        self.log.append(len(self.log))
        self.total += x.mul_(2).sum()
        return self.reply.copy_(x + torch.rand(3) + drift), len(self.log)

    def audit(self, eager=None, **options):
        options = {"rounds": [2], "state": lambda: {"total": self.total}, "attributes": ["log"]} | options
        return GraphAudit(self, "step", eager=eager or self.step, **options)


def test_generators_arguments_and_containers_are_put_back():
    def run(sampler):
        torch.manual_seed(0)
        x, log = torch.ones(3), sampler.log
        replies = [sampler.step(x)[0].clone() for _ in range(3)]
        assert sampler.log is log
        return torch.cat([*replies, x, sampler.total, torch.tensor(log)])

    with (sampler := Sampler()).audit() as audit:
        assert_same_bits(run(sampler), run(Sampler()))
    assert audit.result


def test_a_difference_names_its_tensor_and_the_reply_stays_the_graphs():
    sampler = Sampler()
    step = sampler.step
    with (
        sampler.audit(lambda x: step(x, drift=100), rounds=[1]),
        pytest.raises(AuditFailure, match=r"first in reply\[0\]") as caught,
    ):
        sampler.step(torch.ones(3))
    assert caught.value.reply[0] is sampler.reply
    assert sampler.reply.max() < 100


def test_a_difference_in_the_state_alone_fails():
    sampler = Sampler()
    step = sampler.step
    with sampler.audit(lambda x: (step(x), sampler.total.neg_())[0], rounds=[1], raise_on_failure=False) as audit:
        sampler.step(torch.ones(3))
    assert "first in state.total" in audit.result.failures[0].message
    assert sampler.total == 6


def test_an_error_in_the_rerun_fails_the_round_and_restores_everything():
    worker = DraftWorker("cpu")
    with audit_of(worker, [1], eager=lambda token: worker.draft_eagerly(token)["absent"]):
        with pytest.raises(AuditFailure, match="KeyError"):
            serve(worker, 1)
        assert_same_bits(serve(worker, 2, first=1), serve(DraftWorker("cpu"), 3)[1:])
    assert not any(part._forward_hooks for part in worker.model.modules())


def test_rounds_never_reached_are_reported():
    worker = DraftWorker("cpu")
    with pytest.warns(RuntimeWarning, match="from round 9"), audit_of(worker, [1, 9]) as audit:
        serve(worker, 2)
    assert audit.result.verdict == "incomplete"


@pytest.mark.parametrize("rounds", [[], [0], [-1], [1.0], [True], range(1, 1026), itertools.count(1)], ids=str)
def test_bad_rounds_are_refused(rounds):
    with pytest.raises(InputError, match="1 to 1,024"):
        audit_of(DraftWorker("cpu"), rounds)


def test_a_live_row_of_unknown_origin_is_an_error():
    worker = DraftWorker("cpu")
    worker.model.position += 2  # a prefill that recorded nothing
    with audit_of(worker, [1]), pytest.raises(AuditFailure, match="slot 0, whose origin is unknown"):
        serve(worker, 1)


def dump_of(folder, first=0):
    worker = DraftWorker("cpu")
    with audit_of(worker, [4], folder=folder, identifiers=lambda: {"request": "é-7", "step": worker.rounds_served}):
        serve(worker, 4, first)
    return folder / "audit-rank0-round4.safetensors"


def test_a_dump_holds_what_the_step_used_and_is_private(tmp_path):
    (folder := tmp_path / "dumps").mkdir(0o755)
    path = dump_of(folder)
    assert list(folder.iterdir()) == [path]
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(path.stat().st_mode)) == (0o700, 0o600)
    dump = load_file(path)

    def last(ending):
        return dump[max(name for name in dump if name.endswith(ending))]

    assert bytes(dump["identifier.request"].tolist()).decode() == "é-7"
    assert dump["identifier.step"] == 4
    # Twelve rows have been written into eight slots, and every third came from the target.
    assert last("ring.attention.slots").tolist() == [4, 5, 6, 7, 0, 1, 2, 3]
    assert last("ring.attention.origins").tolist() == [
        [position, int(position % DEPTH > 0)] for position in range(4, 12)
    ]
    assert_same_bits(last("ring.attention.keys")[-1], last("activation.qkv")[0, 64:128])
    ranked = last("router.experts.scores").double().sort(descending=True).values
    assert_same_bits(last("router.experts.margins"), ranked[:, 1] - ranked[:, 2])


def test_diff_reads_dumps(tmp_path):
    for name, first in (("a", 0), ("b", 0), ("c", 1)):
        dump_of(tmp_path / name, first)
    samebits(tmp_path, "diff", "a", "b").assert_verdict("pass")
    samebits(tmp_path, "diff", "a", "c").assert_verdict("fail")


def test_a_dump_is_never_overwritten(tmp_path):
    worker, path = DraftWorker("cpu"), tmp_path / "audit-rank0-round1.safetensors"
    with audit_of(worker, [1], folder=tmp_path) as audit:
        path.write_text("someone else's")
        with pytest.warns(RuntimeWarning, match="dump was not written"):
            serve(worker, 1)
    assert (audit.result.verdict, path.read_text(), list(tmp_path.iterdir())) == (
        "incomplete",
        "someone else's",
        [path],
    )
    with pytest.raises(InputError, match="never overwritten"):
        audit_of(worker, [1], folder=tmp_path).install()


def test_dumps_stay_out_of_repositories_and_inside_their_folder(tmp_path):
    worker = DraftWorker("cpu")
    (tmp_path / "repository/.git").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "repository")
    with pytest.raises(InputError, match="lies in the repository"):
        audit_of(worker, [1], folder=tmp_path / "link/dumps")
    for name in ("../x", "/x", "", ".."):
        with pytest.raises(InputError, match="name"):
            audit_of(worker, [1], folder=tmp_path / "dumps", name=name)
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    with pytest.raises(InputError, match="shared"):
        audit_of(worker, [1], folder=tmp_path / "shared").install()


RANK = """
import json, sys, torch, torch.distributed as dist
from samebits import GraphAudit
from samebits.models.drafter import DraftWorker

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
worker = DraftWorker("cpu")

def eager(token):
    assert (rank, worker.rounds_served) != (1, 1), "only here"
    return worker.draft_eagerly(token)

options = dict(module=worker.model, attributes=["rounds_served"], group=dist.group.WORLD, raise_on_failure=False)
with GraphAudit(worker, "draft", eager=eager, rounds=[1, 2, 3], **options) as audit:
    for token in (5, 6, 7 + rank):
        worker.draft(torch.tensor([token]))
print(json.dumps([outcome.message for outcome in audit.result.outcomes]))
dist.destroy_process_group()
"""


def test_ranks_must_agree_and_all_learn_of_a_failure(tmp_path):
    options = {"env": environment(GLOO_SOCKET_IFNAME="lo"), "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, rank, tmp_path / "store"], **options) for rank in "01"]
    first, second = (json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks)
    assert first[:2] == ["", "the round failed on rank 1"]
    assert "only here" in second[1]
    assert first[2] == second[2]
    assert "ranks 0 and 1 disagree, first on reply." in first[2]
