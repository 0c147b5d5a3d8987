"""Runs the schedule of `samebits parity --as-served` under many seeds in one engine, and prints the margin.

    python benchmarks/served_seeds.py moe --seeds 20 --engine-args '{"kv_cache_dtype": "fp8"}'

MODEL is a kind of seeded checkpoint, whose weights and tokens both change with the seed, or any other model, for
which only the text does.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from samebits.core.files.model_files import open_model
from samebits.engine.launch import import_vllm, serving_engine
from samebits.engine.served.check import ServedCheck
from samebits.engine.served.driving import scheduler_of
from samebits.engine.served.schedule import SPANS, make_schedule, usual_tokens
from samebits.jobs.parity.worker import sample_tokens
from samebits.models.seeded_checkpoints import KINDS, save_seeded_checkpoint


def sweep(model, seeds, arguments, scratch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    import_vllm(device)

    def files(seed):
        is_seeded = model in KINDS
        return open_model(
            save_seeded_checkpoint(model, scratch / str(seed), seed, num_hidden_layers=2) if is_seeded else model
        )

    current, worst, accused = files(0), 0.0, 0
    with serving_engine(current.folder, device, skip_tokenizer_init=True, **arguments) as llm:
        block_size = scheduler_of(llm).block_size
        tokens = usual_tokens(device, block_size)
        for seed in range(seeds):
            if seed and model in KINDS:
                current = files(seed)
                llm.collective_rpc("reload_weights", kwargs={"weights_path": str(current.folder)})
            started = time.monotonic()
            text = sample_tokens(current, (seed + 1) * SPANS * tokens)[seed * SPANS * tokens :]
            outcomes = ServedCheck(llm, current.folder, device, make_schedule(text, tokens, block_size)).outcomes()
            requests = [outcome.facts for outcome in outcomes if "kept_bytes" in outcome.facts]
            figure = max(max(facts["rounding_errors"], facts["rounding_errors_alone"]) for facts in requests)
            others = [outcome for outcome in outcomes if outcome.status != "pass"]
            worst, accused = max(worst, figure), accused + bool(others)
            print(
                f"seed {seed}: {figure} rounding errors, {sum(facts['kept_bytes'] for facts in requests)} of "
                f"{len(requests)} requests kept their bytes, {time.monotonic() - started:.1f} s",
                *others[:2], sep="\n", flush=True,
            )  # fmt: skip
    print(f"{model}: at most {worst} rounding errors; {accused} of {seeds} seeds did not pass")
    return accused


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--engine-args", type=json.loads, default={})
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(bool(sweep(options.model, options.seeds, options.engine_args, Path(folder))))
