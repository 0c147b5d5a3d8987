"""A subject to be timed, and the timing itself: in turns with a yardstick, on cold buffers, with its bytes checked."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from samebits.core.bits.trees import leaves, tensors_in
from samebits.core.errors import InputError
from samebits.core.timing import EagerTimer, GraphTimer, Measurement, copies_to_outgrow_the_cache
from samebits.harness.answers import Unchecked
from samebits.harness.answers.exact import ReferenceBytes
from samebits.harness.rig import Rig
from samebits.harness.scenario import Function, Purpose
from samebits.harness.subject import Subject
from samebits.harness.user_scenario import UserScenario, scenarios_of
from samebits.harness.values import cloned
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
        scenario = next(scenarios_of(subject, Purpose.TIMING, 0, self.device))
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
        self._inputs = [self._rig.put(self._case.inputs, self._to_the_device) for _ in range(copies)]

        functions = [scenario.build(self.device, self._to_the_device) for _ in range(copies)]
        self.subject = self._timed = self._clock(functions, "graph" in subject.claims)
        moved = self._weight_bytes + input_bytes + sum(tensor.nbytes for tensor in self._first_answer.values())
        yardstick = self.benchmark.yardstick or partial(_default_yardstick, moved)
        self.yardstick = self._clock([yardstick(self.device) for _ in range(copies)], "graph" in subject.claims)

    @property
    def workload(self) -> Workload:
        """Returns what is timed, which a baseline records."""
        binding = self.benchmark.subject.contract
        return Workload.of(self._case.inputs, self._first_answer, binding.contract.name if binding else None)

    def _to_the_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, copy=True)

    def _clock(self, functions: list[Function], in_a_graph: bool) -> GraphTimer | EagerTimer:
        calls = [partial(function, *inputs) for function, inputs in zip(functions, self._inputs, strict=True)]
        return (
            GraphTimer(calls, cold=True)
            if in_a_graph and self.device.type == "cuda"
            else EagerTimer(calls, self.device.type)
        )

    def require_right_output(self) -> None:
        """Holds the output of the last timed call against the subject's answers, or else against a first call."""
        rig, case = self._rig, self._case
        has_generators = any(isinstance(leaf, torch.Generator) for _, leaf in leaves(case.inputs))
        if rig.scenario.named(case.inputs, only_written=True) or has_generators:
            # The timed calls changed their arguments again and again, so one more starts from the first values.
            for (_, used), (_, fresh) in zip(leaves(self._inputs[-1]), leaves(case.inputs), strict=True):
                if isinstance(used, torch.Tensor):
                    used.copy_(fresh)
                elif isinstance(used, torch.Generator):
                    used.set_state(fresh.get_state())
            self._timed()
        actual = cloned(rig.outputs_of(self._timed.last_output, self._inputs[-1]))
        if isinstance(rig.scenario, UserScenario) and rig.scenario.reference:
            rig.require_right(actual, replace(case, answer=rig.scenario.reference))
        if case.answer is None or isinstance(case.answer, Unchecked):
            rig.require_same(actual, self._first_answer, "the timed call gave other bytes than a first, untimed one")
        elif not isinstance(case.answer, ReferenceBytes):
            rig.require_right(actual, case)

    def floor_seconds(self) -> float:
        """Returns the least time in which a machine of this kind could read the weights and write the output."""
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
    """Returns a copy of as many bytes on a GPU, and a few elementwise steps of torch's on the CPU."""
    if device.type == "cuda":
        source, target = torch.zeros(2, min(max(moved // 2, 1 << 16), 1 << 28), dtype=torch.uint8, device=device)
        return lambda *_: target.copy_(source)
    values = torch.linspace(-1, 1, 1 << 18).view(-1, 32).bfloat16()
    return lambda *_: (values.float() * 3).round_().abs().amax(dim=1)


@cache
def copy_bandwidth() -> float:
    """Returns the bytes that a copy on the GPU reads and writes in a second."""
    source, target = torch.zeros(2, 1 << 28, dtype=torch.uint8, device="cuda")
    copy = GraphTimer([partial(target.copy_, source)] * 4)
    return 2 * source.nbytes / min(copy() for _ in range(5))


def timed_pairs(setup: Setup, seconds: float) -> list[tuple[float, float]]:
    """Returns the subject's time and the yardstick's, measured in turns for about this long."""
    pairs: list[tuple[float, float]] = []
    setup.subject(), setup.yardstick()
    end = time.perf_counter() + seconds
    while len(pairs) < 4 or time.perf_counter() < end:
        pairs.append((setup.subject(), setup.yardstick()))
    return pairs
