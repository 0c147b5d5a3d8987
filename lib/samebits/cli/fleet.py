"""`samebits fleet`."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from samebits.cli import options
from samebits.cli.compare import show_runs
from samebits.cli.terminal import progress_bar, say
from samebits.core.errors import InputError
from samebits.core.verdict import Outcome, Result

if TYPE_CHECKING:
    from samebits.jobs.fleet.cluster import Seat


def fleet(
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster, or `auto`. [default: start a local Ray]")
    ] = None,
    device: options.Device = None,
    markers: options.Markers = None,
    keyword: options.Keyword = None,
    vllm: options.Vllm = None,
    soak: options.Soak = None,
    wait: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for a busy card.")] = 60,
    limit: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="How long a run may take, besides its soak.")
    ] = 7200,
    out: options.Out = Path("reports/fleet"),
) -> None:
    """Run `samebits card` on every card of a Ray cluster, and gather one report."""
    from samebits.cli.judging import judging

    with judging("fleet", "no card yet", out) as (result, writer):
        from samebits.jobs.fleet import cluster

        if find_spec("ray") is None:
            raise InputError("the fleet needs Ray: install samebits with its `ray` extra")
        if device not in (None, "cpu", "cuda"):
            raise InputError(f"the device must be cpu or cuda, not {device!r}")
        arguments = [f"--marker={marker}" for marker in markers or []]
        arguments += [f"-k{keyword}"] * bool(keyword) + [f"--soak={soak}"] * (soak is not None)
        arguments += ["--vllm" if vllm else "--no-vllm"] * (vllm is not None)
        with cluster.connected(address), progress_bar("running") as show_progress:
            kind, seats = cluster.seats(device)
            result.scope = (
                f"{len(seats)} {'node' if kind == 'cpu' else 'card'}{'s' * (len(seats) != 1)} of a Ray cluster"
            )
            result.gaps += ["the cluster has no GPU"] * (not seats)
            hiding = cluster.hiding_cards(wait) if device is None else []
            result.gaps += [f"{node.name}: {node.problem}" for node in hiding]
            for name, host in {seat.name: seat.host for seat in seats + hiding}.items():
                say(f"{name} is on {host}")  # only here: receipts name no host
            gathered: list[Seat] = []

            def on_progress() -> None:
                for seat in seats:
                    if (seat.receipt or seat.problem) and seat not in gathered:
                        gathered.append(seat)
                        _gather(result, seat)
                        writer.keep(seat.name, seat.receipt)
                        writer.update(result)
                show_progress(len(gathered), len(seats))

            try:
                cluster.run_everywhere(seats, kind, arguments, wait, limit + 60 * (soak or 0), on_progress)
            finally:
                result.gaps += [f"{seat.name} had not ended" for seat in seats if seat not in gathered]
                _compare(result, seats)


def _gather(result: Result, seat: Seat) -> None:
    receipt = seat.receipt or {"checks": [], "gaps": []}
    result.gaps += [f"{seat.name}: {gap}" for gap in filter(None, [seat.problem, *receipt["gaps"]])]
    for check in receipt["checks"]:
        # The rest of the facts stay in the card's own receipt.
        facts = {key: value for key, value in check.get("facts", {}).items() if key in ("digest", "picture", "soak")}
        result.outcomes.append(Outcome(**check | {"group": f"{seat.name}.{check['group']}", "facts": facts}))


def _compare(result: Result, seats: list[Seat]) -> None:
    from samebits.jobs.compare.comparison import compare

    receipts = {seat.name: seat.receipt for seat in seats if seat.receipt}
    if scopes := sorted({receipt["scope"] for receipt in receipts.values()}):
        result.scope += f": {' or '.join(scopes)}"
    compare(result, receipts, digests_only=True)
    show_runs(result)
