"""A subject to be timed, and the timing itself: in turns with a yardstick, on cold buffers, with its bytes checked."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from samebits.core.bits.trees import map_tensors, tensors_in
from samebits.core.errors import InputError
from samebits.core.timing import InAGraph, InTurn, Measurement, copies_to_outgrow_the_cache
from samebits.harness.checks.answers import require_answer
from samebits.harness.rig import Rig
from samebits.harness.scenario import Function, Purpose
from samebits.harness.subject import Subject, scenarios_of
from samebits.harness.values import snapshot
from samebits.harness.workload import Workload

_MOST_COPIES = 64
_BYTES_A_SECOND_FOR_A_CORE = 256e9  # a cache line in every cycle


@dataclass(frozen=True, eq=False)
class Benchmark:
    """`yardstick(device)` builds a function of the same inputs, which must never change. The more it resembles the
    subject, the less noise reaches their ratio. `weight_bytes` is what every call must read besides its inputs.
    """

    subject: Subject
    rows: Sequence[int] = (1, 16, 512)
    yardstick: Callable[[torch.device], Function] | None = None
    weight_bytes: int = 0
    devices: Sequence[str] = ("cpu", "cuda")

    def __post_init__(self) -> None:
        if not isinstance(self.subject, Subject):
            raise InputError(f"a Benchmark takes a samebits.Subject, not {type(self.subject).__name__}")
        if not self.rows or not all(type(rows) is int and rows > 0 for rows in self.rows):
            raise InputError(f"rows must be a list of positive ints, not {self.rows!r}")


def benchmarks_in(names: dict[str, Any], device: str) -> Iterator[tuple[str, Benchmark, int]]:
    """A module's Benchmarks, and its Subjects that none of them holds. Each comes once for each number of rows."""
    held = [value.subject for value in names.values() if isinstance(value, Benchmark)]
    for name, value in names.items():
        benchmark = Benchmark(value) if isinstance(value, Subject) and value not in held else value
        if isinstance(benchmark, Benchmark) and device in benchmark.devices:
            for rows in sorted({min(rows, benchmark.subject.max_rows) for rows in benchmark.rows}):
                yield f"{name}-rows={rows}", benchmark, rows


@dataclass
class Setup:
    """One placement in memory of the subject, its inputs and its yardstick."""

    benchmark: Benchmark
    rows: int
    device: torch.device
    subject: Measurement = field(init=False)
    yardstick: Measurement = field(init=False)

    def __post_init__(self) -> None:
        subject, on_gpu = self.benchmark.subject, self.device.type == "cuda"
        scenario = max(scenarios_of(subject, Purpose.BEHAVIOUR, 0, self.device), key=lambda one: one.weight_bytes)
        self._rig, self._case = (
            Rig(subject, scenario, self.device, True),
            scenario.draw(min(self.rows, scenario.max_rows)),
        )
        before = torch.cuda.memory_allocated() if on_gpu else 0
        self._first_answer = self._rig.run(self._case.inputs)
        held = torch.cuda.memory_allocated() - before if on_gpu else 0
        self._weight_bytes = self.benchmark.weight_bytes or scenario.weight_bytes
        input_bytes = sum(tensor.nbytes for tensor in tensors_in(self._case.inputs))
        copies = min(_MOST_COPIES, copies_to_outgrow_the_cache(max(1, held + input_bytes))) if on_gpu else 1
        self._inputs = [map_tensors(lambda t: t.to(self.device, copy=True), self._case.inputs) for _ in range(copies)]

        def build() -> Function:
            return scenario.build(self.device, lambda tensor: tensor.to(self.device, copy=True))

        self.subject = self._timed = self._clock([build() for _ in range(copies)], "graph" in subject.claims)
        moved = self._weight_bytes + input_bytes + sum(tensor.nbytes for tensor in self._first_answer.values())
        yardstick = self.benchmark.yardstick or partial(_default_yardstick, moved)
        self.yardstick = self._clock([yardstick(self.device) for _ in range(copies)], "graph" in subject.claims)

    @property
    def workload(self) -> Workload:
        """Returns what is timed, which a baseline records."""
        contract = self.benchmark.subject.contract
        return Workload.of(self._case.inputs, self._first_answer, contract.name if contract else None)

    def _clock(self, functions: list[Function], in_a_graph: bool) -> InAGraph | InTurn:
        calls = [partial(function, *inputs) for function, inputs in zip(functions, self._inputs, strict=True)]
        return (
            InAGraph(calls, cold=True) if in_a_graph and self.device.type == "cuda" else InTurn(calls, self.device.type)
        )

    def require_right_output(self) -> None:
        """The output of the last timed call."""
        actual = snapshot(self._timed.last_output)
        if self._case.expected is not None or self.benchmark.subject.reference is not None:
            require_answer(self._rig, self._case, actual)
        else:
            self._rig.require_same(
                actual, self._first_answer, "the timed call gave other bytes than a first, untimed one"
            )

    def floor_seconds(self) -> float:
        """No machine of this kind could read the weights and write the output sooner."""
        inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(self._inputs[-1])}
        outputs = [
            tensor
            for tensor in tensors_in(self._timed.last_output)
            if tensor.untyped_storage().data_ptr() not in inputs
        ]
        moved = self._weight_bytes + sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in outputs)
        on_gpu = self.device.type == "cuda"
        return moved / (2 * copy_bandwidth() if on_gpu else _BYTES_A_SECOND_FOR_A_CORE * torch.get_num_threads())


def _default_yardstick(moved: int, device: torch.device) -> Function:
    """On a card, a copy of as many bytes. On the CPU, a few elementwise steps of torch's."""
    if device.type == "cuda":
        source, target = torch.zeros(2, min(max(moved // 2, 1 << 16), 1 << 28), dtype=torch.uint8, device=device)
        return lambda *_: target.copy_(source)
    values = torch.linspace(-1, 1, 1 << 18).view(-1, 32).bfloat16()
    return lambda *_: (values.float() * 3).round_().abs().amax(dim=1)


@cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written, in a second."""
    source, target = torch.zeros(2, 1 << 28, dtype=torch.uint8, device="cuda")
    copy = InAGraph([partial(target.copy_, source)] * 4)
    return 2 * source.nbytes / min(copy() for _ in range(5))


def timed_pairs(setup: Setup, seconds: float) -> list[tuple[float, float]]:
    """The subject's time and the yardstick's, in turns, for about this long."""
    pairs: list[tuple[float, float]] = []
    setup.subject(), setup.yardstick()
    end = time.perf_counter() + seconds
    while len(pairs) < 4 or time.perf_counter() < end:
        pairs.append((setup.subject(), setup.yardstick()))
    return pairs
