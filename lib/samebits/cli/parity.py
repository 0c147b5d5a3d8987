"""`samebits parity`."""

from __future__ import annotations

import json
from contextlib import suppress
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.cli import options
from samebits.cli.terminal import judging, say
from samebits.core.errors import InputError
from samebits.core.verdict import Result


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
    as_served: Annotated[
        bool, typer.Option("--as-served", help="Judge the engine with its usual settings, on a busy schedule.")
    ] = False,
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=8, max=16384, help="The length of the longest request. [default: 64; more as served]"
        ),
    ] = None,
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
    sides = [str(side) for side in Side if side in (against or ([] if bundle else [Side.transformers]))]
    sides += ["twin"] * (bundle is not None)  # last, since the bundle stays installed
    scope = f"{model} in vLLM {'as served, ' * as_served}against {', '.join(sides)}"
    with judging("parity", scope, out, "comparing") as run:
        arguments = dict(map(_engine_argument, engine_arg or []))
        for name, value in arguments.items():  # vLLM's errors repeat them
            run.writer.scrubber.hide_setting(name, value)
        if as_served:
            if sides != ["transformers"] or prompts:
                raise InputError(
                    "--as-served has its own requests and sides: it takes no --against, --bundle or --prompts"
                )
            from samebits.jobs.parity.served_job import ServedRequest, check_as_served

            check_as_served(run, ServedRequest(model, device, dtype, tokens, arguments), timeout)
            _show_schedule(run.result)
            _show_tables(run.result)
            return
        from samebits.jobs.parity.job import ParityRequest, compare_engine

        files = [str(path) if path else None for path in (prompts, bundle)]
        request = ParityRequest(
            model, device, sides, dtype, tokens or 64, files[0], files[1], allow_diagnostic, arguments
        )
        compare_engine(run, request, timeout)
        _show_tables(run.result)


def _engine_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError("--engine-arg takes NAME=VALUE, and one of them has no `=`")
    with suppress(ValueError):
        value = json.loads(value.lower() if value in ("True", "False") else value)
    return name.replace("-", "_"), value


def _show_tables(result: Result) -> None:
    layers = [outcome for outcome in result.outcomes if outcome.facts.get("sites")]
    for group, grouped in groupby(layers, key=lambda outcome: outcome.group):
        rows = list(grouped)
        say(f"\n{group}")
        say(f"{'layer':20} {'verdict':8} {rows[0].facts['unit']:>18}  worst site")
        for outcome in rows:
            site, figure = max(outcome.facts["sites"].items(), key=lambda item: item[1])
            say(f"{outcome.name:20} {outcome.status:8} {figure:>18,g}  {site if figure else ''}")
        if unmatched := sorted({site for outcome in rows for site in outcome.facts.get("unmatched", ())}):
            say(f"the engine has no match for {', '.join(unmatched)}, so the site after each answers for its work")
        if near_ties := sum(outcome.facts.get("near_ties", 0) for outcome in rows if outcome.name != "logits"):
            say(f"near-ties in the routers, which were followed: {near_ties:,}")
        parting = next((outcome.facts["parts_at"] for outcome in rows if "parts_at" in outcome.facts), None)
        say(f"the sides first part at {parting}" if parting else "the sides never part")


def _show_schedule(result: Result) -> None:
    for outcome in result.outcomes:
        if "count" in outcome.facts:
            say(f"{outcome.name:20} {outcome.facts['count']:6,} {outcome.facts['of']}")
    if requests := [outcome for outcome in result.outcomes if "kept_bytes" in outcome.facts]:
        say(f"\nrounding errors of the logits, where {requests[0].facts['limit']:g} are allowed")
        say(f"{'':12} {'verdict':8} {'tokens':>6} {'in a batch':>11} {'alone':>8}  its bytes in a batch")
    for outcome in requests:
        facts = outcome.facts
        figures = f"{facts['tokens']:6,} {facts['rounding_errors']:11,g} {facts['rounding_errors_alone']:8,g}"
        say(f"{outcome.name:12} {outcome.status:8} {figures}  {'kept' if facts['kept_bytes'] else 'changed'}")
    if near_ties := sum(outcome.facts["router_near_ties"] for outcome in requests):
        say(f"near-ties in the routers, which were followed: {near_ties:,}")
