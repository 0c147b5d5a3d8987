"""Runs `samebits card` on every GPU of a Ray cluster. This is the only module that imports Ray."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from samebits.core.errors import InputError
from samebits.core.machine.bus import has_nvidia_device
from samebits.core.scratch import scratch_folder
from samebits.core.workers import Worker

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second means loopback only


@contextmanager
def private_start() -> Iterator[None]:
    """Keeps the Ray nodes that start inside it on this machine. Enter it before Ray is imported.

    Even with no dashboard and no statistics, Ray starts a process that asks the clouds' metadata addresses where it is.
    """
    os.environ.update(_PRIVATE)
    from ray._private.node import Node

    with mock.patch.object(Node, "start_api_server"):
        yield


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connects to the cluster at `address`, or starts a local one."""
    quiet = {"log_to_driver": False, "logging_level": "error"}
    with ExitStack() as stack:
        if address is None:
            os.environ.setdefault("RAY_TMPDIR", str(stack.enter_context(scratch_folder())))
            with private_start():
                import ray

                ray.init("local", include_dashboard=False, num_cpus=0, object_store_memory=100 << 20, **quiet)
        else:
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            import ray

            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise InputError(f"there is no Ray cluster to use at {address}: {error}") from error
        stack.callback(ray.shutdown)
        yield


@dataclass
class Member:
    """One GPU, or on the CPU one node. In the end it has a receipt or a problem."""

    name: str
    host: str
    address: str
    node: str
    receipt: dict[str, Any] | None = None
    problem: str | None = None
    printed: str = ""  # if its run ended badly; for the terminal alone


def _nodes() -> list[tuple[Member, int]]:
    """Returns each living node, and how many GPUs it offers."""
    import ray

    living = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    return [
        (
            Member(f"node-{key[:8]}", node["NodeManagerHostname"], node["NodeManagerAddress"], key),
            int(node["Resources"].get("GPU", 0)),
        )
        for key, node in sorted(living.items())
    ]


def _pinned_to(member: Member, remote: Any) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(member.node, soft=False)).remote()


def nodes_with_hidden_gpus(wait: float) -> list[Member]:
    """Returns the nodes that may have a GPU that Ray does not offer, as happens with a broken driver."""
    import ray

    ask = ray.remote(num_cpus=0, max_retries=0)(has_nvidia_device)
    asked = [(node, _pinned_to(node, ask)) for node, gpus in _nodes() if not gpus]
    deadline, advice = time.monotonic() + wait, "with --device, the fleet does not ask"
    for node, answer in asked:
        try:
            if ray.get(answer, timeout=max(0, deadline - time.monotonic())):
                node.problem = f"it has an NVIDIA device, but Ray offers no GPU there: check its driver ({advice})"
        except ray.exceptions.RayError as error:
            node.problem = f"it did not say whether it has a GPU: {_cause(error)} ({advice})"
    return [node for node, _ in asked if node.problem]


def _cause(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return next((line for line in lines if "No module named" in line), lines[0])


def members(device: str | None) -> tuple[str, list[Member]]:
    """Returns the device and the fleet's members. By default, the device is the GPU if the cluster has one."""
    nodes = _nodes()
    device = device or ("cuda" if any(count for _, count in nodes) else "cpu")
    found = []
    for node, count in nodes:
        endings = [""] if device == "cpu" else [f"-gpu{number}" for number in range(count)]
        found += [replace(node, name=node.name + ending) for ending in endings]
    return device, found


class _Runner:
    """An actor, so that it holds its GPU until the whole fleet is done, and no GPU is given out twice."""

    def ready(self) -> None:
        pass

    def run(self, arguments: Sequence[str]) -> dict[str, Any]:
        with scratch_folder() as out:
            with Worker(lambda _: ["-m", "samebits", "card", *arguments, "--out", str(out)], float("inf")) as child:
                ending = child.cause_of_death() if child.wait() not in (0, 1, 3) else None
                reply = {"ending": ending, "printed": child.output() if ending else ""}
            path = out / "receipt.json"
            return reply | {"receipt": json.loads(path.read_bytes()) if path.exists() else None}


def run_everywhere(
    found: list[Member],
    device: str,
    arguments: Sequence[str],
    wait: float,
    limit: float,
    on_progress: Callable[[], None],
) -> None:
    """Fills in each member as its run ends."""
    import ray

    actor = ray.remote(num_cpus=0, num_gpus=int(device != "cpu"), max_restarts=0)(_Runner)
    runners = [_pinned_to(member, actor) for member in found]
    waiting = {runner.ready.remote(): (member, runner, False) for member, runner in zip(found, runners, strict=True)}
    started, too_slow = time.monotonic(), f"it did not end in {limit:g} s (--limit)"
    busy = f"it is busy: Ray could not place a run on it in {wait:g} s (--wait)"
    while waiting:
        for done in ray.wait(list(waiting), timeout=0.5)[0]:
            member, runner, was_running = waiting.pop(done)
            try:
                reply = ray.get(done)
            except ray.exceptions.RayError as error:
                member.problem = f"its worker died: {_cause(error)}"
                continue
            if was_running:
                member.receipt, member.problem, member.printed = reply["receipt"], reply["ending"], reply["printed"]
            else:
                waiting[runner.run.remote([*arguments, "--device", device])] = (member, runner, True)
        for call, (member, _, is_running) in list(waiting.items()):
            if time.monotonic() - started > (limit if is_running else wait):
                member.problem = too_slow if is_running else busy
                del waiting[call]
        on_progress()
