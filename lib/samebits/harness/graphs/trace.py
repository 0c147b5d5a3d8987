"""What an audited step really used, recorded during its eager rerun."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from samebits.core.bits.trees import tensors_by_path


class _Active(threading.local):
    def __init__(self) -> None:
        self.trace: AuditTrace | None = None


_active = _Active()


def current_trace() -> AuditTrace | None:
    """Returns the trace of an audit's eager rerun, or None at any other time.

    A model writes `if trace := current_trace(): trace.router(...)`.
    """
    return _active.trace


class AuditTrace:
    """Collects tensors for a dump. They are numbered as they come, so `samebits diff` lists the earliest first."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.errors: list[str] = []
        self._entries = 0

    def activation(self, name: str, value: Any) -> None:
        """Records a tensor, or all those in any nesting of tuples, lists and dicts."""
        self._record("activation", name, tensors_by_path("", value))

    def ring(self, name: str, slots: torch.Tensor, origins: torch.Tensor, **buffers: torch.Tensor) -> None:
        """Records the live window of ring buffers, whose first axis is the slot.

        `slots` are those that the step reads, oldest first. `origins` holds, for every slot, one or more numbers that
        say where its row came from; a negative one means that nobody knows.
        """
        if len(outside := slots[(slots < 0) | (slots >= len(origins))]):
            self.errors.append(f"ring {name} has {len(origins)} slots, and the step reads slot {int(outside[0])}")
            return
        live = {part: buffer[slots] for part, buffer in {"origins": origins, **buffers}.items()}
        if len(unknown := (live["origins"] < 0).nonzero()):
            self.errors.append(f"ring {name}: the step reads slot {int(slots[unknown[0, 0]])}, whose origin is unknown")
        self._record("ring", name, {f".{part}": tensor for part, tensor in {"slots": slots, **live}.items()})

    def router(self, name: str, scores: torch.Tensor, chosen: torch.Tensor) -> None:
        """Records scores [..., experts], the experts [..., k] that the step chose, and the margin of that choice.

        The margin is the worst chosen score less the best other one: near 0, one rounding could change the choice.
        """
        wide, chosen = scores.double(), chosen.long()
        margins = wide.gather(-1, chosen).amin(-1) - wide.scatter(-1, chosen, -torch.inf).amax(-1)
        self._record("router", name, {".scores": scores, ".chosen": chosen, ".margins": margins})

    def _record(self, kind: str, name: str, parts: dict[str, torch.Tensor]) -> None:
        for path, tensor in parts.items():
            self.tensors[f"trace.{self._entries:05}.{kind}.{name}{path}"] = on_the_host(tensor)
        self._entries += 1


@contextmanager
def tracing(module: nn.Module | None) -> Iterator[AuditTrace]:
    """Makes a trace current while the block runs, and records in it the output of each of the module's parts."""
    trace = AuditTrace()

    def record_output(name: str, part: nn.Module, inputs: object, output: object) -> None:
        if _active.trace is trace:  # other threads may be using the module
            trace.activation(name, output)

    with ExitStack() as stack:
        for name, part in module.named_modules() if module is not None else ():
            stack.callback(part.register_forward_hook(partial(record_output, name or "output")).remove)
        stack.callback(setattr, _active, "trace", _active.trace)
        _active.trace = trace
        yield trace


def on_the_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
