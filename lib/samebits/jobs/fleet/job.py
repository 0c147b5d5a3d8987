"""Gathers the receipts of a cluster's GPUs into one."""

from __future__ import annotations

from importlib.util import find_spec

from samebits.core.errors import InputError
from samebits.core.text import show_output
from samebits.core.verdict import Outcome, Result
from samebits.jobs.compare.comparison import compare
from samebits.jobs.fleet import cluster
from samebits.jobs.fleet.cluster import Member
from samebits.jobs.run import Run


def check_fleet(
    run: Run, address: str | None, device: str | None, arguments: list[str], wait: float, limit: float
) -> None:
    """Runs `samebits card` with `arguments` everywhere. `wait` and `limit` are the options of those names."""
    result = run.result
    if find_spec("ray") is None:
        raise InputError("the fleet needs Ray: install samebits with its `ray` extra")
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"the device must be cpu or cuda, not {device!r}")
    if address not in (None, "auto"):
        run.writer.scrubber.hide_host(str(address).rpartition("://")[2].rsplit(":", 1)[0])
    with cluster.connected(address):
        kind, members = cluster.members(device)
        plural = "s" * (len(members) != 1)
        result.scope = f"{len(members)} {'node' if kind == 'cpu' else 'GPU'}{plural} of a Ray cluster"
        result.gaps += ["the cluster has no GPU"] * (not members)
        hiding = cluster.nodes_with_hidden_gpus(wait) if device is None else []
        result.gaps += [f"{node.name}: {node.problem}" for node in hiding]
        for member in members + hiding:
            run.say(f"{member.name} is on {member.host}")  # only here: receipts name no host
            run.writer.scrubber.hide_host(member.host)
            run.writer.scrubber.hide_host(member.address)
        gathered: list[Member] = []

        def on_progress() -> None:
            for member in members:
                if (member.receipt or member.problem) and member not in gathered:
                    gathered.append(member)
                    _gather(result, member)
                    show_output(f"{member.name} printed", member.printed)
                    run.writer.keep(member.name, member.receipt)
                    run.writer.update(result)
            run.progress(len(gathered), len(members))

        try:
            cluster.run_everywhere(members, kind, arguments, wait, limit, on_progress)
        finally:
            result.gaps += [f"{member.name} had not ended" for member in members if member not in gathered]
            _compare(result, members)


def _gather(result: Result, member: Member) -> None:
    receipt = member.receipt or {"checks": [], "gaps": []}
    result.gaps += [f"{member.name}: {gap}" for gap in filter(None, [member.problem, *receipt["gaps"]])]
    for check in receipt["checks"]:
        # The rest of the facts stay in the GPU's own receipt.
        facts = {key: value for key, value in check.get("facts", {}).items() if key in ("digest", "picture", "soak")}
        result.outcomes.append(Outcome(**check | {"group": f"{member.name}.{check['group']}", "facts": facts}))


def _compare(result: Result, members: list[Member]) -> None:
    receipts = {member.name: member.receipt for member in members if member.receipt}
    if scopes := sorted({receipt["scope"] for receipt in receipts.values()}):
        result.scope += f": {' or '.join(scopes)}"
    compare(result, receipts, digests_only=True)
