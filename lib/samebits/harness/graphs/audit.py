"""Holds a live worker's graph against its eager step, on chosen rounds."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samebits.core.bits.compare import find_difference
from samebits.core.bits.trees import named_tensors, tensors_by_path
from samebits.core.errors import InputError
from samebits.core.verdict import Outcome, Result, Status
from samebits.harness.graphs.dumps import DumpFolder
from samebits.harness.graphs.ranks import disagreement
from samebits.harness.graphs.state import SavedState
from samebits.harness.graphs.trace import on_the_host, tracing

MAX_ROUNDS = 1024
_ABSENT = object()
Tensors = dict[str, torch.Tensor]


class AuditFailure(AssertionError):
    """An audited round failed. `reply` is the graph's reply, and the state is as the graph left it."""

    def __init__(self, outcome: Outcome, reply: Any) -> None:
        super().__init__(str(outcome))
        self.reply = reply


class GraphAudit:
    """Wraps `worker.<method>`, which replays a graph. On `rounds`, counted from 1, it also runs `eager` from the same
    state, and requires the same reply and the same new state, byte for byte.

    The state is the buffers of `module`, the tensors that `state()` gives, the step's arguments, and the worker's
    `attributes`. With a `folder`, each audited round leaves a dump there, with `identifiers()` in it.
    With a tensor-parallel `group`, the ranks' replies must also agree.
    """

    def __init__(
        self,
        worker: object,
        method: str,
        *,
        eager: Callable[..., Any],
        rounds: Iterable[int],
        module: nn.Module | None = None,
        state: Callable[[], Mapping[str, torch.Tensor]] = dict,
        attributes: Sequence[str] = (),
        folder: str | os.PathLike[str] | None = None,
        name: str = "audit",
        identifiers: Callable[[], Mapping[str, Any]] = dict,
        group: dist.ProcessGroup | None = None,
        raise_on_failure: bool = True,
    ) -> None:
        chosen = list(islice(rounds, MAX_ROUNDS + 1))
        if not 1 <= len(chosen) <= MAX_ROUNDS or not all(type(number) is int and number > 0 for number in chosen):
            raise InputError(f"rounds must be 1 to {MAX_ROUNDS:,} positive ints")
        if not all(map(callable, (getattr(worker, method, None), eager, state, identifiers))):
            raise InputError(f"worker.{method}, eager, state and identifiers must all be functions")
        if missing := [attribute for attribute in attributes if not hasattr(worker, attribute)]:
            raise InputError(f"the worker has no attribute {missing[0]!r}")
        self._worker, self._method, self._eager, self._rounds = worker, method, eager, frozenset(chosen)
        self._module, self._state, self._attributes, self._identifiers = module, state, attributes, identifiers
        self._name, self._group, self._raise_on_failure = name, group, raise_on_failure
        self._rank = 0 if group is None else dist.get_rank(group)
        self._dumps = None if folder is None else DumpFolder(folder, name)
        self._round = 0
        self._outcomes: dict[int, Outcome] = {}
        self._wrapper: Callable[..., Any] | None = None

    @property
    def result(self) -> Result:
        """Returns the outcomes so far. The verdict is `incomplete` until every chosen round has been reached."""
        unreached = sorted(self._rounds - self._outcomes.keys())
        gap = f"{len(unreached)} chosen round(s) were not reached, from round {min(unreached, default=0)} on"
        scope = f"{len(self._rounds)} round(s) of {self._method}"
        return Result("audit", scope, list(self._outcomes.values()), [gap] if unreached else [])

    def install(self) -> GraphAudit:
        if self._wrapper is not None:
            raise RuntimeError("this audit is installed already")
        if self._dumps:
            self._dumps.make_private()
            for number in self._rounds - self._outcomes.keys():
                if (path := self._dumps.path(self._rank, number)).exists():
                    raise InputError(f"{path} exists, and dumps are never overwritten: choose another name or folder")
        step = getattr(self._worker, self._method)

        def audited_step(*args: Any, **kwargs: Any) -> Any:
            self._round += 1
            return self._audit(step, args, kwargs) if self._round in self._rounds else step(*args, **kwargs)

        self._displaced = vars(self._worker).get(self._method, _ABSENT)
        self._wrapper = vars(self._worker)[self._method] = audited_step
        return self

    def uninstall(self) -> Result:
        """Leaves the worker as it was found, and warns of chosen rounds that never came."""
        if self._wrapper is not None:
            if vars(self._worker).get(self._method) is not self._wrapper:
                raise RuntimeError(f"worker.{self._method} was wrapped again after this audit: undo that first")
            del vars(self._worker)[self._method]
            if self._displaced is not _ABSENT:
                vars(self._worker)[self._method] = self._displaced
            self._wrapper = None
            for gap in self.result.gaps:
                warnings.warn(f"the graph audit is incomplete: {gap}", RuntimeWarning, stacklevel=2)
        return self.result

    __enter__ = install

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def _save(self, arguments: Tensors, reply: Any = None) -> SavedState:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # the step may have left work on other streams
        tensors = {**dict(self._module.named_buffers() if self._module is not None else ()), **self._state()}
        tensors = {f"state.{name}": tensor for name, tensor in tensors.items()} | arguments
        return SavedState(tensors | tensors_by_path("reply", reply), self._worker, self._attributes)

    def _audit(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # The graph goes first: an eager run could refresh the very buffer that the graph has let go stale.
        arguments = tensors_by_path("argument", args) | tensors_by_path("argument", kwargs)
        before = self._save(arguments)
        dump = {f"input{name.removeprefix('argument')}": on_the_host(tensor) for name, tensor in arguments.items()}
        reply = step(*args, **kwargs)
        after, of_graph = self._save(arguments, reply), Tensors()
        try:
            of_graph = _reply_on_the_host(reply)
            before.restore()
            with tracing(self._module) as trace:
                of_eager = _reply_on_the_host(self._eager(*args, **kwargs))
            dump |= trace.tensors | {f"eager.{name}": tensor for name, tensor in of_eager.items()}
            new_state = {name: tensor for name, tensor in after.tensors.items() if not name.startswith("reply")}
            difference = _first_difference(of_graph | new_state, of_eager | self._save(arguments).tensors)
            problems = [*filter(None, [difference]), *trace.errors]
        except Exception as error:
            problems = [f"the eager rerun raised {error!r}"]
        finally:
            after.restore()
        if self._group is not None:
            problems += filter(None, [disagreement(of_graph, bool(problems), self._group)])

        outcome = Outcome(
            self._name, f"round {self._round}", Status.FAIL if problems else Status.PASS, "\n".join(problems)
        )
        self._outcomes[self._round] = outcome
        self._dump(dump | {f"graph.{name}": tensor for name, tensor in of_graph.items()}, outcome)
        if problems and self._raise_on_failure:
            raise AuditFailure(outcome, reply)
        return reply

    def _dump(self, tensors: Tensors, outcome: Outcome) -> None:
        if self._dumps is None:
            return
        try:
            for key, value in self._identifiers().items():
                # Text is stored as its UTF-8 bytes, so that `samebits diff` compares it too.
                stored = torch.tensor(list(value.encode()), dtype=torch.uint8) if isinstance(value, str) else value
                tensors[f"identifier.{key}"] = on_the_host(torch.as_tensor(stored))
            path = self._dumps.path(self._rank, self._round)
            self._dumps.write(path, tensors, {"round": str(self._round), "status": outcome.status.value})
        except Exception as error:  # a full disk must not cost the worker its reply
            outcome.message = f"{outcome.message}\nits dump was not written: {error!r}".strip()
            outcome.status = Status.NOT_RUN if outcome.status is Status.PASS else outcome.status
            warnings.warn(str(outcome), RuntimeWarning, stacklevel=4)


def _reply_on_the_host(reply: Any) -> Tensors:
    return {name: on_the_host(tensor) for name, tensor in named_tensors(reply, "reply").items()}


def _first_difference(of_graph: Tensors, of_eager: Tensors) -> str | None:
    for name in of_graph | of_eager:
        if name not in of_graph or name not in of_eager:
            return f"only the {'graph' if name in of_graph else 'eager step'} has {name}"
        if difference := find_difference(of_graph[name], of_eager[name]):
            return f"the graph (actual) differs from the eager step (expected), first in {name}: {difference}"
    return None
