"""Holds seeded models against transformers by layer, under many seeds. Exits with 1 on a miss or a false accusation.

Each model has one engine, into which every seed loads other weights.
"""

import argparse
import json
import math
import runpy
import sys
import tempfile
from pathlib import Path

import torch

from samebits.core import paths
from samebits.core.verdict import Outcome, Status
from samebits.engine.samples import SeededEngine, seeded_engine
from samebits.models.seeded_checkpoints import KINDS

FAULTS = runpy.run_path(str(paths.FIXTURES / "engine/faults.py"))


def worst_site(outcomes: list[Outcome]) -> tuple[float, str]:
    return max((figure, site) for outcome in outcomes for site, figure in outcome.facts.get("sites", {}).items())


def not_passed(outcomes: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.status is not Status.PASS]


def faults_for(engine: SeededEngine) -> list[str]:
    names = " ".join(engine.stored_tensors())
    return ["two_experts_swapped_at_load"] * (".experts.5." in names) + ["fused_scale_collapsed"] * ("_scale" in names)


def sweep(engine: SeededEngine, model: str, seeds: list[int], folder: Path) -> int:
    accused = missed = planted = near_ties = 0
    worst, faintest = (0.0, ""), math.inf
    for seed in seeds:
        engine = engine.reseeded(seed, folder / str(seed))
        outcomes = engine.compare.with_reference(engine.reference)
        worst, accused = max(worst, worst_site(outcomes)), accused + bool(not_passed(outcomes))
        near_ties += sum(outcome.facts.get("near_ties", 0) for outcome in outcomes if outcome.name != "logits")
        for outcome in not_passed(outcomes):
            print(f"{model}, seed {seed}: {outcome}", flush=True)
        for fault in faults_for(engine):
            with FAULTS[fault](engine, 1):
                outcomes = engine.compare.with_reference(engine.reference)
            planted, faintest = planted + 1, min(faintest, worst_site(outcomes)[0])
            if [(outcome.name, outcome.status) for outcome in not_passed(outcomes)] != [("layers.1", Status.FAIL)]:
                missed += 1
                print(f"{model}, seed {seed}: {fault} was not traced to its layer alone", flush=True)
    kernels = ", ".join(filter(None, map(engine.facts.get, ("projections", "experts"))))
    print(
        f"{model} [{kernels}]: accused under {accused} of {len(seeds)} seeds, at worst {worst[0]:g} at {worst[1]}, "
        f"with {near_ties} near-ties; {planted - missed} of {planted} faults traced, the faintest at {faintest:g}",
        flush=True,
    )
    return accused + missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=KINDS, help="kinds of seeded checkpoint, or model types")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20))
    parser.add_argument("--engine-args", type=json.loads, default={}, help="arguments for vllm.LLM, as a JSON object")
    options = parser.parse_args()
    device, problems = "cuda" if torch.cuda.is_available() else "cpu", 0
    for model in options.models:
        with (
            tempfile.TemporaryDirectory() as scratch,
            seeded_engine(model, Path(scratch) / "model", device, engine_arguments=options.engine_args) as engine,
        ):
            problems += sweep(engine, model, list(options.seeds), Path(scratch))
    sys.exit(problems > 0)
