"""`samebits parity`."""

from __future__ import annotations

import json
import os
import time
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.cli import options
from samebits.cli.terminal import progress_bar, say
from samebits.core.errors import InputError
from samebits.core.verdict import Outcome, Result, Status


class Side(StrEnum):
    transformers = "transformers"
    itself = "itself"
    unfused = "unfused"
    graphs = "graphs"


def parity(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hugging Face name.")],
    against: Annotated[
        list[Side] | None,
        typer.Option(metavar="SIDE", help="transformers (the default), itself, unfused or graphs; may be repeated."),
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Compare the engine with this bundle against its dense twin.")
    ] = None,
    allow_diagnostic: options.AllowDiagnostic = False,
    tokens: Annotated[int, typer.Option(metavar="N", min=8, max=16384, help="The length of the longest request.")] = 64,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Up to 8 prompts of your own.")] = None,
    dtype: options.ModelDtype = "auto",
    engine_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument for vllm.LLM, as JSON or as text.")
    ] = None,
    device: options.Device = None,
    out: options.Out = Path("reports/parity"),
    timeout: options.Timeout = 1800,
) -> None:
    """Find the first site at which vLLM departs from transformers, or from itself."""
    from samebits.cli.judging import judging

    sides = [str(side) for side in Side if side in (against or ([] if bundle else [Side.transformers]))]
    sides += ["twin"] * (bundle is not None)  # last, since the bundle stays installed
    with judging("parity", f"{model} in vLLM against {', '.join(sides)}", out) as (result, _):
        from samebits.core.files.model_files import find_folder
        from samebits.core.machine import vllm_setup
        from samebits.core.machine.devices import choose_device, require_first_card
        from samebits.core.machine.identity import describe_machine, source_digests
        from samebits.models.pretrained import require_dtype

        require_dtype(dtype)
        arguments, choice = dict(map(_engine_argument, engine_arg or [])), choose_device(device)
        if bundle and Side.graphs in sides:
            raise InputError("an engine with graphs takes no bundle: run --bundle and --against graphs apart")
        result.facts = {"machine": describe_machine(choice.device), "source": source_digests()}
        result.gaps += filter(None, [choice.gap, problem := vllm_setup.why_unusable()])
        if choice.device == "cpu" and Side.graphs in sides:
            sides.remove(Side.graphs)
            result.gaps.append("graphs need a GPU")
        if choice.device is not None and sides and not problem:
            job = {
                "folder": str(find_folder(model, with_tokenizer=True)), "device": require_first_card(choice.device),
                "against": sides,
                "dtype": dtype, "tokens": tokens, "prompts": prompts and str(prompts), "bundle": bundle and str(bundle),
                "allow_diagnostic": allow_diagnostic, "engine_arguments": arguments,
            }  # fmt: skip
            _follow(job, result, timeout)
            _show_tables(result)


def _engine_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--engine-arg takes NAME=VALUE, not {text!r}")
    try:
        return name.replace("-", "_"), json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name.replace("-", "_"), value


def _follow(job: dict[str, Any], result: Result, patience: float) -> None:
    from samebits.cli.judging import process_facts
    from samebits.core.machine.vllm_setup import environment_for
    from samebits.core.workers import POLL_SECONDS, Worker

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= environment_for(job["device"])
    stages, finished, total = ["starting"], False, len(job["against"]) + 2 + ("transformers" in job["against"])
    with (
        Worker(
            lambda events: ["-m", "samebits.jobs.parity.worker", events, json.dumps(job)], patience, environment
        ) as child,
        progress_bar("comparing") as progress,
    ):
        while not child.ended and not finished:
            time.sleep(POLL_SECONDS)
            for event in child.poll():
                match event["kind"]:
                    case "refused":
                        raise InputError(event["message"])
                    case "stage":
                        stages.append(event["stage"])
                    case "engine":
                        engine = result.facts["engine"] = event["facts"]
                        lengths = " and ".join(map(str, engine["requests"]))
                        result.scope += f", on {job['device']} in {engine['dtype']}, with requests of {lengths} tokens"
                        result.scope += f"; attention: {engine['attention']}"
                    case "outcome":
                        result.outcomes.append(Outcome(**event["outcome"]))
                    case "finished":
                        result.facts |= process_facts([event["process"]])
                        finished = True
            progress(len(stages) - 1, total)
        if not finished:
            result.outcomes.append(Outcome("engine", stages[-1], Status.FAIL, child.cause_of_death()))


def _show_tables(result: Result) -> None:
    partings = result.facts["first_parting"] = {}
    layers = [outcome for outcome in result.outcomes if outcome.facts.get("sites")]
    for group, grouped in groupby(layers, key=lambda outcome: outcome.group):
        rows = list(grouped)
        say(f"\n{group}\n{'layer':20} {'verdict':8} {rows[0].facts['unit']:>18}  worst site")
        for outcome in rows:
            site, figure = max(outcome.facts["sites"].items(), key=lambda item: item[1])
            say(f"{outcome.name:20} {outcome.status:8} {figure:>18,g}  {site if figure else ''}")
        partings[group] = next((outcome.facts["parts_at"] for outcome in rows if "parts_at" in outcome.facts), None)
        say(f"the sides first part at {partings[group]}" if partings[group] else "the sides never part")
