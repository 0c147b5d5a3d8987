"""Starts the child process that compares an engine, and gathers what it reports."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, replace
from typing import Any

from samebits.core.errors import InputError
from samebits.core.files.model_files import find_folder
from samebits.core.machine import vllm_setup
from samebits.core.machine.devices import require_first_gpu
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import Worker, follow
from samebits.jobs.parity.worker import ParityRequest
from samebits.jobs.run import Run
from samebits.models.parity.judging import first_parting
from samebits.models.pretrained import require_dtype


def compare_engine(run: Run, request: ParityRequest, timeout: float) -> None:
    result, sides = run.result, list(request.against)
    if request.bundle and "graphs" in sides:
        raise InputError("an engine with graphs takes no bundle: run --bundle and --against graphs apart")
    device = usable_device(run, request.device, request.dtype)
    if device == "cpu" and "graphs" in sides:
        sides.remove("graphs")
        result.gaps.append("graphs need a GPU")
    if device is not None and sides:
        folder = str(find_folder(request.model, with_tokenizer=True))
        _follow(run, replace(request, model=folder, device=device, against=sides), timeout)
        groups = {outcome.group for outcome in result.outcomes if outcome.facts.get("sites")}
        result.facts["first_parting"] = {
            group: first_parting([one for one in result.outcomes if one.group == group]) for group in sorted(groups)
        }


def usable_device(run: Run, asked: str | None, dtype: str) -> str | None:
    """Returns the device for the engine. If it returns None, the result has a gap that says why."""
    require_dtype(dtype)
    device = run.choose_device(asked)
    run.result.gaps += filter(None, [problem := vllm_setup.why_unusable()])
    return None if device is None or problem else require_first_gpu(device)


def start_worker(module: str, request: Any, timeout: float) -> Worker:
    """Starts a child that is set up for vLLM on `request.device`."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= vllm_setup.environment_for(str(request.device))
    return Worker(lambda events: ["-m", module, json.dumps(asdict(request)), events], timeout, environment)


def kernels_of(engine: dict[str, Any]) -> str:
    """Returns the end of the scope's line, which names the engine's kernels."""
    return "".join(f"; {part}: {engine[part]}" for part in ("attention", "projections", "experts") if engine.get(part))


def _follow(run: Run, request: ParityRequest, timeout: float) -> None:
    result, stages, total = run.result, ["starting"], len(request.against) + 2 + ("transformers" in request.against)
    with start_worker("samebits.jobs.parity.worker", request, timeout) as child:
        for _, event in follow(child, on_tick=lambda: run.progress(len(stages) - 1, total)):
            match event["kind"]:
                case "stage":
                    stages.append(event["stage"])
                case "engine":
                    engine = result.facts["engine"] = event["facts"]
                    lengths = " and ".join(map(str, engine["requests"]))
                    result.scope += f", on {request.device} in {engine['dtype']}, with requests of {lengths} tokens"
                    result.scope += kernels_of(engine)
                case "outcome":
                    result.outcomes.append(Outcome(**event["outcome"]))
                case "finished":
                    return run.record_processes([event["process"]])
                case "ended":
                    result.outcomes.append(Outcome("engine", stages[-1], Status.FAIL, child.cause_of_death()))
